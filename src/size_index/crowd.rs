//! A sorted set that is a plain list for as long as that is faster.

use std::collections::BTreeSet;

use super::Entry;

const MOST_LISTED: usize = 32;

/// At most one of the two has entries.
#[derive(Default)]
pub(super) struct Crowd {
    /// The least is last.
    list: Vec<Entry>,
    tree: BTreeSet<Entry>,
}

impl Crowd {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.len() | self.tree.len() == 0
    }

    #[inline]
    pub fn insert(&mut self, entry: Entry) {
        if self.list.len() == MOST_LISTED || !self.tree.is_empty() {
            return self.tree.extend(self.list.drain(..).chain([entry]));
        }
        let mut at = self.list.len();
        self.list.push(entry);
        while at > 0 && self.list[at - 1] < entry {
            self.list[at] = self.list[at - 1];
            at -= 1;
        }
        self.list[at] = entry;
    }

    #[inline]
    pub fn remove(&mut self, entry: Entry) {
        match self.list.iter().rposition(|it| it.id == entry.id) {
            Some(at) => _ = self.list.remove(at),
            None => _ = self.tree.remove(&entry),
        }
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<Entry> {
        self.list.pop().or_else(|| self.tree.pop_first())
    }

    /// From `least` up.
    pub fn from(&self, least: Entry) -> impl DoubleEndedIterator<Item = &Entry> {
        let listed = &self.list[..self.list.partition_point(|&it| it >= least)];
        listed.iter().rev().chain(self.tree.range(least..))
    }
}
