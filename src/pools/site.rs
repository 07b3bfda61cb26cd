//! Where to put a request that no free block fits: the addresses that lack the least memory.

use smallvec::SmallVec;

use super::Request;
use super::blocks::Blocks;
use super::labels::{Pool, State};
use crate::interval_map::IntervalId;
use crate::units::{Address, Span};

/// Sites are sought around this many of the largest free blocks of each kind. A site that saves
/// much has a large free block in it, and a bound keeps the search from growing with the heap.
const ANCHORS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Search {
    Usual,
    CacheOnly,
    Full,
}

/// Addresses for a request, made of holes and of free blocks that its stream may use.
#[derive(Clone, Copy)]
pub(super) struct Site {
    pub near: IntervalId,
    pub span: Span,
    /// The bytes of holes in it.
    pub missing: usize,
}

impl Site {
    /// The lowest place for the request in one interval that is large enough.
    pub fn within(blocks: &Blocks, id: IntervalId, request: Request) -> Option<Self> {
        let span = blocks.map().span(id).first_aligned(request.len(), request.align)?;
        Some(Self::new(blocks, id, span))
    }

    /// The best site around a few anchors in the request's own pool.
    pub fn find(blocks: &Blocks, request: Request) -> Option<Self> {
        Self::find_in(blocks, request, request.pool(), Search::Usual)
    }

    /// The same, clear of the idle blocks.
    pub fn find_in_cache(blocks: &Blocks, request: Request) -> Option<Self> {
        Self::find_in(blocks, request, request.pool(), Search::CacheOnly)
    }

    /// The best site around any free block of either pool.
    pub fn find_anywhere(blocks: &Blocks, request: Request) -> Option<Self> {
        let sites =
            request.pools.both().map(|pool| Self::find_in(blocks, request, pool, Search::Full));
        let cost =
            |site: &Self| (site.missing, blocks.map().value(site.near).pool != request.pool());
        sites.into_iter().flatten().min_by_key(cost)
    }

    fn find_in(blocks: &Blocks, request: Request, pool: Pool, search: Search) -> Option<Self> {
        let anchors = if search == Search::Full { usize::MAX } else { ANCHORS };
        let idle = (search != Search::CacheOnly).then(|| blocks.idle(pool));
        let holes = blocks.holes(pool);
        let hole = holes.best_fit(request.padded_len()).or_else(|| holes.at_least(0).next_back());
        [blocks.cached(pool, request.stream)]
            .into_iter()
            .chain(idle)
            .flat_map(|index| index.at_least(0).rev().take(anchors))
            .chain(hole)
            .flat_map(|anchor| Self::around(blocks, anchor.id, request, search))
            .min_by_key(|site| (site.missing, site.span.start))
    }

    /// The holes that the site overlaps, whole.
    pub fn holes(&self, blocks: &Blocks) -> SmallVec<[Span; 4]> {
        let covering = blocks.covering(self.near, self.span);
        let holes = covering.filter(|&id| blocks.map().value(id).state == State::Hole);
        holes.map(|id| blocks.map().span(id)).collect()
    }

    fn new(blocks: &Blocks, near: IntervalId, span: Span) -> Self {
        let site = Self { near, span, missing: 0 };
        let overlaps = site.holes(blocks).into_iter().filter_map(|hole| hole.overlap(span));
        Self { missing: overlaps.map(Span::len).sum(), ..site }
    }

    /// The lowest site near `anchor`, and those that start and end with it, shifted to fit.
    fn around(
        blocks: &Blocks,
        anchor: IntervalId,
        request: Request,
        search: Search,
    ) -> impl Iterator<Item = Self> {
        let (len, align) = (request.len(), request.align);
        let is_usable = |state: State| match state {
            State::Hole => true,
            State::Idle => search != Search::CacheOnly,
            _ => state.is_free_for(Some(request.stream)),
        };
        let run = blocks.run_around(anchor, request.padded_len(), is_usable).span;
        let Span { start, end } = blocks.map().span(anchor);
        let starts = run.first_aligned(len, align).map(|lowest| {
            let highest = (run.end - len).align_down(align);
            let ending_with_it = Address(end.0.saturating_sub(len as u64)).align_down(align);
            [lowest.start, start.align_up(align), ending_with_it]
                .map(|at| at.clamp(lowest.start, highest))
        });
        starts.into_iter().flatten().map(move |at| Self::new(blocks, anchor, Span::at(at, len)))
    }
}
