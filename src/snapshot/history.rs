//! Keeping the latest things that happened.

use std::collections::{HashMap, VecDeque};
use std::time::SystemTime;

use super::{Action, HistoryEntry, Origin};
use crate::units::Span;

#[derive(Default)]
pub(crate) struct History {
    /// 0 turns it off.
    capacity: usize,
    has_backtraces: bool,
    entries: VecDeque<HistoryEntry>,
    /// Of the active blocks, by address. They outlast their entries.
    origins: HashMap<u64, Origin>,
}

impl History {
    /// Turning it off forgets everything, so that a history never has a gap.
    pub fn set(&mut self, capacity: usize, has_backtraces: bool) {
        if capacity == 0 {
            *self = Self::default();
        }
        (self.capacity, self.has_backtraces) = (capacity, has_backtraces);
        self.entries.drain(..self.entries.len().saturating_sub(capacity));
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.capacity > 0
    }

    pub fn note(&mut self, action: Action, address: u64, size: usize, stream: u64) {
        if !self.is_on() {
            return;
        }
        let origin = match action {
            Action::FreeCompleted => self.origins.remove(&address).unwrap_or_default(),
            Action::Map | Action::Unmap => Origin::default(),
            _ => Origin::here(self.has_backtraces),
        };
        if action == Action::Alloc {
            self.origins.insert(address, origin.clone());
        }
        if self.entries.len() == self.capacity {
            self.entries.pop_front();
        }
        let time = SystemTime::now();
        self.entries.push_back(HistoryEntry { action, address, size, stream, time, origin });
    }

    /// Notes a chunk, as part of the last entry if they touch on a side that `can_join`.
    pub fn note_chunk(&mut self, action: Action, chunk: Span, can_join: [bool; 2]) {
        let (start, end) = (chunk.start.0, chunk.end.0);
        let touches = |last: &HistoryEntry| {
            can_join[0] && last.address + last.size as u64 == start
                || can_join[1] && last.address == end
        };
        match self.entries.back_mut() {
            Some(last) if last.action == action && touches(last) => {
                (last.address, last.size) = (last.address.min(start), last.size + chunk.len());
            }
            _ => self.note(action, start, chunk.len(), 0),
        }
    }

    /// Gives a block that was noted anew the origin that it had.
    pub fn restore_origin(&mut self, address: u64, origin: Origin) {
        if let Some(noted) = self.origins.get_mut(&address) {
            *noted = origin;
        }
    }

    pub fn entries(&self) -> Vec<HistoryEntry> {
        self.entries.iter().cloned().collect()
    }

    pub fn origin_of(&self, address: u64) -> Origin {
        self.origins.get(&address).cloned().unwrap_or_default()
    }
}
