//! Reading a PyTorch memory snapshot as a list of allocations and frees.

mod file;
mod history;
mod pickle;
mod records;

use std::path::Path;

use super::Progress;

/// What is wrong with a file, in words for its owner.
type Problem = String;

/// One step of a replay. Blocks and streams are numbered from 0 in order of appearance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operation {
    Allocate { block: usize, bytes: usize, stream: usize },
    Free { block: usize },
}

/// One device's history. It begins by allocating what was live when the recording began.
#[derive(Debug, Default)]
pub struct Trace {
    /// Whose history this is.
    pub device: usize,
    /// In order. Some blocks may never be freed.
    pub operations: Vec<Operation>,
    /// How many blocks the operations name.
    pub allocations: usize,
    /// How many streams the operations name.
    pub streams: usize,
    /// The most that the recording's allocator held.
    pub recorded_peak_reserved: usize,
    /// Events that lack their counterpart in the middle of the history.
    pub gaps: usize,
}

impl Trace {
    /// Reads the history of `device`, or of the first device that has one.
    pub fn read(path: &Path, device: Option<usize>) -> Result<Self, Problem> {
        let progress = &mut Progress::start();
        let pickle = pickle::Pickle::parse(&file::read(path, progress)?, progress)?;
        history::to_trace(&records::Records::extract(&pickle, device)?)
    }
}
