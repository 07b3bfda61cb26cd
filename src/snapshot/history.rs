//! Keeping the latest things that happened.

use std::time::SystemTime;

use super::paged_vec::PagedVec;
use super::{Action, HistoryEntry, Origin};
use crate::types::{BlockId, BlockRecord};
use crate::units::Span;

/// It is quick to copy.
#[derive(Clone, Default)]
pub(crate) struct History {
    /// 0 turns it off.
    capacity: usize,
    has_backtraces: bool,
    entries: PagedVec<HistoryEntry>,
    /// Of the active blocks, by id. They outlast their entries.
    origins: PagedVec<Origin>,
}

impl History {
    /// Turning it off forgets everything, so that a history never has a gap.
    pub fn set(&mut self, capacity: usize, has_backtraces: bool) {
        if capacity == 0 {
            *self = Self::default();
        }
        (self.capacity, self.has_backtraces) = (capacity, has_backtraces);
        self.entries.keep_last(capacity);
    }

    pub fn is_on(&self) -> bool {
        self.capacity > 0
    }

    /// Notes a step in a block's life. `stream` gives its handle, and is called only if need be.
    #[inline(always)]
    pub fn note_block(&mut self, action: Action, block: BlockRecord, stream: impl FnOnce() -> u64) {
        if self.capacity > 0 {
            self.note_life(action, block, stream());
        }
    }

    /// The same for a sleep or a waking, through which the block keeps its origin.
    pub fn note_sleeper(&mut self, action: Action, block: BlockRecord, stream: u64) {
        if self.capacity > 0 {
            self.add_block(action, block, stream);
        }
    }

    /// The block has gone while it slept.
    pub fn forget(&mut self, block: BlockId) {
        self.origins.get_mut(block.0 as usize).map(std::mem::take);
    }

    pub fn note_failure(&mut self, action: Action, size: usize, stream: u64) {
        if self.capacity > 0 {
            self.add(action, 0, size, stream, Origin::here(self.has_backtraces));
        }
    }

    /// Notes memory that comes or goes, as part of the last entry if they touch on a side that `can_join`.
    pub fn note_range(&mut self, action: Action, chunk: Span, can_join: [bool; 2]) {
        let (start, end) = (chunk.start.0, chunk.end.0);
        let touches = |last: &HistoryEntry| {
            can_join[0] && last.address + last.size as u64 == start
                || can_join[1] && last.address == end
        };
        match self.entries.get_mut(self.entries.len().wrapping_sub(1)) {
            Some(last) if last.action == action && touches(last) => {
                (last.address, last.size) = (last.address.min(start), last.size + chunk.len());
            }
            _ if self.capacity > 0 => {
                // Only the labels: a backtrace for each chunk would hold the heap's lock for long.
                let origin = (action == Action::Unmap).then(|| Origin::here(false));
                self.add(action, start, chunk.len(), 0, origin.unwrap_or_default());
            }
            _ => {}
        }
    }

    pub fn entries(&self) -> Vec<HistoryEntry> {
        let mut entries = Vec::with_capacity(self.entries.len());
        entries.extend(self.entries.iter().cloned());
        entries
    }

    pub fn origin_of(&self, block: BlockId) -> Origin {
        self.origins.get(block.0 as usize).cloned().unwrap_or_default()
    }

    #[cold]
    fn note_life(&mut self, action: Action, block: BlockRecord, stream: u64) {
        let (origin, index) = (self.add_block(action, block, stream), block.id.0 as usize);
        if action == Action::Alloc {
            (self.origins.len()..=index).for_each(|_| self.origins.push(Origin::default()));
            self.origins.get_mut(index).map(|slot| std::mem::replace(slot, origin));
        } else if action == Action::FreeCompleted {
            self.forget(block.id);
        }
    }

    /// Gives the entry's origin.
    fn add_block(&mut self, action: Action, block: BlockRecord, stream: u64) -> Origin {
        let origin = match action {
            Action::FreeCompleted => self.origin_of(block.id),
            _ => Origin::here(self.has_backtraces),
        };
        self.add(action, block.span.start.0, block.requested, stream, origin.clone());
        origin
    }

    fn add(&mut self, action: Action, address: u64, size: usize, stream: u64, origin: Origin) {
        let time = SystemTime::now();
        self.entries.push(HistoryEntry { action, address, size, stream, time, origin });
        self.entries.keep_last(self.capacity);
    }
}
