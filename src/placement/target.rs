//! Where to put a request that no free block fits: the addresses that lack the least memory.

use smallvec::SmallVec;

use super::plan::{SearchMode, Target};
use crate::tables::{BlockMap, BlockTag, State};
use crate::types::{BlockId, Fixed, Request, SizePool};
use crate::units::{Address, Span};

/// Targets are sought around this many of the largest free blocks of each kind. A target that saves
/// much has a large free block in it, and a bound keeps the search from growing with the heap.
const ANCHORS: usize = 16;

/// The best target around a few anchors in the request's pool or, as a last resort, around any free
/// block of either size.
pub(super) fn find(blocks: &BlockMap, request: Request, mode: SearchMode) -> Option<Target> {
    if let Some(Fixed { near, start, .. }) = request.fixed {
        let (span, stream) = (Span::at(start, request.len), Some(request.stream));
        let is_usable = |it: BlockTag| {
            it.state == State::Hole || it.state.is_free_for(stream) && !it.pool.is_on_host()
        };
        return blocks
            .covering(near, span)
            .all(|id| is_usable(blocks.tag(id)))
            .then(|| at(blocks, near, span));
    }
    if mode != SearchMode::LastResort {
        return find_in(blocks, request, request.pool, mode);
    }
    let found = request.pool.part().size_pools().map(|pool| find_in(blocks, request, pool, mode));
    found.into_iter().flatten().min_by_key(|it| (it.missing, blocks.pool(it.near) != request.pool))
}

/// The lowest place for the request in one block that is large enough.
pub(super) fn within(blocks: &BlockMap, id: BlockId, request: Request) -> Option<Target> {
    Some(at(blocks, id, blocks.span(id).first_aligned(request.len, request.align)?))
}

/// The holes that `span` overlaps, whole.
pub(super) fn holes(blocks: &BlockMap, near: BlockId, span: Span) -> SmallVec<[Span; 4]> {
    let holes = blocks.covering(near, span).filter(|&id| blocks.state(id) == State::Hole);
    holes.map(|id| blocks.span(id)).collect()
}

fn at(blocks: &BlockMap, near: BlockId, span: Span) -> Target {
    let overlaps = holes(blocks, near, span).into_iter().filter_map(|hole| hole.overlap(span));
    Target { near, span, missing: overlaps.map(Span::len).sum() }
}

fn find_in(
    blocks: &BlockMap,
    request: Request,
    pool: SizePool,
    mode: SearchMode,
) -> Option<Target> {
    let anchors = if mode == SearchMode::LastResort { usize::MAX } else { ANCHORS };
    let idle = (mode != SearchMode::CacheFirst).then(|| blocks.free().idle(pool));
    let holes = blocks.free().holes(pool);
    let hole = holes.best_fit(request.padded_len()).or_else(|| holes.at_least(0).next_back());
    [blocks.free().cached(pool, request.stream)]
        .into_iter()
        .chain(idle)
        .flat_map(|index| index.at_least(0).rev().take(anchors))
        .chain(hole)
        .flat_map(|anchor| around(blocks, anchor.id, request, mode))
        .min_by_key(|target| (target.missing, target.span.start))
}

/// The lowest target near `anchor`, and those that start and end with it, shifted to fit.
fn around(
    blocks: &BlockMap,
    anchor: BlockId,
    request @ Request { len, align, .. }: Request,
    mode: SearchMode,
) -> impl Iterator<Item = Target> {
    let is_usable = |tag: BlockTag| match tag.state {
        _ if tag.pool.is_on_host() => false,
        State::Hole => true,
        State::Idle => mode != SearchMode::CacheFirst,
        state => state.is_free_for(Some(request.stream)),
    };
    let run = blocks.run_around(anchor, request.padded_len(), is_usable).span;
    let Span { start, end } = blocks.span(anchor);
    let starts = run.first_aligned(len, align).map(|lowest| {
        let highest = (run.end - len).align_down(align);
        let ending_with_it = Address(end.0.saturating_sub(len as u64)).align_down(align);
        [lowest.start, start.align_up(align), ending_with_it]
            .map(|it| it.clamp(lowest.start, highest))
    });
    starts.into_iter().flatten().map(move |start| at(blocks, anchor, Span::at(start, len)))
}
