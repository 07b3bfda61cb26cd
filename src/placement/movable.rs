//! Finding the chunks that a request may take from elsewhere.

use super::plan::{Conditions, FreeChunk, SearchMode, Target};
use super::view::View;
use crate::tables::{Physical, State};
use crate::types::{BlockId, Request, StreamId};
use crate::units::Span;

/// Whole chunks are sought around the largest free blocks of each index: this many, and one more for
/// each granule that is missing. A bound keeps the search from growing with the heap, and a shortage
/// releases the rest once they are idle.
const MOST_CANDIDATES: usize = 256;

/// All that a plan needs to know of a chunk that has no work on it but the requesting stream's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChunkTraits {
    pub len: usize,
    /// Whether the requesting stream's queued work may still use it.
    pub is_busy: bool,
    /// Whether it is in another pool than the request.
    pub is_foreign: bool,
    /// Whether it has the flags that the request needs, and may come to its pool.
    pub can_move: bool,
}

/// Free blocks side by side, all of which one stream may use.
struct FreeRun {
    near: BlockId,
    span: Span,
    /// Whether there is no memory next to it, below and above.
    is_open: [bool; 2],
}

impl FreeRun {
    /// Lowest first. Each hole makes two more edges for memory to be stranded at, so the best chunks
    /// to take close a hole, the next best widen one, and the rest open as few as they can.
    fn rank(&self) -> (u8, usize) {
        match self.is_open {
            [true, true] => (0, self.span.len()),
            [true, false] | [false, true] => (1, self.span.len()),
            [false, false] => (2, usize::MAX - self.span.len()),
        }
    }
}

/// The free chunks outside `target`, best first: idle ones, and those in the stream's cache.
pub(super) fn find(
    view @ View { blocks, chunks, pools, .. }: View<'_>,
    request: Request,
    target: Target,
    conditions: Conditions,
    granule: usize,
) -> Vec<(FreeChunk, ChunkTraits)> {
    // A graph's launches are not ordered with the work that a cache waits for.
    let stream = Some(request.stream).filter(|_| !request.pool.part().is_captured());
    let most = MOST_CANDIDATES + target.missing / granule;
    let mut runs = free_runs(view, stream, conditions.has_fences, granule, most);
    runs.sort_by_key(FreeRun::rank);

    let mut found = Vec::new();
    for FreeRun { near, span, is_open } in runs {
        let (first, is_foreign) = (found.len(), blocks.pool(near).id() != request.pool.id());
        for id in chunks.within(span).filter(|&id| chunks[id].span.overlap(target.span).is_none()) {
            let span = chunks[id].span;
            let is_busy = !conditions.is_stream_idle
                && blocks.covering(near, span).any(|id| blocks.state(id) != State::Idle);
            let can_move = matches!(chunks[id].physical, Physical::Chunk(_, it) if it == conditions.flags)
                && pools.can_exchange_chunks(blocks.pool(near).id(), request.pool.id());
            let traits = ChunkTraits { len: span.len(), is_busy, is_foreign, can_move };
            found.push((FreeChunk { id, span, near }, traits));
        }
        // From the open end, or else from the top, where best fit comes last.
        if is_open != [true, false] {
            found[first..].reverse();
        }
    }
    if conditions.mode == SearchMode::CacheFirst {
        found.sort_by_key(|(_, traits)| !traits.is_busy);
    }
    found
}

/// The runs that may hold a whole chunk, lowest first.
fn free_runs(
    View { blocks, pools, .. }: View<'_>,
    stream: Option<StreamId>,
    has_fences: bool,
    granule: usize,
    most: usize,
) -> Vec<FreeRun> {
    let mut candidates = Vec::new();
    for pool in pools.releasable() {
        let idle = blocks.free().idle(pool);
        if let Some(stream) = stream {
            // Blocks that differ in their fences don't merge, so a chunk may be in many pieces. One
            // of those is then a cached one.
            let least = if has_fences || !idle.is_empty() { 0 } else { granule };
            candidates.extend(blocks.free().cached(pool, stream).at_least(least).rev().take(most));
        }
        candidates.extend(idle.at_least(granule).rev().take(most));
    }
    candidates.sort_unstable_by_key(|block| block.start);

    let lacks_memory = |id: Option<BlockId>| id.is_none_or(|id| !blocks.state(id).has_memory());
    let mut runs: Vec<FreeRun> = Vec::new();
    for block in candidates {
        if runs.last().is_none_or(|last| last.span.end <= block.start) {
            let run = blocks.run_around(block.id, usize::MAX, |it| it.is_free_for(stream));
            let is_open = [blocks.below(run.lowest), blocks.above(run.highest)].map(lacks_memory);
            runs.push(FreeRun { near: block.id, span: run.span, is_open });
        }
    }
    runs
}
