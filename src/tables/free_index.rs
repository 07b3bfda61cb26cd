//! Finding holes and free blocks by size. It is a part of the block map.

use crate::size_index::{Entry, SizeIndex};
use crate::types::{SizePool, StreamId};

/// One of a pool's indexes: its holes, its idle blocks, or one stream's cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Row(usize);

impl Row {
    pub const HOLES: Self = Self(0);
    pub const IDLE: Self = Self(1);

    #[inline]
    pub fn cache(stream: StreamId) -> Self {
        Self(2 + stream.0 as usize)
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

/// By pool, and then by row. An index is made when it gets its first entry.
#[derive(Default)]
pub(crate) struct FreeIndex(Vec<Vec<SizeIndex>>);

impl FreeIndex {
    pub fn holes(&self, pool: SizePool) -> &SizeIndex {
        self.get(pool, Row::HOLES)
    }

    #[inline]
    pub fn idle(&self, pool: SizePool) -> &SizeIndex {
        self.get(pool, Row::IDLE)
    }

    #[inline]
    pub fn cached(&self, pool: SizePool, stream: StreamId) -> &SizeIndex {
        self.get(pool, Row::cache(stream))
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
        self.0.get(pool.index()).and_then(|rows| rows.get(row)).unwrap_or(&EMPTY)
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, pool: SizePool, Row(row): Row) -> &mut SizeIndex {
        if self.0.get(pool.index()).is_some_and(|rows| row < rows.len()) {
            &mut self.0[pool.index()][row]
        } else {
            self.add(pool, row)
        }
    }

    #[cfg(feature = "sim")]
    pub(super) fn all(&self) -> impl Iterator<Item = &SizeIndex> {
        self.0.iter().flatten()
    }

    #[cold]
    fn add(&mut self, pool: SizePool, row: usize) -> &mut SizeIndex {
        self.0.resize_with(self.0.len().max(pool.index() + 1), Vec::new);
        let rows = &mut self.0[pool.index()];
        rows.resize_with(rows.len().max(row + 1), SizeIndex::new);
        &mut rows[row]
    }
}
