//! Reading a PyTorch memory snapshot or an RMM log as a list of allocations and frees.

mod file;
mod history;
mod input;
mod json;
mod pickle;
mod records;
mod rmm;
mod tree;

use std::path::Path;

use self::file::Format;
use self::records::Records;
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
    /// Whose history this is, if the file says.
    pub device: Option<usize>,
    /// In order. Some blocks may never be freed.
    pub operations: Vec<Operation>,
    /// How many blocks the operations name.
    pub allocations: usize,
    /// How many streams the operations name.
    pub streams: usize,
    /// What the recording's allocator held, if the file says: each change, with the number of
    /// operations before it.
    pub recorded_reserved: Option<Vec<(usize, usize)>>,
    /// What was odd about the file.
    pub warnings: Vec<String>,
}

impl Trace {
    /// Reads the history of `device`, or of the first device that has one.
    pub fn read(path: &Path, device: Option<usize>) -> Result<Self, Problem> {
        let progress = &mut Progress::start();
        let (format, input) = file::read(path, progress)?;
        let tree = match format {
            Format::Pickle => pickle::parse(input, progress)?,
            Format::Json => json::parse(&file::as_utf8(input.into_rest()), progress)?,
            Format::Rmm(_) if device.is_some_and(|device| device > 0) => {
                return Err("is an RMM log, which is of one device: leave out --device".into());
            }
            Format::Rmm(header) => {
                let (records, warning) =
                    rmm::parse(&file::as_utf8(input.into_rest()), &header, progress)?;
                let mut trace = history::to_trace(&records)?;
                trace.warnings.extend(warning);
                return Ok(trace);
            }
        };
        let records = Records::extract(&tree, device)?;
        drop(tree);
        history::to_trace(&records)
    }

    /// The most that the recording's allocator held, if the file says.
    pub fn recorded_peak_reserved(&self) -> Option<usize> {
        self.recorded_reserved.as_ref()?.iter().map(|&(_, bytes)| bytes).max()
    }
}
