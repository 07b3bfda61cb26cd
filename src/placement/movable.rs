//! Finding the chunks that a request may take from elsewhere.

use super::aliases::has_aliases;
use super::free_runs::{FreeRuns, chunks_in, is_idle};
use super::plan::{Conditions, FreeChunk};
use super::view::View;
use crate::tables::Run;
use crate::types::{BlockId, Request, SizePool};
use crate::units::{MAX_BYTES, Span};

/// A miss looks at this many pools with free chunks, and one more for each granule that it lacks. A
/// shortage releases the chunks of the rest.
pub(super) const MOST_POOLS: usize = 16;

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

/// The free chunks outside `target`, best first: idle ones, and those in the stream's cache. What
/// an alias could gather stays where it is. No more pools are searched once `enough` bytes are idle.
pub(super) fn find(
    view @ View { blocks, chunks, pools, .. }: View<'_>,
    request: Request,
    target: Option<Span>,
    missing: usize,
    conditions: Conditions,
    enough: usize,
) -> Vec<(FreeChunk, ChunkTraits)> {
    // A graph's launches are not ordered with the work that a cache waits for.
    let stream = Some(request.stream).filter(|_| !request.pool.part().is_captured());
    let stays = |&pool: &SizePool| {
        pool == request.pool && has_aliases(view, pool)
            || is_spared(view, pool, request, conditions)
    };
    let (mut found, mut movable) = (Vec::new(), 0);
    for pool in sources(view, request, missing).into_iter().filter(|pool| !stays(pool)) {
        let FreeRuns(mut runs) =
            FreeRuns::with_chunks(view, pool, stream, missing, conditions.has_fences);
        runs.sort_by_key(|&run| rank(view, run));
        for run in runs {
            let first = found.len();
            for chunk in chunks_in(view, run)
                .filter(|it| target.is_none_or(|span| it.span.overlap(span).is_none()))
            {
                let traits = ChunkTraits {
                    len: chunk.span.len(),
                    is_busy: !conditions.is_stream_idle && !is_idle(view, chunk),
                    is_foreign: blocks.pool(chunk.near).id() != request.pool.id(),
                    can_move: chunks[chunk.id].has_flags(conditions.flags)
                        && pools.can_exchange_chunks(pool.id(), request.pool.id()),
                };
                movable += if traits.is_busy { 0 } else { traits.len };
                found.push((chunk, traits));
            }
            // From the open end, or else from the top, where best fit comes last.
            if open_ends(view, run) != [true, false] {
                found[first..].reverse();
            }
        }
        // A pool with a limit may need its own chunks, whatever the others have.
        if movable >= enough && pools.allowance(request.pool.id()) == usize::MAX {
            break;
        }
    }
    found
}

/// What all of those come to, where they can be moved or traded for new ones.
pub(super) fn bytes(view: View<'_>, request: Request, conditions: Conditions) -> usize {
    let all = find(view, request, None, MAX_BYTES, conditions, MAX_BYTES).into_iter();
    let is_usable = |it: &ChunkTraits| !it.is_busy || it.can_move && view.policy.may_move();
    all.map(|(_, traits)| traits).filter(is_usable).map(|it| it.len).sum()
}

/// The pools to look at. The request's own is always among them.
fn sources(
    View { pools, policy, .. }: View<'_>,
    request: Request,
    missing: usize,
) -> Vec<SizePool> {
    let most = MOST_POOLS + missing / policy.granule().unwrap_or(usize::MAX);
    let mut sources = Vec::from_iter(pools.releasable().take(most));
    for own in request.pool.part().device_pools() {
        if pools.can_release(own.part()) && !sources.contains(&own) {
            sources.push(own);
        }
    }
    sources
}

/// Small and large blocks would take the same few chunks from each other at every step. So while
/// there is room, the general small pool keeps as much as the slack.
fn is_spared(view: View<'_>, pool: SizePool, request: Request, conditions: Conditions) -> bool {
    [pool, request.pool] == [SizePool::GENERAL_SMALL, SizePool::GENERAL_LARGE]
        && view.free_bytes(pool, request.stream) <= view.slack()
        && conditions.held + request.len + view.slack() <= view.policy.short_of(conditions.ceiling)
}

/// Lowest first. Each hole makes two more edges for memory to be stranded at, so the best chunks
/// to take close a hole, the next best widen one, and the rest open as few as they can.
fn rank(view: View<'_>, run: Run) -> (u8, usize) {
    match open_ends(view, run) {
        [true, true] => (0, run.span.len()),
        [true, false] | [false, true] => (1, run.span.len()),
        [false, false] => (2, usize::MAX - run.span.len()),
    }
}

/// Whether there is no memory next to the run, below and above.
fn open_ends(View { blocks, .. }: View<'_>, run: Run) -> [bool; 2] {
    let lacks_memory = |id: Option<BlockId>| id.is_none_or(|id| !blocks.state(id).has_memory());
    [blocks.below(run.lowest), blocks.above(run.highest)].map(lacks_memory)
}
