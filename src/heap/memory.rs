//! Blocks and chunks together: each change to one of their tables is made to all that it concerns.

use std::collections::BTreeSet;

use crate::backing::{Mapping, Release};
use crate::placement::{FreeChunk, Policy, Usage, View};
use crate::snapshot::Action;
use crate::stats::SizeClass;
use crate::tables::{
    AliasTable, BlockInfo, BlockMap, BlockTag, Chunk, ChunkTable, Edit, Physical, PoolBytes,
    PoolTable, Recorder, State,
};
use crate::types::{
    AliasId, BlockId, ChunkId, ChunkKind, InactiveSplit, PoolPart, ReservationId, SizePool,
    StreamId,
};
use crate::units::Span;

/// The addresses that have memory in the block map are just those of the chunks and of the blocks in
/// aliases, and the pools' sums and the statistics agree with both. It knows nothing of streams' work.
pub(super) struct Memory {
    pub blocks: BlockMap,
    pub chunks: ChunkTable,
    pub aliases: AliasTable,
    pub pools: PoolTable,
    pub policy: Policy,
    pub usage: Usage,
    /// The active blocks that the caller has marked as seldom used.
    pub cold: BTreeSet<BlockId>,
    pub recorder: Recorder,
    /// What has left the tables, in order, for the executor to give back to the driver.
    pub releases: Vec<Release>,
}

impl Memory {
    pub fn new(policy: Policy) -> Self {
        let (blocks, chunks, aliases, pools, usage, cold, recorder, releases) = Default::default();
        Self { blocks, chunks, aliases, pools, policy, usage, cold, recorder, releases }
    }

    #[inline(always)]
    pub fn view(&self) -> View<'_> {
        let Self { blocks, chunks, aliases, pools, policy, usage, .. } = self;
        View { blocks, chunks, aliases, pools, policy, usage }
    }

    /// The block has just become live. `handle` gives that of its stream, here and below.
    #[inline(always)]
    pub fn count_allocation(
        &mut self,
        block: BlockInfo,
        stream: StreamId,
        handle: impl FnOnce() -> u64,
    ) {
        self.count_live(block, stream, true);
        self.count_active(block, true);
        self.recorder.history.note_block(Action::Alloc, block.record(), handle);
    }

    /// Its owner has freed the block, which is awake.
    #[inline(always)]
    pub fn count_free(&mut self, block: BlockInfo, stream: StreamId, handle: impl FnOnce() -> u64) {
        self.count_live(block, stream, false);
        self.recorder.history.note_block(Action::FreeRequested, block.record(), handle);
    }

    /// The block, which is awake, is about to become reusable.
    #[inline(always)]
    pub fn count_completion(&mut self, block: BlockInfo, handle: impl FnOnce() -> u64) {
        self.count_active(block, false);
        self.recorder.history.note_block(Action::FreeCompleted, block.record(), handle);
    }

    #[inline(always)]
    pub fn count_live(&mut self, block: BlockInfo, stream: StreamId, is_live: bool) {
        self.usage.count_live(stream, block.span.len(), is_live);
        self.recorder.count_live(block.record(), is_live);
        if block.tag.pool.is_named() {
            self.count_live_in_pool(block.tag.pool, block.span.len(), if is_live { 1 } else { -1 });
        }
    }

    #[inline(always)]
    pub fn count_active(&mut self, block: BlockInfo, is_active: bool) {
        self.recorder.count_active(block.record(), is_active);
        if block.tag.pool.is_named() {
            self.count_active_in_pool(block.id, if is_active { 1 } else { -1 });
        }
        if !block.tag.is_alias {
            self.count_in_chunks(block.span, block.tag, block.is_free_beside, is_active);
        }
    }

    /// For a block that is not in an alias, or for a piece of one that is.
    #[inline(always)]
    pub fn count_in_chunks(
        &mut self,
        span: Span,
        tag: BlockTag,
        beside: [bool; 2],
        is_active: bool,
    ) {
        let split = self.chunks.count_block(tag.reservation, span, is_active, beside);
        self.count_split(tag.pool, split, if is_active { 1 } else { -1 });
    }

    #[inline(always)]
    pub fn count_split(&mut self, pool: SizePool, split: InactiveSplit, sign: isize) {
        self.recorder.count_split(pool.class(), split, sign);
        if pool.is_named() {
            self.count_split_in_pool(pool, sign * split.bytes);
        }
    }

    /// Whether the block is cold, or has host memory behind it.
    #[inline(always)]
    pub fn concerns_host(&self, block: BlockInfo) -> bool {
        #[cold]
        fn look(memory: &Memory, id: BlockId, span: Span) -> bool {
            memory.cold.contains(&id) || memory.chunks.on_host_in(span).next().is_some()
        }
        (self.chunks.has_any_on_host() || !self.cold.is_empty()) && look(self, block.id, block.span)
    }

    /// Frees an active or claimed block that is not in an alias. Its bytes on the host are kept apart.
    pub fn make_free(&mut self, id: BlockId, state: State) {
        let span = self.blocks.span(id);
        self.blocks.set_free(id, state, self.chunks.on_host_in(span));
    }

    /// [`BlockMap::apply`] for states that are free.
    pub fn apply_free(&mut self, edits: impl IntoIterator<Item = Edit>) {
        let claim = |edit: Edit| (self.blocks.claim(edit.near, edit.span), edit.state);
        for (claim, state) in Vec::from_iter(edits.into_iter().map(claim)) {
            let id = self.blocks.commit(claim, State::Claimed { has_memory: true });
            self.make_free(id, state);
        }
    }

    /// The memory behind `span` has changed sides, and so must its free blocks.
    pub fn refile(&mut self, near: BlockId, span: Span) {
        let edit = |near| {
            let (state, span) = (self.blocks.state(near), self.blocks.span(near).overlap(span)?);
            state.is_free().then_some(Edit { near, span, state })
        };
        self.apply_free(Vec::from_iter(self.blocks.covering(near, span).filter_map(edit)));
    }

    /// A block of the chunk's reservation, whose id stays valid.
    pub fn near(&self, id: ChunkId) -> BlockId {
        self.blocks.reservation(self.chunks[id].reservation).lowest
    }

    /// Adds a reservation or a fallback segment, and gives its one block.
    pub fn add_reservation(
        &mut self,
        span: Span,
        pool: SizePool,
        state: State,
        is_alias: bool,
    ) -> BlockId {
        let id = self.blocks.add_reservation(span, pool, state, is_alias);
        self.chunks.add_reservation(self.blocks.tag(id).reservation, span, self.policy.granule());
        id
    }

    /// A reservation that is all hole has nothing in it, or is a fallback segment that has gone.
    pub fn remove_empty_reservations(&mut self) {
        let (free, pools) = (self.blocks.free(), self.pools.stream_ordered());
        let indexes = pools.flat_map(|pool| [free.holes(pool), free.alias_holes(pool)]);
        let holes = indexes.flat_map(|index| index.at_least(0));
        for hole in Vec::from_iter(holes.filter(|hole| self.blocks.fills_reservation(hole.id))) {
            self.remove_reservation(self.blocks.tag(hole.id).reservation);
        }
    }

    /// It is all hole.
    pub fn remove_reservation(&mut self, id: ReservationId) {
        let span = self.blocks.reservation(id).span;
        self.blocks.remove_reservation(id);
        self.chunks.remove_reservation(id);
        self.releases.extend(self.policy.granule().map(|_| Release::Reservation(span)));
    }

    /// Hands a whole reservation to a part of another pool, or to another part of its own.
    pub fn transfer(&mut self, reservation: ReservationId, to: PoolPart) {
        let (from, bytes) = (self.pool_of(reservation), self.bytes_in(reservation));
        self.pools.change_bytes(from.part(), bytes.times(-1));
        self.pools.change_bytes(to, bytes);
        self.recorder.set_kept(self.pools.kept().held);
        if from.id() != to.id() {
            self.recorder.count_in_pool(to.id(), |stats| stats.reserved_bytes.change(bytes.held));
        }
        self.blocks.transfer(reservation, from.within(to));
    }

    /// A growable has been freed, and its last hold has gone. Any large block may now have its addresses.
    pub fn end_growable(&mut self, anchor: BlockId) {
        let BlockTag { reservation, pool, .. } = self.blocks.tag(anchor);
        self.blocks.set_state(anchor, State::Hole);
        self.blocks.transfer(reservation, pool.part().sized(SizeClass::Large));
    }

    pub fn add_chunk(
        &mut self,
        reservation: ReservationId,
        span: Span,
        physical: Physical,
    ) -> ChunkId {
        let id = self.chunks.insert(reservation, span, physical);
        self.count_chunk(id, true);
        id
    }

    /// Gives up free chunks, and makes holes of their addresses.
    pub fn release(&mut self, chunks: &[FreeChunk]) {
        let holes = self.runs(chunks.iter().copied());
        for chunk in chunks {
            self.evict(chunk.id);
            self.chunks.remove(chunk.id);
            self.aliases.remove_chunk(chunk.id).into_iter().for_each(|it| self.remove_alias(it));
        }
        self.blocks.apply(holes.map(|(near, span)| Edit { near, span, state: State::Hole }));
    }

    /// Gives up a chunk's memory, and keeps its place.
    pub fn evict(&mut self, id: ChunkId) {
        let (mapping, class) =
            (self.mapping(id), self.pool_of(self.chunks[id].reservation).class());
        let release = match self.chunks[id].physical {
            Physical::Chunk(handle, flags) => {
                Release::Chunk(mapping, handle, ChunkKind { class, on_host: flags.on_host })
            }
            Physical::Segment(_) => Release::Segment(mapping, class),
            Physical::Evicted => return,
        };
        // The driver keeps a chunk's memory until its last mapping has gone.
        self.releases.extend(self.alias_mappings(id).into_iter().map(Release::Mapping));
        self.releases.push(release);
        self.count_chunk(id, false);
        self.chunks.set_physical(id, Physical::Evicted);
    }

    /// Turns stale addresses, which no work uses any more, into a hole. They hold no memory, so their
    /// unmapping can wait for the next growth or trim.
    pub fn release_stale(&mut self, id: BlockId) {
        let reservation = self.blocks.tag(id).reservation;
        for span in self.chunks.take_stale_within(self.blocks.span(id)) {
            self.releases.push(Release::Mapping(self.mapping_at(reservation, span)));
        }
        self.blocks.set_state(id, State::Hole);
    }

    /// The same for an alias that has no block, and that no work uses any more.
    pub fn remove_alias(&mut self, id: AliasId) {
        let alias = self.aliases.remove(id);
        let reservation = self.blocks.tag(alias.lowest).reservation;
        for slot in alias.slots.iter().filter(|it| self.chunks[it.chunk].is_resident()) {
            self.releases.push(Release::Mapping(self.mapping_at(reservation, slot.span)));
        }
        self.blocks.set_state(alias.lowest, State::Hole);
    }

    /// A chunk's pool has gained its memory at the addresses that it has now, or is about to lose it.
    pub fn count_chunk(&mut self, id: ChunkId, is_new: bool) {
        let Chunk { span, reservation, .. } = self.chunks[id];
        let (pool, held) =
            (self.pool_of(reservation), span.len() as isize * if is_new { 1 } else { -1 });
        self.pools.change_bytes(pool.part(), PoolBytes { held, ..PoolBytes::default() });
        self.recorder.count_chunk(pool, span, self.chunks.surroundings(id), is_new);
        self.recorder.count_in_pool(pool.id(), |stats| stats.reserved_bytes.change(held));
        self.recorder.set_kept(self.pools.kept().held);
    }

    pub fn pool_of(&self, reservation: ReservationId) -> SizePool {
        self.blocks.pool(self.blocks.reservation(reservation).lowest).on_device()
    }

    /// Lowest first.
    pub fn chunks_in(&self, reservation: ReservationId) -> impl Iterator<Item = ChunkId> {
        self.chunks.within(self.blocks.reservation(reservation).span)
    }

    /// The same, but for those that have been evicted.
    pub fn resident_in(&self, reservation: ReservationId) -> impl Iterator<Item = ChunkId> {
        self.chunks_in(reservation).filter(|&id| self.chunks[id].is_resident())
    }

    /// Lowest first, with the pieces that are lent.
    pub fn active_in(&self, reservation: ReservationId) -> impl Iterator<Item = BlockId> {
        let all = self.blocks.from(self.blocks.reservation(reservation).lowest);
        all.filter(|&id| self.blocks.state(id).is_active())
    }

    pub fn bytes_in(&self, reservation: ReservationId) -> PoolBytes {
        let chunks = || self.resident_in(reservation).map(|id| self.chunks[id]);
        let is_awake = !self.pools.is_asleep(self.pool_of(reservation).id());
        let active = self
            .active_in(reservation)
            .filter(|&id| is_awake && self.blocks.state(id) != State::Lent);
        PoolBytes {
            held: chunks().map(|chunk| chunk.span.len() as isize).sum(),
            active: active.map(|id| self.blocks.span(id).len() as isize).sum(),
            inactive_split: chunks().map(|chunk| chunk.inactive_split_bytes() as isize).sum(),
        }
    }

    pub fn mapping(&self, id: ChunkId) -> Mapping {
        let Chunk { span, reservation, physical, .. } = self.chunks[id];
        self.mapping_at(
            reservation,
            if let Physical::Segment(whole) = physical { whole } else { span },
        )
    }

    /// Those that the chunk has in aliases while it is resident.
    pub fn alias_mappings(&self, id: ChunkId) -> Vec<Mapping> {
        let reservation = |alias: AliasId| self.blocks.tag(self.aliases[alias].lowest).reservation;
        self.aliases
            .of_chunk(id)
            .map(|(alias, span)| self.mapping_at(reservation(alias), span))
            .collect()
    }

    /// Every mapping that has not been given up, in no order.
    pub fn mappings(&self) -> Vec<Mapping> {
        let of_reservation = |id| {
            let stale = self.chunks.stale_within(self.blocks.reservation(id).span);
            let all = |chunk| self.alias_mappings(chunk).into_iter().chain([self.mapping(chunk)]);
            let own = self.resident_in(id).flat_map(all);
            own.chain(stale.map(move |span| self.mapping_at(id, span)))
        };
        self.blocks.reservations().flat_map(of_reservation).collect()
    }

    /// Those of the chunks on the host, in aliases too. Lowest first.
    pub fn mappings_on_host(&self) -> Vec<Span> {
        let homes = self.chunks.on_host_in(Span::EVERYTHING);
        let ids = homes.flat_map(|span| self.chunks.within(span));
        let places = |id| self.aliases.of_chunk(id).map(|it| it.1).chain([self.chunks[id].span]);
        let mut all = Vec::from_iter(ids.flat_map(places));
        all.sort_unstable();
        all
    }

    /// The addresses of the chunks, with those that touch made one span. Each has a block near it.
    pub fn runs<I: Iterator<Item = FreeChunk>>(
        &self,
        chunks: I,
    ) -> impl Iterator<Item = (BlockId, Span)> + use<I> {
        let mut runs = Vec::from_iter(chunks);
        runs.sort_unstable_by_key(|chunk| chunk.span);
        runs.dedup_by(|upper, lower| {
            let [low, high] = [lower.id, upper.id].map(|id| self.chunks[id].reservation);
            let touch = low == high && lower.span.end == upper.span.start;
            if touch {
                lower.span.end = upper.span.end;
            }
            touch
        });
        runs.into_iter().map(|run| (run.near, run.span))
    }

    pub fn mapping_at(&self, id: ReservationId, span: Span) -> Mapping {
        Mapping {
            span,
            pool: self.pool_of(id).id(),
            reservation: self.blocks.reservation(id).span.start,
        }
    }

    #[cold]
    fn count_live_in_pool(&mut self, pool: SizePool, len: usize, sign: isize) {
        self.pools.change_live(pool.id(), sign * len as isize);
        self.recorder.count_in_pool(pool.id(), |stats| {
            stats.allocation.change(sign);
            stats.allocated_bytes.change(sign * len as isize);
        });
    }

    #[cold]
    fn count_active_in_pool(&mut self, id: BlockId, sign: isize) {
        let (pool, requested) = (self.blocks.pool(id), self.blocks.requested(id) as isize);
        let active = sign * self.blocks.span(id).len() as isize;
        self.pools.change_bytes(pool.part(), PoolBytes { active, ..PoolBytes::default() });
        self.recorder.count_in_pool(pool.id(), |it| it.requested_bytes.change(sign * requested));
    }

    #[cold]
    fn count_split_in_pool(&mut self, pool: SizePool, inactive_split: isize) {
        self.pools.change_bytes(pool.part(), PoolBytes { inactive_split, ..PoolBytes::default() });
    }
}
