//! Simulated streams whose work runs some operations behind the host.

use std::collections::VecDeque;

use super::{Operation, Trace};
use crate::driver::sim::{SimDriver, SimStream};
use crate::error::Result;

/// Each operation has one piece of work, which is queued until `operations` more have been made, or
/// until the host waits for it.
pub(super) struct Lag {
    operations: usize,
    pub streams: Vec<SimStream>,
    /// The stream of each block.
    owners: Vec<usize>,
    /// The streams of the operations whose work is not due yet, oldest first.
    recent: VecDeque<usize>,
    /// How many of those each stream has.
    counts: Vec<usize>,
}

impl Lag {
    pub fn new(sim: &SimDriver, trace: &Trace, operations: usize) -> Result<Self> {
        let streams = (0..trace.streams).map(|_| sim.stream(0)).collect::<Result<_>>()?;
        let (owners, counts) = (vec![0; trace.allocations], vec![0; trace.streams]);
        Ok(Self { operations, streams, owners, recent: VecDeque::new(), counts })
    }

    /// A block's work comes after its allocation and before its free.
    pub fn around(
        &mut self,
        operation: Operation,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match operation {
            Operation::Allocate { block, stream, .. } => {
                make()?;
                self.owners[block] = stream;
                self.queue(stream);
            }
            Operation::Free { block } => {
                self.queue(self.owners[block]);
                make()?;
            }
        }
        if self.recent.len() > self.operations
            && let Some(due) = self.recent.pop_front()
        {
            self.counts[due] -= 1;
            self.streams[due].advance(self.streams[due].queued().saturating_sub(self.counts[due]));
        }
        Ok(())
    }

    fn queue(&mut self, stream: usize) {
        self.streams[stream].write(0, 0, 0);
        self.recent.push_back(stream);
        self.counts[stream] += 1;
    }
}
