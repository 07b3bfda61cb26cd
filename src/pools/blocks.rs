//! The state of every address, and the indexes that find the free ones.
//!
//! Two invariants hold between calls: an interval is in the index that its label names, and no two
//! neighbours have the same label if it is one that has an index.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::labels::{Label, Pool, PoolId, State};
use super::pins::{Chain, Chains, Pinned};
use crate::interval_map::{IntervalId, IntervalMap};
use crate::size_index::{Entry, SizeIndex};
use crate::streams::StreamId;
use crate::units::Span;

/// An interval as it is now.
#[derive(Clone, Copy)]
pub(super) struct View {
    pub id: IntervalId,
    pub span: Span,
    pub label: Label,
    /// For the addresses just below and above it.
    pub is_free_beside: [bool; 2],
}

impl View {
    #[inline(always)]
    fn of(map: &IntervalMap<Label>, id: IntervalId) -> Self {
        let is_free = |it: Option<(_, &Label)>| it.is_some_and(|(_, it)| !it.state.is_taken());
        let [below, above] = map.beside(id);
        let is_free_beside = [is_free(below), is_free(above)];
        Self { id, span: map.span(id), label: map.value(id), is_free_beside }
    }
}

/// A free block that is large enough.
#[derive(Clone, Copy)]
pub(super) struct Fit {
    pub entry: Entry,
    row: usize,
}

impl Fit {
    #[inline]
    pub fn is_idle(self) -> bool {
        self.row == IDLE_ROW
    }
}

/// Gives a new state to a span that only indexed intervals cover.
#[derive(Clone, Copy)]
pub(super) struct Edit {
    /// Any interval in the span's chain. The nearer, the faster.
    pub near: IntervalId,
    pub span: Span,
    pub state: State,
}

/// Neighbouring intervals that are out of use, lowest first, with the states that they had.
pub(super) struct Claim(SmallVec<[(IntervalId, State); 4]>);

/// Neighbouring intervals.
pub(super) struct Run {
    pub lowest: IntervalId,
    pub highest: IntervalId,
    pub span: Span,
}

const HOLE_ROW: usize = 0;
const IDLE_ROW: usize = 1;
const FIRST_STREAM_ROW: usize = 2;

#[inline]
fn stream_row(stream: StreamId) -> usize {
    FIRST_STREAM_ROW + stream.0 as usize
}

/// For each pool an index of holes, of idle blocks, and then of each stream's cache.
struct Rows(Vec<Vec<SizeIndex>>);

impl Rows {
    #[inline(always)]
    fn index_for(&mut self, Label { pool, state, .. }: Label) -> Option<&mut SizeIndex> {
        let row = match state {
            State::Hole => HOLE_ROW,
            State::Idle => IDLE_ROW,
            State::Cached(stream, _) => stream_row(stream),
            State::Live(_) | State::Tied(_) | State::Pending | State::Vacated | State::Claimed => {
                return None;
            }
        };
        Some(&mut self.0[pool.0 as usize][row])
    }
}

pub(super) struct Blocks {
    map: IntervalMap<Label>,
    rows: Rows,
    chains: Chains,
    /// The lowest interval of each chain.
    by_pool: BTreeSet<(PoolId, IntervalId)>,
}

impl Blocks {
    pub fn new() -> Self {
        let mut blocks = Self {
            map: IntervalMap::new(),
            rows: Rows(Vec::new()),
            chains: Chains::default(),
            by_pool: BTreeSet::new(),
        };
        blocks.add_stream(PoolId::GENERAL, StreamId(0));
        blocks
    }

    /// Lets the stream use a pair of pools.
    pub fn add_stream(&mut self, id: PoolId, stream: StreamId) {
        let pools = &mut self.rows.0;
        pools.resize_with(pools.len().max(id.large().0 as usize + 1), Vec::new);
        for pool in id.both() {
            let rows = &mut pools[pool.0 as usize];
            rows.resize_with(rows.len().max(stream_row(stream) + 1), SizeIndex::default);
        }
    }

    #[inline]
    pub fn map(&self) -> &IntervalMap<Label> {
        &self.map
    }

    pub fn holes(&self, pool: Pool) -> &SizeIndex {
        &self.rows.0[pool.0 as usize][HOLE_ROW]
    }

    #[inline]
    pub fn idle(&self, pool: Pool) -> &SizeIndex {
        &self.rows.0[pool.0 as usize][IDLE_ROW]
    }

    #[inline]
    pub fn cached(&self, pool: Pool, stream: StreamId) -> &SizeIndex {
        &self.rows.0[pool.0 as usize][stream_row(stream)]
    }

    /// The best fit among the free blocks that `stream` may use.
    #[inline(always)]
    pub fn best_fit(&self, pool: Pool, stream: StreamId, len: usize) -> Option<Fit> {
        let own = self.best_cached_fit(pool, stream, len);
        if self.idle(pool).is_empty() {
            return own;
        }
        match self.idle(pool).best_fit(len) {
            Some(entry) if own.is_none_or(|own| entry < own.entry) => {
                Some(Fit { entry, row: IDLE_ROW })
            }
            _ => own,
        }
    }

    /// The same, clear of the idle blocks.
    #[inline(always)]
    pub fn best_cached_fit(&self, pool: Pool, stream: StreamId, len: usize) -> Option<Fit> {
        Some(Fit { entry: self.cached(pool, stream).best_fit(len)?, row: stream_row(stream) })
    }

    /// Makes a live block of the first `len` bytes of a fit. It is the short form of [`Self::take`].
    #[inline(always)]
    pub fn take_start(&mut self, pool: Pool, fit: Fit, len: usize, stream: StreamId) -> View {
        let Entry { id, start, .. } = fit.entry;
        let index = &mut self.rows.0[pool.0 as usize][fit.row];
        index.remove(fit.entry);
        let mut view = View::of(&self.map, id);
        if len < fit.entry.len {
            let rest = Entry { len: fit.entry.len - len, start: start + len, id };
            index.insert(Entry { id: self.map.split(id, rest.start), ..rest });
            view.is_free_beside[1] = true;
        }
        (view.span, view.label.state) = (Span::at(start, len), State::Live(stream));
        self.map.value_mut(id).state = view.label.state;
        view
    }

    /// Adds a reservation or a fallback segment. The id stays with its lowest interval for good.
    pub fn add_chain(
        &mut self,
        span: Span,
        pool: Pool,
        state: State,
        granule: Option<usize>,
    ) -> IntervalId {
        let chain = self.chains.next_id();
        let id = self.map.insert(span, Label { pool, state: State::Claimed, chain });
        self.chains.add(Chain::new(span, id, granule));
        self.by_pool.insert((pool.id(), id));
        self.set_state(id, state)
    }

    /// Removes a chain that is one indexed interval.
    pub fn remove_chain(&mut self, id: IntervalId) {
        self.unindex(id);
        self.chains.remove(self.map.value(id).chain);
        self.by_pool.remove(&(self.map.value(id).pool.id(), id));
        self.map.remove(id);
    }

    pub fn chains(&self) -> impl Iterator<Item = &Chain> {
        self.chains.iter()
    }

    /// The lowest interval of each chain in a pair of pools.
    pub fn chains_in(&self, id: PoolId) -> Vec<IntervalId> {
        let all = self.by_pool.range((id, IntervalId(0))..=(id, IntervalId(u32::MAX)));
        all.map(|&(_, lowest)| lowest).collect()
    }

    pub fn chain_of(&self, id: IntervalId) -> &Chain {
        &self.chains[self.map.value(id).chain]
    }

    /// Notes a new unit in the chain of `near`.
    pub fn add_unit(&mut self, near: IntervalId, unit: Span) {
        self.chains[self.map.value(near).chain].add_unit(unit);
    }

    #[inline(always)]
    pub fn view(&self, id: IntervalId) -> View {
        View::of(&self.map, id)
    }

    /// Counts a block that becomes active or stops being so.
    #[inline(always)]
    pub fn count_pins(&mut self, block: View, is_active: bool) -> Pinned {
        self.chains[block.label.chain].count(block.span, is_active, block.is_free_beside)
    }

    /// The intervals from `lowest` up.
    pub fn chain(&self, lowest: IntervalId) -> impl Iterator<Item = IntervalId> {
        std::iter::successors(Some(lowest), |&id| self.map.above(id))
    }

    /// Hands a whole chain to another pool.
    pub fn transfer_chain(&mut self, lowest: IntervalId, pool: Pool) {
        self.by_pool.remove(&(self.map.value(lowest).pool.id(), lowest));
        self.by_pool.insert((pool.id(), lowest));
        for id in self.chain(lowest).collect::<Vec<_>>() {
            self.unindex(id);
            let label = Label { pool, ..self.map.value(id) };
            *self.map.value_mut(id) = label;
            if let Some(index) = self.rows.index_for(label) {
                index.insert(Entry::new(id, self.map.span(id)));
            }
        }
    }

    /// Cuts `span` out of one indexed interval, and gives it a state that has no index.
    ///
    /// No id becomes invalid: `id` stays with the lowest part.
    pub fn take(&mut self, mut id: IntervalId, span: Span, state: State) -> IntervalId {
        let (whole, label) = (self.map.span(id), self.map.value(id));
        if let Some(index) = self.rows.index_for(label) {
            index.remove(Entry::new(id, whole));
            if whole.start < span.start {
                index.insert(Entry::new(id, Span { end: span.start, ..whole }));
                id = self.map.split(id, span.start);
            }
            if span.end < whole.end {
                let above = self.map.split(id, span.end);
                index.insert(Entry::new(above, Span { start: span.end, ..whole }));
            }
        }
        self.map.value_mut(id).state = state;
        id
    }

    /// Changes an interval's state, merges it with neighbours in the same state, and gives its id.
    ///
    /// Only the ids of the intervals that merge can become invalid.
    pub fn set_state(&mut self, id: IntervalId, state: State) -> IntervalId {
        self.unindex(id);
        self.put(id, Label { state, ..self.map.value(id) })
    }

    /// The same for an interval that is in no index.
    #[inline(always)]
    pub fn put(&mut self, mut id: IntervalId, label: Label) -> IntervalId {
        let Self { map, rows, .. } = self;
        map.value_mut(id).state = label.state;
        let Some(index) = rows.index_for(label) else { return id };
        let [below, above] = map.beside(id);
        let joins = |&(_, other): &(IntervalId, &Label)| other.state == label.state;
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

    /// Applies edits whose spans don't overlap, and gives each one's interval. Of those, only the
    /// ones whose state has no index are sure to stay valid.
    pub fn apply(&mut self, edits: &[Edit]) -> SmallVec<[IntervalId; 8]> {
        // Every span is claimed before anything merges, which keeps each `near` valid.
        let claims: Vec<_> = edits.iter().map(|edit| self.claim(edit.near, edit.span)).collect();
        claims.into_iter().zip(edits).map(|(claim, edit)| self.settle(claim, edit.state)).collect()
    }

    /// Takes a span that only indexed intervals cover out of use. No id becomes invalid.
    pub fn claim(&mut self, near: IntervalId, span: Span) -> Claim {
        let covering: SmallVec<[_; 8]> = self.covering(near, span).collect();
        let take = |id| {
            let (Span { start, end }, old) = (self.map.span(id), self.map.value(id).state);
            debug_assert!(old.is_indexed());
            let part = Span { start: start.max(span.start), end: end.min(span.end) };
            (self.take(id, part, State::Claimed), old)
        };
        Claim(covering.into_iter().map(take).collect())
    }

    /// Makes one interval of a claim.
    pub fn settle(&mut self, Claim(parts): Claim, state: State) -> IntervalId {
        let lowest = parts[0].0;
        parts[1..].iter().for_each(|&(above, _)| self.map.merge(lowest, above));
        self.set_state(lowest, state)
    }

    pub fn withdraw(&mut self, Claim(parts): Claim) {
        parts.into_iter().for_each(|(id, old)| _ = self.set_state(id, old));
    }

    /// The intervals that overlap `span`, lowest first.
    pub fn covering(&self, mut near: IntervalId, span: Span) -> impl Iterator<Item = IntervalId> {
        while let Some(below) = self.map.below(near)
            && span.start < self.map.span(near).start
        {
            near = below;
        }
        self.chain(near)
            .skip_while(move |&id| self.map.span(id).end <= span.start)
            .take_while(move |&id| self.map.span(id).start < span.end)
    }

    /// The interval with the neighbours whose state `joins`, until `reach` bytes lie on each side.
    pub fn run_around(&self, id: IntervalId, reach: usize, joins: impl Fn(State) -> bool) -> Run {
        let joined = |id: Option<IntervalId>| id.filter(|&id| joins(self.map.value(id).state));
        let core = self.map.span(id);
        let (mut lowest, mut highest) = (id, id);
        while core.start - self.map.span(lowest).start < reach
            && let Some(below) = joined(self.map.below(lowest))
        {
            lowest = below;
        }
        while self.map.span(highest).end - core.end < reach
            && let Some(above) = joined(self.map.above(highest))
        {
            highest = above;
        }
        let span = Span { start: self.map.span(lowest).start, end: self.map.span(highest).end };
        Run { lowest, highest, span }
    }

    #[cfg(feature = "sim")]
    pub fn indexes(&self) -> impl Iterator<Item = &SizeIndex> {
        self.rows.0.iter().flatten()
    }

    #[inline(always)]
    fn unindex(&mut self, id: IntervalId) {
        if let Some(index) = self.rows.index_for(self.map.value(id)) {
            index.remove(Entry::new(id, self.map.span(id)));
        }
    }
}
