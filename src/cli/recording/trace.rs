//! What a recording says, in the form that is replayed.

use std::collections::BTreeMap;

use crate::error::Group;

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
    /// Whether too little was recorded to compare the two allocators.
    pub(crate) is_too_short: bool,
    pub(crate) refusal: Option<Refusal>,
    /// Of the blocks that are live at the peak.
    pub(crate) largest_groups: Vec<Group>,
    pub(crate) other_devices: Vec<DevicePeaks>,
}

/// The last request that the recording's allocator could not serve.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    /// How many there were, with this one.
    pub count: usize,
    /// The number of operations before it.
    pub after: usize,
    pub bytes: usize,
    /// `None` for one that had not allocated yet.
    pub stream: Option<usize>,
    pub device_free: usize,
    /// What that allocator held, and what was free on the device.
    pub available: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct DevicePeaks {
    pub device: usize,
    pub requested: usize,
    pub reserved: usize,
}

impl Trace {
    /// The most that the recording's allocator held, if the file says.
    pub fn recorded_peak_reserved(&self) -> Option<usize> {
        self.recorded_reserved.as_ref()?.iter().map(|&(_, bytes)| bytes).max()
    }

    /// The most that is live, as asked for.
    pub fn peak_requested(&self) -> usize {
        self.peak().1
    }

    /// Each block with its bytes.
    pub(super) fn live_at_peak(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let mut live = BTreeMap::new();
        for &operation in &self.operations[..self.peak().0] {
            match operation {
                Operation::Allocate { block, bytes, .. } => live.insert(block, bytes),
                Operation::Free { block } => live.remove(&block),
            };
        }
        live.into_iter()
    }

    /// The operations before that request, and then the request.
    pub(crate) fn up_to(&self, failed: &Refusal) -> Self {
        let (block, stream) = (self.allocations, failed.stream.unwrap_or(self.streams));
        let request = Operation::Allocate { block, bytes: failed.bytes, stream };
        Self {
            operations: [&self.operations[..failed.after], &[request]].concat(),
            allocations: block + 1,
            streams: self.streams + 1,
            ..Self::default()
        }
    }

    /// After how many operations it comes, and its bytes.
    fn peak(&self) -> (usize, usize) {
        let (mut sizes, mut live, mut peak) = (vec![0; self.allocations], 0, (0, 0));
        for (index, &operation) in self.operations.iter().enumerate() {
            match operation {
                Operation::Allocate { block, bytes, .. } => {
                    sizes[block] = bytes;
                    live += bytes as u128;
                }
                Operation::Free { block } => live -= sizes[block] as u128,
            }
            if live > peak.1 {
                peak = (index + 1, live);
            }
        }
        (peak.0, peak.1.try_into().unwrap_or(usize::MAX))
    }
}
