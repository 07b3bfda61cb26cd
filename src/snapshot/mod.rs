//! Every segment and block at one moment, and the history that led there.

mod groups;
mod history;
mod origin;
mod paged_vec;
mod pickle;
mod pytorch;

use std::time::SystemTime;

#[cfg(feature = "cli")]
pub(crate) use self::groups::{describe_frame, largest_groups};
pub(crate) use self::history::History;
pub use self::origin::Frame;
pub(crate) use self::origin::{Origin, with_label};
use crate::backend::Backend;

/// From [`Allocator::snapshot`](crate::Allocator::snapshot).
///
/// ```no_run
/// let allocator = cuvmm::Allocator::builder().history(100_000).build()?;
/// let stream = allocator.default_stream();
/// let block = allocator.labelled("weights", || allocator.allocate(1 << 30, &stream))?;
/// allocator.snapshot().save("memory.pickle")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The device's ordinal.
    pub device: usize,
    /// Where the memory comes from.
    pub backend: Backend,
    /// The [settings in force](crate::Allocator::settings).
    pub settings: String,
    /// Lowest first.
    pub segments: Vec<Segment>,
    /// Oldest first, and up to the moment of the snapshot. Empty if no history is kept.
    pub history: Vec<HistoryEntry>,
}

/// A run of addresses with memory behind it. On the fallback, one `cuMemAlloc`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Segment {
    /// Its start.
    pub address: u64,
    /// Its bytes.
    pub size: usize,
    /// 0 for the general pools. Each named pool that exists has a number of its own.
    pub pool: u32,
    /// The name of that [`Pool`](crate::Pool).
    pub pool_name: Option<String>,
    /// Whether its chunks stay in place, for graphs or because the pool asked for that.
    pub is_kept: bool,
    /// Whether it is for requests up to 1 MiB.
    pub is_small: bool,
    /// Lowest first. They cover it with no gap.
    pub blocks: Vec<SegmentBlock>,
}

/// A part of a [`Segment`], in use or free.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SegmentBlock {
    /// Its start.
    pub address: u64,
    /// Its bytes, after rounding.
    pub size: usize,
    /// What was asked for, or 0 if it is free.
    pub requested_size: usize,
    /// Whether it is in use.
    pub state: BlockState,
    /// The `CUstream` that it was allocated on or, if free, that alone can reuse it for now. The
    /// legacy stream is 0.
    pub stream: Option<u64>,
    pub(crate) origin: Origin,
    /// The part of its bytes that is [on the host](crate::Builder::overflow).
    pub overflow_size: usize,
}

/// What a [`SegmentBlock`] is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BlockState {
    /// It has not been freed.
    Allocated,
    /// Freed, while another stream or a graph may still use it.
    PendingFree,
    /// It can be reused.
    Free,
}

/// One thing that happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// What it was.
    pub action: Action,
    /// The start of the block or range, or 0 for a request that failed.
    pub address: u64,
    /// The bytes of the range, or those that were asked for.
    pub size: usize,
    /// The `CUstream` of the block or request. It is 0 for the legacy stream, and for a range.
    pub stream: u64,
    /// When.
    pub time: SystemTime,
    pub(crate) origin: Origin,
}

/// The kind of a [`HistoryEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was allocated.
    Alloc,
    /// Its owner freed it.
    FreeRequested,
    /// It can be reused.
    FreeCompleted,
    /// A range got memory: new, or moved from the ranges that were unmapped just before.
    Map,
    /// A range lost its memory.
    Unmap,
    /// A request failed.
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes that were free on the device, if the driver would say.
        device_free: Option<usize>,
    },
}

impl SegmentBlock {
    /// Where it was allocated, if a history was kept then: the labels, and then the backtrace, each
    /// from the innermost outwards.
    pub fn frames(&self) -> Vec<Frame> {
        self.origin.frames()
    }
}

impl HistoryEntry {
    /// Like [`SegmentBlock::frames`], for the call behind this entry.
    pub fn frames(&self) -> Vec<Frame> {
        self.origin.frames()
    }
}
