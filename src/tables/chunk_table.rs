//! The chunks: where each is mapped, and how much of it active blocks use.
//!
//! On the fallback, a `cuMemAlloc` segment is one chunk that fills its own reservation.

use std::collections::BTreeMap;

use slab::Slab;

use crate::driver::{ChunkFlags, RawChunk};
use crate::types::{ChunkId, InactiveSplit, ReservationId, Surroundings};
use crate::units::{Address, Span};

/// What is behind a chunk's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Physical {
    Chunk(RawChunk, ChunkFlags),
    /// The whole `cuMemAlloc` range, which may start below the first aligned address.
    Segment(Span),
    /// Nothing, while its pool sleeps.
    Evicted,
}

#[derive(Clone, Copy)]
pub(crate) struct Chunk {
    /// What blocks can use.
    pub span: Span,
    pub reservation: ReservationId,
    pub physical: Physical,
    /// Whether a capture left a block in it. The graph may read that after its free, without
    /// writing it first.
    pub has_graph_output: bool,
    /// The bytes of the active blocks that start or end in it.
    active: usize,
}

impl Chunk {
    pub fn is_resident(&self) -> bool {
        self.physical != Physical::Evicted
    }

    pub fn has_flags(&self, flags: ChunkFlags) -> bool {
        matches!(self.physical, Physical::Chunk(_, own) if own == flags)
    }

    pub fn flags_on_device(&self) -> Option<ChunkFlags> {
        match self.physical {
            Physical::Chunk(_, flags) if !flags.on_host => Some(flags),
            _ => None,
        }
    }

    pub fn is_on_host(&self) -> bool {
        self.has_flags(ChunkFlags::HOST)
    }

    /// Its free bytes, if it has an active block too.
    pub fn inactive_split_bytes(&self) -> usize {
        if self.active > 0 { self.span.len() - self.active } else { 0 }
    }

    /// The first block in a chunk splits off the rest of it. Any other takes its part out of one
    /// free range.
    #[inline(always)]
    fn count(&mut self, part: usize, is_active: bool, sum: &mut InactiveSplit) {
        let others = if is_active { self.active } else { self.active - part };
        self.active = if is_active { others + part } else { others };
        sum.bytes += if others == 0 { self.span.len() as isize } else { 0 } - part as isize;
        sum.ranges -= isize::from(others > 0);
    }
}

/// Finds the chunk at an address of one reservation in constant time.
#[derive(Clone)]
struct Granules {
    reservation: Span,
    /// A granule is 2^this bytes.
    shift: u32,
    /// For each granule, the last chunk that was put there.
    chunks: Vec<ChunkId>,
}

impl Granules {
    #[inline(always)]
    fn index(&self, at: Address) -> usize {
        (at - self.reservation.start) >> self.shift
    }
}

/// No two chunks or stale mappings overlap, and each chunk is found by its id and by any of its
/// addresses. One with an active block doesn't move or go.
#[derive(Default)]
pub(crate) struct ChunkTable {
    chunks: Slab<Chunk>,
    by_address: BTreeMap<Address, ChunkId>,
    /// The addresses of those on the host, by their start. They never move.
    on_host: BTreeMap<Address, Span>,
    /// By reservation.
    granules: Vec<Granules>,
    /// The mappings that moved chunks have left behind, by their start.
    stale: BTreeMap<Address, Span>,
    smallest: Option<usize>,
}

impl std::ops::Index<ChunkId> for ChunkTable {
    type Output = Chunk;

    fn index(&self, id: ChunkId) -> &Chunk {
        &self.chunks[id.0 as usize]
    }
}

impl ChunkTable {
    /// With no granule, the reservation is for one chunk.
    pub fn add_reservation(&mut self, id: ReservationId, span: Span, granule: Option<usize>) {
        let shift = granule.unwrap_or(span.len().next_power_of_two()).ilog2();
        let granules = Granules { reservation: span, shift, chunks: Vec::new() };
        self.granules.resize(self.granules.len().max(id.0 as usize + 1), granules.clone());
        self.granules[id.0 as usize] = granules;
    }

    /// It has no chunks left.
    pub fn remove_reservation(&mut self, id: ReservationId) {
        self.granules[id.0 as usize].chunks = Vec::new();
    }

    pub fn insert(
        &mut self,
        reservation: ReservationId,
        span: Span,
        physical: Physical,
    ) -> ChunkId {
        let chunk = Chunk { span, reservation, physical, has_graph_output: false, active: 0 };
        let id = ChunkId(self.chunks.insert(chunk) as u32);
        self.smallest = Some(span.len().min(self.smallest.unwrap_or(usize::MAX)));
        self.list(id);
        self.set_physical(id, physical);
        id
    }

    pub fn remove(&mut self, id: ChunkId) -> Chunk {
        let chunk = self.chunks.remove(id.0 as usize);
        debug_assert_eq!(chunk.active, 0);
        self.by_address.remove(&chunk.span.start);
        self.on_host.remove(&chunk.span.start);
        chunk
    }

    /// Turns a chunk's mapping into a stale one. [`Self::finish_move`] must follow.
    pub fn begin_move(&mut self, id: ChunkId) {
        let Chunk { span, active, .. } = self[id];
        debug_assert_eq!(active, 0);
        self.by_address.remove(&span.start);
        self.stale.insert(span.start, span);
    }

    pub fn finish_move(&mut self, id: ChunkId, reservation: ReservationId, span: Span) {
        let chunk = &mut self.chunks[id.0 as usize];
        (chunk.reservation, chunk.span) = (reservation, span);
        self.list(id);
    }

    /// For a sleep and a waking.
    pub fn set_physical(&mut self, id: ChunkId, physical: Physical) {
        let chunk = &mut self.chunks[id.0 as usize];
        chunk.physical = physical;
        self.on_host.remove(&chunk.span.start);
        self.on_host.extend(chunk.is_on_host().then_some((chunk.span.start, chunk.span)));
    }

    /// For a chunk that takes another's place under active blocks: the bytes of those that start or end in it.
    pub fn set_active(&mut self, id: ChunkId, bytes: usize) {
        self.chunks[id.0 as usize].active = bytes;
    }

    #[inline(always)]
    pub fn has_any_on_host(&self) -> bool {
        !self.on_host.is_empty()
    }

    pub fn host_bytes(&self) -> usize {
        self.on_host.values().map(|span| span.len()).sum()
    }

    /// The parts of `span` that are on the host, highest first.
    pub fn on_host_in(&self, span: Span) -> impl Iterator<Item = Span> {
        self.on_host.range(..span.end).rev().map_while(move |(_, chunk)| chunk.overlap(span))
    }

    pub fn set_graph_output(&mut self, id: ChunkId, has_graph_output: bool) {
        self.chunks[id.0 as usize].has_graph_output = has_graph_output;
    }

    /// No chunk has been smaller.
    pub fn smallest(&self) -> usize {
        self.smallest.unwrap_or(usize::MAX)
    }

    /// The chunk that has this address, in constant time. There must be one.
    pub fn at(&self, reservation: ReservationId, address: Address) -> ChunkId {
        let granules = &self.granules[reservation.0 as usize];
        granules.chunks[granules.index(address)]
    }

    /// The chunks that lie wholly inside `span`, lowest first.
    pub fn within(&self, span: Span) -> impl Iterator<Item = ChunkId> {
        let starting = self.by_address.range(span.start..span.end).map(|(_, &id)| id);
        starting.filter(move |&id| self[id].span.end <= span.end)
    }

    /// The chunks that overlap `span`, lowest first.
    pub fn under(&self, span: Span) -> impl Iterator<Item = ChunkId> {
        let below = self.by_address.range(..span.start).next_back();
        let below = below.filter(|&(_, &id)| self[id].span.end > span.start);
        below.into_iter().chain(self.by_address.range(span.start..span.end)).map(|(_, &id)| id)
    }

    pub fn stale_within(&self, span: Span) -> impl Iterator<Item = Span> {
        self.stale.range(span.start..span.end).map(|(_, &old)| old)
    }

    pub fn take_stale_within(&mut self, span: Span) -> Vec<Span> {
        self.stale.extract_if(span.start..span.end, |_, _| true).map(|(_, old)| old).collect()
    }

    pub fn surroundings(&self, id: ChunkId) -> Surroundings {
        let Chunk { span, reservation, .. } = self[id];
        let whole = self.granules[reservation.0 as usize].reservation;
        let is_reserved = [whole.start < span.start, span.end < whole.end];
        let below = self.by_address.range(..span.start).next_back().map(|(_, id)| id);
        let below = below.filter(|&&it| self[it].span.end == span.start);
        let beside = [below, self.by_address.get(&span.end)];
        let is_mapped = [0, 1].map(|side| {
            is_reserved[side] && beside[side].is_some_and(|&it| self[it].is_resident())
        });
        Surroundings { is_reserved, is_mapped }
    }

    /// Counts a block that becomes active or stops being so. Only the chunks at its two ends can have
    /// free bytes too, so this takes constant time.
    #[inline(always)]
    pub fn count_block(
        &mut self,
        reservation: ReservationId,
        block: Span,
        is_active: bool,
        is_free_beside: [bool; 2],
    ) -> InactiveSplit {
        let granules = &self.granules[reservation.0 as usize];
        let key = |at| granules.chunks[granules.index(at)].0 as usize;
        let (mut sum, mut part) = (InactiveSplit::default(), block);
        let mut chunk = &mut self.chunks[key(block.start)];
        sum.ranges += isize::from(is_free_beside[0] & (chunk.span.start < block.start));
        if chunk.span.end < block.end {
            chunk.count(chunk.span.end - block.start, is_active, &mut sum);
            chunk = &mut self.chunks[key(block.end - 1)];
            part.start = chunk.span.start;
        }
        chunk.count(part.len(), is_active, &mut sum);
        sum.ranges += isize::from(is_free_beside[1] & (block.end < chunk.span.end));
        sum
    }

    fn list(&mut self, id: ChunkId) {
        let Chunk { span, reservation, .. } = self[id];
        self.by_address.insert(span.start, id);
        let granules = &mut self.granules[reservation.0 as usize];
        let range = granules.index(span.start)..granules.index(span.end - 1) + 1;
        granules.chunks.resize(granules.chunks.len().max(range.end), id);
        granules.chunks[range].fill(id);
    }

    /// Checks the invariant from scratch.
    #[cfg(feature = "sim")]
    pub fn audit(&self) -> Result<(), String> {
        ensure!(self.chunks.len() == self.by_address.len(), "a chunk has no address");
        let mut spans = Vec::from_iter(self.stale.values().copied());
        for (&start, &id) in &self.by_address {
            let Chunk { span, reservation, active, .. } = self[id];
            let granules = &self.granules[reservation.0 as usize];
            let is_found = |at| granules.chunks[granules.index(at)] == id;
            ensure!(granules.reservation.contains(span), "{span:?} is outside its reservation");
            ensure!(
                span.start == start && is_found(start) && is_found(span.end - 1),
                "{span:?} is lost"
            );
            ensure!(active <= span.len(), "{span:?} has lost count of its blocks");
            spans.push(span);
        }
        spans.sort_unstable();
        ensure!(spans.is_sorted_by(|low, high| low.end <= high.start), "two mappings overlap");
        Ok(())
    }
}
