//! A sorted set that is a plain list for as long as that is faster.

use std::collections::BTreeSet;

const MOST_LISTED: usize = 32;

/// At most one of the two has entries.
pub(super) struct SortedSet<T> {
    /// The least is last.
    list: Vec<T>,
    tree: BTreeSet<T>,
}

impl<T: Copy + Ord> SortedSet<T> {
    pub fn new() -> Self {
        Self { list: Vec::new(), tree: BTreeSet::new() }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.len() | self.tree.len() == 0
    }

    #[inline]
    pub fn insert(&mut self, entry: T) {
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

    /// `is_it` tells the entry from the others, and is quicker than comparing them.
    #[inline]
    pub fn remove(&mut self, entry: T, is_it: impl Fn(&T) -> bool) {
        match self.list.iter().rposition(is_it) {
            Some(at) => _ = self.list.remove(at),
            None => _ = self.tree.remove(&entry),
        }
    }

    #[inline]
    pub fn pop_first(&mut self) -> Option<T> {
        self.list.pop().or_else(|| self.tree.pop_first())
    }

    /// From `least` up.
    pub fn from(&self, least: T) -> impl DoubleEndedIterator<Item = &T> {
        let listed = &self.list[..self.list.partition_point(|&it| it >= least)];
        listed.iter().rev().chain(self.tree.range(least..))
    }
}
