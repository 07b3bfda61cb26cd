//! The table of private pools, and their terms.

use std::collections::BTreeSet;

use super::labels::{Pool, PoolId, PoolNumber};
use super::sleep::Nap;
use crate::driver::ChunkFlags;
use crate::stats::PoolStats;
use crate::units::Span;

/// How much a pool needs its memory to be RDMA-capable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rdma {
    /// Where the driver won't have it, the pool goes on without.
    Preferred,
    /// Where the driver won't have it, that is an error.
    Required,
}

/// What a pool's maker asks for.
#[derive(Clone, Debug, Default)]
pub(crate) struct PoolTerms {
    pub name: String,
    pub is_exportable: bool,
    pub rdma: Option<Rdma>,
    pub is_kept: bool,
    pub limit: Option<usize>,
}

pub(super) struct Private {
    pub terms: PoolTerms,
    /// Those of its next chunk.
    pub flags: ChunkFlags,
    /// Whether any of its chunks may have a flag.
    pub has_flags: bool,
    /// Whether its owner still has it.
    pub is_open: bool,
    /// Those whose launches may not have run.
    pub graphs: usize,
    /// The chunks of the blocks that their captures did not free. A graph may read such a block
    /// after its free, without writing it first.
    pub outputs: BTreeSet<Span>,
    pub stats: PoolStats,
    pub nap: Option<Nap>,
}

pub(super) struct Privates {
    /// From number 1.
    slots: Vec<Option<Private>>,
    /// The pools whose frees are cached on streams: the general ones, and the ordinary parts that
    /// have been used. Most pools of graphs never get here, so thousands of them cost nothing.
    pub ordered: Vec<Pool>,
    pub sleepers: usize,
}

impl Privates {
    pub fn new() -> Self {
        Self { slots: Vec::new(), ordered: PoolId::GENERAL.both().into(), sleepers: 0 }
    }

    pub fn add(&mut self, pool: Private) -> PoolNumber {
        let index = self.slots.iter().position(Option::is_none).unwrap_or(self.slots.len());
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(pool);
        PoolNumber(index as u32 + 1)
    }

    pub fn remove(&mut self, number: PoolNumber) {
        self.sleepers -= usize::from(self[number].nap.is_some());
        self.slots[number.0 as usize - 1] = None;
        self.ordered.retain(|pool| pool.id().number() != number);
    }

    /// `None` for the general pools.
    pub fn of(&self, id: PoolId) -> Option<&Private> {
        self.slots.get((id.number().0 as usize).checked_sub(1)?)?.as_ref()
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Private> {
        self.slots.iter_mut().flatten()
    }

    #[cfg(feature = "sim")]
    pub fn numbers(&self) -> impl Iterator<Item = PoolNumber> {
        let numbered = (1..).map(PoolNumber).zip(&self.slots);
        numbered.filter_map(|(number, slot)| slot.as_ref().map(|_| number))
    }

    /// Whether its chunks neither move nor go, free ones too.
    pub fn is_kept(&self, pool: Pool) -> bool {
        pool.is_captured() || self.of(pool.id()).is_some_and(|it| it.terms.is_kept)
    }

    #[inline]
    pub fn is_asleep(&self, pool: Pool) -> bool {
        self.sleepers > 0 && self.of(pool.id()).is_some_and(|it| it.nap.is_some())
    }

    /// The pools whose free chunks any request may take, and a trim release.
    pub fn giving(&self) -> impl Iterator<Item = Pool> {
        self.ordered.iter().copied().filter(|&pool| !self.is_kept(pool) && !self.is_asleep(pool))
    }

    pub fn flags(&self, id: PoolId) -> ChunkFlags {
        self.of(id).map(|it| it.flags).unwrap_or_default()
    }

    /// How many more physical bytes its own limit allows.
    pub fn allowance(&self, id: PoolId) -> usize {
        let room =
            |it: &Private| Some(it.terms.limit?.saturating_sub(it.stats.reserved_bytes.current));
        self.of(id).and_then(room).unwrap_or(usize::MAX)
    }
}

const GONE: &str = "a private pool outlives its handle, its graphs and its chains";

impl std::ops::Index<PoolNumber> for Privates {
    type Output = Private;

    fn index(&self, number: PoolNumber) -> &Private {
        self.slots[number.0 as usize - 1].as_ref().expect(GONE)
    }
}

impl std::ops::IndexMut<PoolNumber> for Privates {
    fn index_mut(&mut self, number: PoolNumber) -> &mut Private {
        self.slots[number.0 as usize - 1].as_mut().expect(GONE)
    }
}
