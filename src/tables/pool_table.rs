//! The named pools: their options, their lives, and their bytes.

use std::collections::BTreeSet;

use slab::Slab;

use crate::driver::ChunkFlags;
use crate::error::{Error, Result};
use crate::types::{PoolId, PoolOptions, PoolPart, SizePool};

/// Sums over some memory, or a change to them. Sleeping blocks are not active.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PoolBytes {
    pub held: isize,
    pub active: isize,
    /// Free, in chunks that have an active block too.
    pub inactive_split: isize,
}

impl PoolBytes {
    pub fn free(self) -> usize {
        (self.held - self.active) as usize
    }

    pub fn times(self, sign: isize) -> Self {
        let Self { held, active, inactive_split } = self;
        Self { held: sign * held, active: sign * active, inactive_split: sign * inactive_split }
    }

    fn has_free_chunks(self) -> bool {
        self.held > self.active + self.inactive_split
    }

    fn add(&mut self, other: Self) {
        self.held += other.held;
        self.active += other.active;
        self.inactive_split += other.inactive_split;
    }
}

impl std::iter::Sum for PoolBytes {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|bytes| sum.add(bytes));
        sum
    }
}

pub(crate) struct NamedPool {
    pub options: PoolOptions,
    /// Those of its next chunk. With `None` it has the general pool's.
    flags: Option<ChunkFlags>,
    pub is_asleep: bool,
    /// Whether its owner still has it.
    pub is_open: bool,
    /// Those whose launches may not have run.
    pub graphs: usize,
    /// In blocks that have not been freed, unless it is asleep.
    pub live: usize,
    is_used: bool,
    /// Of its ordinary part, and of its captured one.
    bytes: [PoolBytes; 2],
}

impl NamedPool {
    /// In blocks that have been freed and are still held.
    pub fn pending(&self) -> usize {
        self.bytes.iter().map(|part| part.active as usize).sum::<usize>() - self.live
    }

    pub fn held(&self) -> usize {
        self.bytes.iter().map(|part| part.held as usize).sum()
    }
}

/// A pool is here until its owner and its graphs have gone. The kept bytes are the sum over the
/// parts that [are kept](Self::is_kept).
#[derive(Default)]
pub(crate) struct PoolTable {
    /// By id, less one.
    pools: Slab<NamedPool>,
    /// Those that have had a block outside a capture. Most pools of graphs never do, so thousands
    /// of them cost nothing.
    used: Vec<PoolId>,
    /// Those that have a wholly free chunk which a trim could release.
    with_free_chunks: BTreeSet<PoolId>,
    /// Those that are closed and have no graph.
    ending: BTreeSet<PoolId>,
    sleepers: usize,
    kept: PoolBytes,
    general_flags: ChunkFlags,
}

impl std::ops::Index<PoolId> for PoolTable {
    type Output = NamedPool;

    fn index(&self, id: PoolId) -> &NamedPool {
        &self.pools[id.0 as usize - 1]
    }
}

impl PoolTable {
    pub fn open(&mut self, options: PoolOptions, flags: ChunkFlags) -> PoolId {
        let index = self.pools.insert(NamedPool {
            options,
            flags: Some(flags).filter(|&it| it != ChunkFlags::default()),
            is_asleep: false,
            is_open: true,
            graphs: 0,
            live: 0,
            is_used: false,
            bytes: Default::default(),
        });
        PoolId(index as u32 + 1)
    }

    /// Its owner has gone, and with it the reason to keep its chunks in place.
    pub fn close(&mut self, id: PoolId) {
        let pool = self.get_mut(id);
        pool.is_open = false;
        if std::mem::take(&mut pool.options.is_kept) {
            self.kept.add(self[id].bytes[0].times(-1));
        }
        self.list(id);
    }

    /// It is closed, and has no graph and no memory.
    pub fn remove(&mut self, id: PoolId) {
        self.set_asleep(id, false);
        self.with_free_chunks.remove(&id);
        self.ending.remove(&id);
        if self.pools.remove(id.0 as usize - 1).is_used {
            self.used.retain(|&it| it != id);
        }
    }

    /// `None` for the general pool.
    pub fn get(&self, id: PoolId) -> Option<&NamedPool> {
        self.pools.get((id.0 as usize).checked_sub(1)?)
    }

    /// Its ordinary part is about to get blocks.
    pub fn mark_used(&mut self, id: PoolId) {
        if !std::mem::replace(&mut self.get_mut(id).is_used, true) {
            self.used.push(id);
        }
    }

    pub fn add_graph(&mut self, id: PoolId) {
        self.get_mut(id).graphs += 1;
        self.list(id);
    }

    /// Says whether that was the last.
    pub fn remove_graph(&mut self, id: PoolId) -> bool {
        self.get_mut(id).graphs -= 1;
        self.list(id);
        self[id].graphs == 0
    }

    /// For a pool that is not isolated, this sets those of all such pools.
    pub fn set_flags(&mut self, id: PoolId, flags: ChunkFlags) {
        if self.is_isolated(id) {
            self.get_mut(id).flags = Some(flags);
        } else {
            self.general_flags = flags;
        }
    }

    pub fn set_asleep(&mut self, id: PoolId, is_asleep: bool) {
        let was_asleep = std::mem::replace(&mut self.get_mut(id).is_asleep, is_asleep);
        self.sleepers = self.sleepers + usize::from(is_asleep) - usize::from(was_asleep);
        self.list(id);
    }

    pub fn change_live(&mut self, id: PoolId, by: isize) {
        self.get_mut(id).live = self[id].live.wrapping_add_signed(by);
    }

    /// The general pool's bytes are not counted here.
    pub fn change_bytes(&mut self, part: PoolPart, by: PoolBytes) {
        if part != PoolPart::GENERAL {
            let bytes = &mut self.get_mut(part.id()).bytes[usize::from(part.is_captured())];
            let had_free_chunks = bytes.has_free_chunks();
            bytes.add(by);
            if bytes.has_free_chunks() != had_free_chunks {
                self.list(part.id());
            }
        }
        if self.is_kept(part) {
            self.kept.add(by);
        }
    }

    pub fn kept(&self) -> PoolBytes {
        self.kept
    }

    /// Whether its chunks neither move nor go, free ones too.
    pub fn is_kept(&self, part: PoolPart) -> bool {
        part.is_captured() || self.get(part.id()).is_some_and(|it| it.options.is_kept)
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    #[inline]
    pub fn is_asleep(&self, id: PoolId) -> bool {
        self.has_sleepers() && self.get(id).is_some_and(|it| it.is_asleep)
    }

    pub fn require_awake(&self, id: PoolId) -> Result<()> {
        if self.is_asleep(id) { Err(Error::Asleep(self[id].options.name.clone())) } else { Ok(()) }
    }

    pub fn flags(&self, id: PoolId) -> ChunkFlags {
        self.get(id).and_then(|it| it.flags).unwrap_or(self.general_flags)
    }

    /// Whether it was made with flags of its own. No chunk enters or leaves such a pool: an importer
    /// must never find another pool's data in one.
    pub fn is_isolated(&self, id: PoolId) -> bool {
        self.get(id).is_some_and(|it| it.flags.is_some())
    }

    pub fn can_exchange_chunks(&self, one: PoolId, other: PoolId) -> bool {
        one == other || !self.is_isolated(one) && !self.is_isolated(other)
    }

    /// How many more physical bytes its own limit allows.
    pub fn allowance(&self, id: PoolId) -> usize {
        let room = |it: &NamedPool| Some(it.options.limit?.saturating_sub(it.held()));
        self.get(id).and_then(room).unwrap_or(usize::MAX)
    }

    /// Those that are closed and have no graph.
    pub fn ending(&self) -> impl Iterator<Item = PoolId> {
        self.ending.iter().copied()
    }

    /// The pools whose frees are cached on streams.
    pub fn stream_ordered(&self) -> impl Iterator<Item = SizePool> {
        let ids = [PoolId::GENERAL].into_iter().chain(self.used.iter().copied());
        ids.flat_map(|id| id.ordinary().device_pools())
    }

    /// Whether any request may take its free chunks, and a trim release them.
    pub fn can_release(&self, part: PoolPart) -> bool {
        !self.is_kept(part) && !self.is_asleep(part.id())
    }

    /// The general pools, and the others of that kind that have a free chunk.
    pub fn releasable(&self) -> impl Iterator<Item = SizePool> {
        let ids = [PoolId::GENERAL].into_iter().chain(self.with_free_chunks.iter().copied());
        ids.flat_map(|id| id.ordinary().device_pools())
    }

    fn list(&mut self, id: PoolId) {
        let [has_free_chunks, is_ending] = self.listings(id);
        for (set, belongs) in
            [(&mut self.with_free_chunks, has_free_chunks), (&mut self.ending, is_ending)]
        {
            if belongs {
                set.insert(id)
            } else {
                set.remove(&id)
            };
        }
    }

    fn listings(&self, id: PoolId) -> [bool; 2] {
        let pool = &self[id];
        [
            pool.bytes[0].has_free_chunks() && self.can_release(id.ordinary()),
            !pool.is_open && pool.graphs == 0,
        ]
    }

    fn get_mut(&mut self, id: PoolId) -> &mut NamedPool {
        &mut self.pools[id.0 as usize - 1]
    }
}

#[cfg(feature = "sim")]
impl PoolTable {
    pub fn ids(&self) -> impl Iterator<Item = PoolId> {
        self.pools.iter().map(|(index, _)| PoolId(index as u32 + 1))
    }

    pub fn bytes(&self, part: PoolPart) -> PoolBytes {
        self[part.id()].bytes[usize::from(part.is_captured())]
    }

    /// Checks the invariant from scratch.
    pub fn audit(&self) -> Result<(), String> {
        let parts = self.ids().flat_map(|id| [id.ordinary(), id.captured()]);
        let kept: PoolBytes = parts.filter(|&it| self.is_kept(it)).map(|it| self.bytes(it)).sum();
        ensure!(kept == self.kept, "the kept bytes are off");
        let sleepers = self.ids().filter(|&id| self[id].is_asleep).count();
        ensure!(sleepers == self.sleepers, "the count of sleeping pools is off");
        for (index, set) in [&self.with_free_chunks, &self.ending].into_iter().enumerate() {
            let belong = self.ids().filter(|&id| self.listings(id)[index]);
            ensure!(belong.eq(set.iter().copied()), "a pool is listed wrongly");
        }
        let mut used = self.used.clone();
        used.sort_unstable();
        ensure!(self.ids().filter(|&id| self[id].is_used).eq(used), "the used pools are off");
        Ok(())
    }
}
