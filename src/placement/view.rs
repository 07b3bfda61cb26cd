//! All that placement may look at.

use super::policy::Policy;
use super::usage::Usage;
use crate::tables::{AliasTable, BlockMap, ChunkTable, PoolTable};
use crate::types::{SizePool, StreamId};

#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    pub blocks: &'a BlockMap,
    pub chunks: &'a ChunkTable,
    pub aliases: &'a AliasTable,
    pub pools: &'a PoolTable,
    pub policy: &'a Policy,
    pub usage: &'a Usage,
}

impl View<'_> {
    /// What no move could put to another use: live blocks, and what is kept in place.
    pub fn in_use(self) -> usize {
        self.usage.live() + self.pools.kept().free()
    }

    /// The peak of that, once `len` more bytes are live.
    pub(super) fn peak_with(self, len: usize) -> usize {
        self.usage.peaks().live.max(self.in_use() + len)
    }

    /// What the stream may use of the pool.
    pub(super) fn free_bytes(self, pool: SizePool, stream: StreamId) -> usize {
        self.blocks.free().idle(pool).bytes() + self.blocks.free().cached(pool, stream).bytes()
    }

    /// The idle memory that may be held to spare driver calls.
    pub fn slack(self) -> usize {
        self.policy.slack(self.usage.peaks().live)
    }

    /// The physical bytes up to which creating a chunk is better than using a free one, with `in_use` bytes
    /// in use.
    pub fn budget(self, in_use: usize, ceiling: usize) -> usize {
        self.policy.budget(self.usage.peaks(), in_use).min(self.policy.short_of(ceiling))
    }
}
