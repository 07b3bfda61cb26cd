//! Finding holes and free blocks by size. It is a part of the block map.

use std::collections::BTreeSet;

use crate::size_index::{Entry, SizeIndex};
use crate::types::{PoolPart, SizePool, StreamId};

/// One of a pool's indexes: its holes of either kind, its idle blocks, or one stream's cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Row(usize);

impl Row {
    pub const HOLES: Self = Self(0);
    pub const IDLE: Self = Self(1);
    pub const ALIAS_HOLES: Self = Self(2);

    #[inline]
    pub fn cache(stream: StreamId) -> Self {
        Self(3 + stream.0 as usize)
    }
}

/// A free block that is large enough.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    pub entry: Entry,
    pub(super) row: Row,
}

impl Fit {
    #[inline]
    pub fn is_idle(self) -> bool {
        self.row == Row::IDLE
    }
}

#[derive(Default)]
pub(crate) struct FreeIndex {
    /// By pool, and then by row. An index is made when it gets its first entry.
    indexes: Vec<Vec<SizeIndex>>,
    /// The caches in pools that are not plain which may have an entry, but for those in the memory of graphs.
    named_caches: BTreeSet<(Row, SizePool)>,
}

impl FreeIndex {
    pub fn holes(&self, pool: SizePool) -> &SizeIndex {
        self.get(pool, Row::HOLES)
    }

    /// Those in the reservations for aliases.
    pub fn alias_holes(&self, pool: SizePool) -> &SizeIndex {
        self.get(pool, Row::ALIAS_HOLES)
    }

    #[inline]
    pub fn idle(&self, pool: SizePool) -> &SizeIndex {
        self.get(pool, Row::IDLE)
    }

    #[inline]
    pub fn cached(&self, pool: SizePool, stream: StreamId) -> &SizeIndex {
        self.get(pool, Row::cache(stream))
    }

    /// The pools in which the stream has cached blocks, but for the memory of graphs.
    pub fn pools_with_cache(&self, stream: StreamId) -> impl Iterator<Item = SizePool> {
        let all =
            PoolPart::GENERAL.size_pools().into_iter().chain(self.named_of(Row::cache(stream)));
        all.filter(move |&pool| !self.cached(pool, stream).is_empty())
    }

    /// The best fit among the free blocks that `stream` may use.
    #[inline(always)]
    pub fn best_fit(&self, pool: SizePool, stream: StreamId, len: usize) -> Option<Fit> {
        let (own, idle) = (self.best_cached_fit(pool, stream, len), self.idle(pool));
        if idle.is_empty() {
            return own;
        }
        match idle.best_fit(len) {
            Some(entry) if own.is_none_or(|own| entry < own.entry) => {
                Some(Fit { entry, row: Row::IDLE })
            }
            _ => own,
        }
    }

    /// The same, clear of the idle blocks.
    #[inline(always)]
    pub fn best_cached_fit(&self, pool: SizePool, stream: StreamId, len: usize) -> Option<Fit> {
        Some(Fit { entry: self.cached(pool, stream).best_fit(len)?, row: Row::cache(stream) })
    }

    #[inline(always)]
    pub(super) fn get(&self, pool: SizePool, Row(row): Row) -> &SizeIndex {
        static EMPTY: SizeIndex = SizeIndex::new();
        self.indexes.get(pool.index()).and_then(|rows| rows.get(row)).unwrap_or(&EMPTY)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, pool: SizePool, Row(row): Row) -> &mut SizeIndex {
        if !pool.is_plain() {
            self.note_named(pool, Row(row));
        }
        if self.indexes.get(pool.index()).is_some_and(|rows| row < rows.len()) {
            &mut self.indexes[pool.index()][row]
        } else {
            self.add(pool, row)
        }
    }

    pub(super) fn forget_empty_caches(&mut self, stream: StreamId) {
        let row = Row::cache(stream);
        // Only as far as the first that has an entry, which is where a search for any cache stops.
        let is_empty = |&pool: &SizePool| self.get(pool, row).is_empty();
        for pool in Vec::from_iter(self.named_of(row).take_while(is_empty)) {
            self.named_caches.remove(&(row, pool));
        }
    }

    fn named_of(&self, row: Row) -> impl Iterator<Item = SizePool> + use<'_> {
        let from = self.named_caches.range((row, SizePool::GENERAL_SMALL)..);
        from.take_while(move |it| it.0 == row).map(|&(_, pool)| pool)
    }

    #[inline(never)]
    fn note_named(&mut self, pool: SizePool, row: Row) {
        if row > Row::ALIAS_HOLES && !pool.part().is_captured() && self.get(pool, row).is_empty() {
            self.named_caches.insert((row, pool));
        }
    }

    #[cfg(feature = "sim")]
    pub(super) fn all(&self) -> impl Iterator<Item = &SizeIndex> {
        self.indexes.iter().flatten()
    }

    #[cold]
    fn add(&mut self, pool: SizePool, row: usize) -> &mut SizeIndex {
        self.indexes.resize_with(self.indexes.len().max(pool.index() + 1), Vec::new);
        let rows = &mut self.indexes[pool.index()];
        rows.resize_with(rows.len().max(row + 1), SizeIndex::new);
        &mut rows[row]
    }
}
