//! Changing the state of reserved addresses, and keeping the indexes in step.

use std::collections::BTreeSet;

use slab::Slab;
use smallvec::SmallVec;

use super::free_index::{Fit, FreeIndex};
use super::layout::{BlockInfo, BlockTag, Layout, State};
use crate::size_index::Entry;
use crate::types::{BlockId, PoolPart, Request, ReservationId, SizePool, StreamId};
use crate::units::Span;

/// Gives a new state to a span of holes and free blocks.
#[derive(Clone, Copy)]
pub(crate) struct Edit {
    /// Any block in the span's reservation. The nearer, the faster.
    pub near: BlockId,
    pub span: Span,
    pub state: State,
}

/// Neighbouring holes and free blocks that are out of use, lowest first, with the states that they
/// had.
#[must_use]
pub(crate) struct Claim(SmallVec<[(BlockId, State); 4]>);

#[derive(Clone, Copy)]
pub(crate) struct Reservation {
    pub span: Span,
    /// Splitting and merging leave this id with the lowest block.
    pub lowest: BlockId,
}

/// Blocks tile each reservation. A hole or a free block is in just the index that its tag names, and
/// has no neighbour in the same index and state.
///
/// It is read through its [`Layout`].
#[derive(Default)]
pub(crate) struct BlockMap {
    layout: Layout,
    free: FreeIndex,
    reservations: Slab<Reservation>,
    by_part: BTreeSet<(PoolPart, ReservationId)>,
}

impl std::ops::Deref for BlockMap {
    type Target = Layout;

    #[inline(always)]
    fn deref(&self) -> &Layout {
        &self.layout
    }
}

impl BlockMap {
    #[inline(always)]
    pub fn free(&self) -> &FreeIndex {
        &self.free
    }

    /// Keeps the search for the stream's caches short.
    pub fn forget_empty_caches(&mut self, stream: StreamId) {
        self.free.forget_empty_caches(stream);
    }

    pub fn reservation(&self, id: ReservationId) -> Reservation {
        self.reservations[id.0 as usize]
    }

    pub fn reservations(&self) -> impl Iterator<Item = ReservationId> {
        self.reservations.iter().map(|(index, _)| ReservationId(index as u32))
    }

    pub fn reservations_in(&self, part: PoolPart) -> Vec<ReservationId> {
        let all = self.by_part.range((part, ReservationId(0))..=(part, ReservationId(u32::MAX)));
        all.map(|&(_, id)| id).collect()
    }

    /// Adds a reservation or a fallback segment, and gives its one block.
    pub fn add_reservation(
        &mut self,
        span: Span,
        pool: SizePool,
        state: State,
        is_alias: bool,
    ) -> BlockId {
        let reservation = ReservationId(self.reservations.vacant_key() as u32);
        let tag = BlockTag { pool, state, reservation, is_alias };
        let lowest = self.layout.map.insert(span, tag);
        self.reservations.insert(Reservation { span, lowest });
        self.by_part.insert((pool.part(), reservation));
        self.put(lowest, tag)
    }

    /// Removes a reservation that is one hole or one free block.
    pub fn remove_reservation(&mut self, id: ReservationId) {
        let Reservation { lowest, .. } = self.reservations.remove(id.0 as usize);
        self.unindex(lowest);
        self.by_part.remove(&(self.pool(lowest).part(), id));
        self.layout.map.remove(lowest);
    }

    /// Hands a whole reservation to another pool.
    pub fn transfer(&mut self, id: ReservationId, pool: SizePool) {
        let Reservation { lowest, .. } = self.reservation(id);
        self.by_part.remove(&(self.pool(lowest).part(), id));
        self.by_part.insert((pool.part(), id));
        for block in self.from(lowest).collect::<Vec<_>>() {
            self.unindex(block);
            let pool = if self.pool(block).is_on_host() { pool.on_host() } else { pool };
            self.layout.map.value_mut(block).pool = pool;
            if let Some(row) = self.tag(block).row() {
                self.free.get_mut(pool, row).insert(Entry::new(block, self.layout.span(block)));
            }
        }
    }

    /// Makes a live block of the start of a fit in the request's pool. It is the short form of a
    /// claim and [`Self::allocate`].
    #[inline(always)]
    pub fn allocate_start(&mut self, fit: Fit, request: Request) -> BlockInfo {
        let (Entry { id, start, .. }, len) = (fit.entry, request.len);
        let index = self.free.get_mut(request.pool, fit.row);
        index.remove(fit.entry);
        let mut is_free_beside = self.layout.is_free_beside(id);
        if len < fit.entry.len {
            let rest = Entry { len: fit.entry.len - len, start: start + len, id };
            index.insert(Entry { id: self.layout.map.split(id, rest.start), ..rest });
            is_free_beside[1] = true;
        }
        let tag = self.layout.map.value_mut(id);
        tag.state = State::Live(request.stream);
        let tag = *tag;
        self.set_requested(id, request.bytes);
        BlockInfo { id, span: Span::at(start, len), tag, requested: request.bytes, is_free_beside }
    }

    /// Makes a live block of a claim.
    pub fn allocate(&mut self, claim: Claim, request: Request) -> BlockId {
        let id = self.commit(claim, State::Live(request.stream));
        self.set_requested(id, request.bytes);
        id
    }

    /// `span` is part of a hole.
    pub fn add_anchor(&mut self, near: BlockId, span: Span) -> BlockId {
        let claim = self.claim(near, span);
        let id = self.commit(claim, State::Anchor { is_open: true });
        self.set_requested(id, 0);
        id
    }

    /// Makes a live block of `span`, which is inside an alias that has none. `alias` stays with the
    /// lowest part.
    pub fn allocate_in_alias(&mut self, alias: BlockId, span: Span, request: Request) -> BlockId {
        let (whole, map) = (self.span(alias), &mut self.layout.map);
        let id = if whole.start < span.start { map.split(alias, span.start) } else { alias };
        if span.end < whole.end {
            map.split(id, span.end);
        }
        map.value_mut(id).state = State::Live(request.stream);
        self.set_requested(id, request.bytes);
        id
    }

    /// Undoes that. The alias has the addresses `whole`.
    pub fn free_in_alias(&mut self, alias: BlockId, whole: Span) {
        while let Some(above) = self.above(alias).filter(|_| self.span(alias).end < whole.end) {
            self.layout.map.merge(alias, above);
        }
        self.layout.map.value_mut(alias).state = State::Aliased;
    }

    /// Changes a block's state, merges it with neighbours in the same state, and gives its id.
    ///
    /// Only the ids of the blocks that merge can become invalid.
    pub fn set_state(&mut self, id: BlockId, state: State) -> BlockId {
        self.unindex(id);
        let tag = self.layout.map.value_mut(id);
        if !state.is_free() {
            tag.pool = tag.pool.on_device();
        }
        let tag = BlockTag { state, ..*tag };
        self.put(id, tag)
    }

    /// Frees an active or claimed block, of which the parts `on_host`, highest first, have host memory.
    pub fn set_free(&mut self, id: BlockId, state: State, on_host: impl Iterator<Item = Span>) {
        let (whole, tag) = (self.span(id), BlockTag { state, ..self.tag(id) });
        let (host, device) = (tag.pool.on_host(), tag.pool.on_device());
        let cuts = on_host.flat_map(|part| [(part.end, device), (part.start, host)]);
        let mut top = whole.end;
        for (at, pool) in cuts.chain([(whole.start, device)]) {
            if at < std::mem::replace(&mut top, at) {
                let part = if at == whole.start { id } else { self.layout.map.split(id, at) };
                self.layout.map.value_mut(part).pool = pool;
                self.put(part, BlockTag { pool, ..tag });
            }
        }
    }

    /// The same for an active block, which is in no index.
    #[inline(always)]
    pub fn deactivate(&mut self, block: BlockInfo, state: State) {
        self.put(block.id, BlockTag { state, ..block.tag });
    }

    /// Applies edits whose spans don't overlap.
    pub fn apply(&mut self, edits: impl IntoIterator<Item = Edit>) {
        // Every span is claimed before anything merges, which keeps each `near` valid.
        let claim = |edit: Edit| (self.claim(edit.near, edit.span), edit.state);
        for (claim, state) in Vec::from_iter(edits.into_iter().map(claim)) {
            self.commit(claim, state);
        }
    }

    /// Takes a span of holes and free blocks out of use. No id becomes invalid.
    pub fn claim(&mut self, near: BlockId, span: Span) -> Claim {
        let covering: SmallVec<[_; 8]> = self.covering(near, span).collect();
        let take = |id| {
            let (Span { start, end }, old) = (self.span(id), self.state(id));
            let part = Span { start: start.max(span.start), end: end.min(span.end) };
            (self.cut_out(id, part, State::Claimed { has_memory: old.has_memory() }), old)
        };
        Claim(covering.into_iter().map(take).collect())
    }

    /// Makes one block of a claim.
    pub fn commit(&mut self, Claim(parts): Claim, state: State) -> BlockId {
        let lowest = parts[0].0;
        parts[1..].iter().for_each(|&(above, _)| self.layout.map.merge(lowest, above));
        self.set_state(lowest, state)
    }

    /// Gives each part of a claim the state that it had.
    pub fn undo(&mut self, Claim(parts): Claim) {
        parts.into_iter().for_each(|(id, old)| _ = self.set_state(id, old));
    }

    /// Cuts `span` out of one indexed block, and gives it a state that has no index. `id` stays with
    /// the lowest part.
    fn cut_out(&mut self, mut id: BlockId, span: Span, state: State) -> BlockId {
        let (whole, tag, map) = (self.span(id), self.tag(id), &mut self.layout.map);
        debug_assert!(tag.row().is_some(), "{span:?} is in use");
        if let Some(row) = tag.row() {
            let index = self.free.get_mut(tag.pool, row);
            index.remove(Entry::new(id, whole));
            if whole.start < span.start {
                index.insert(Entry::new(id, Span { end: span.start, ..whole }));
                id = map.split(id, span.start);
            }
            if span.end < whole.end {
                let above = map.split(id, span.end);
                index.insert(Entry::new(above, Span { start: span.end, ..whole }));
            }
        }
        map.value_mut(id).state = state;
        id
    }

    /// [`Self::set_state`] for a block that is in no index.
    #[inline(always)]
    fn put(&mut self, mut id: BlockId, tag: BlockTag) -> BlockId {
        let map = &mut self.layout.map;
        map.value_mut(id).state = tag.state;
        let Some(row) = tag.row() else { return id };
        let (index, [below, above]) = (self.free.get_mut(tag.pool, row), map.beside(id));
        let joins =
            |&(_, other): &(BlockId, &BlockTag)| other.state == tag.state && other.pool == tag.pool;
        let [below, above] =
            [below.filter(joins).map(|it| it.0), above.filter(joins).map(|it| it.0)];
        if let Some(above) = above {
            index.remove(Entry::new(above, map.span(above)));
            map.merge(id, above);
        }
        if let Some(below) = below {
            index.remove(Entry::new(below, map.span(below)));
            map.merge(below, id);
            id = below;
        }
        index.insert(Entry::new(id, map.span(id)));
        id
    }

    fn unindex(&mut self, id: BlockId) {
        let tag @ BlockTag { pool, .. } = self.tag(id);
        if let Some(row) = tag.row() {
            self.free.get_mut(pool, row).remove(Entry::new(id, self.layout.span(id)));
        }
    }

    #[inline(always)]
    fn set_requested(&mut self, id: BlockId, bytes: usize) {
        #[cold]
        fn extend(requested: &mut Vec<usize>, id: BlockId, bytes: usize) {
            requested.resize(id.0 as usize + 1, bytes);
        }
        match self.layout.requested.get_mut(id.0 as usize) {
            Some(slot) => *slot = bytes,
            None => extend(&mut self.layout.requested, id, bytes),
        }
    }
}

#[cfg(feature = "sim")]
impl BlockMap {
    /// Every block, in no order.
    pub fn ids(&self) -> impl Iterator<Item = BlockId> {
        self.layout.map.ids()
    }

    /// Checks the invariant from scratch.
    pub fn audit(&self) -> Result<(), String> {
        let (mut reached, mut indexed) = (0, 0);
        for reservation in self.reservations() {
            let Reservation { span: whole, lowest } = self.reservation(reservation);
            let (pool, mut end, mut below) = (self.pool(lowest).on_device(), whole.start, None);
            ensure!(self.by_part.contains(&(pool.part(), reservation)), "{whole:?} is not listed");
            for id in self.from(lowest) {
                let (span, tag @ BlockTag { state, .. }) = (self.span(id), self.tag(id));
                let is_linked = span.start == end && self.below(id) == below;
                ensure!(is_linked && span.len() > 0, "{span:?} is linked wrongly");
                let shared = BlockTag { state, reservation, ..self.tag(lowest) };
                let shared = BlockTag {
                    pool: if tag.pool.is_on_host() && state.is_free() {
                        pool.on_host()
                    } else {
                        pool
                    },
                    ..shared
                };
                ensure!(tag == shared, "{span:?} is tagged wrongly");
                if let Some(row) = tag.row() {
                    ensure!(below.is_none_or(|it| self.tag(it) != tag), "{span:?} is not merged");
                    let (index, entry) = (self.free.get(tag.pool, row), Entry::new(id, span));
                    ensure!(index.at_least(entry.len).any(|it| it == entry), "{span:?} is lost");
                    indexed += 1;
                }
                (end, below, reached) = (span.end, Some(id), reached + 1);
            }
            ensure!(end == whole.end, "the blocks of {whole:?} don't tile it");
        }
        ensure!(self.by_part.len() == self.reservations.len(), "a reservation is listed twice");
        ensure!(self.ids().count() == reached, "a block is in no reservation");
        for index in self.free.all().filter(|index| !index.is_empty()) {
            let (count, bytes) =
                index.at_least(0).fold((0, 0), |it, new| (it.0 + 1, it.1 + new.len));
            ensure!(bytes == index.bytes() && count <= indexed, "an index has a stale entry");
            indexed -= count;
        }
        Ok(())
    }
}
