//! How freed memory passes from one stream to all: cached, then behind a fence, then idle.

use smallvec::SmallVec;

use super::deferred;
use super::state::{Deferred, Heap};
use crate::driver::Outcome;
use crate::streams::{Fence, StreamFences};
use crate::tables::State;
use crate::types::{PoolId, Request, StreamId};

/// A stream with this many epochs outstanding gets no more just to pass its cache on. Blocks of
/// different epochs don't merge, so each fence breaks the cache up a little.
const MAX_SPECULATIVE_EPOCHS: usize = 8;

/// The state of a block that the stream frees now, outside the memory of graphs.
#[inline]
pub(super) fn newly_cached(heap: &mut Heap, stream: StreamId) -> State {
    heap.streams.invalidate_barrier();
    heap.streams.table.watch(stream);
    State::Cached(stream, heap.epochs.note_free(stream))
}

/// The state of free memory that comes to the request's stream. It may bring that stream's queued
/// work with it, so it is idle only for a graph, which gets no such memory.
pub(super) fn spare_state(heap: &mut Heap, request: Request) -> State {
    if request.pool.part().is_captured() {
        return State::Idle;
    }
    heap.streams.note_dependency(request.stream);
    newly_cached(heap, request.stream)
}

pub(super) fn cached_bytes(Heap { memory, .. }: &Heap, stream: StreamId) -> usize {
    let free = memory.blocks.free();
    free.pools_with_cache(stream).map(|pool| free.cached(pool, stream).bytes()).sum()
}

pub(super) fn has_cache(Heap { memory, .. }: &Heap, stream: StreamId) -> bool {
    memory.blocks.free().pools_with_cache(stream).next().is_some()
}

pub(super) fn has_cache_in(heap: &Heap, pool: PoolId, stream: StreamId) -> bool {
    let free = heap.memory.blocks.free();
    pool.ordinary().all_pools().any(|it| !free.cached(it, stream).is_empty())
}

pub(super) fn has_unfinished(heap: &Heap, stream: StreamId) -> bool {
    has_cache(heap, stream) || !heap.streams.queue(stream).is_empty()
}

/// Puts a fence behind the frees that have none, and starts a new epoch.
pub(super) fn fence_frees(heap: &mut Heap, stream: StreamId) {
    if has_cache(heap, stream)
        && let Some(ended) = heap.epochs.end(stream)
    {
        heap.streams.defer(stream, Deferred::Frees(stream, ended));
    }
}

/// The same, unless the stream has many fences already, so that a later poll can take its cache in.
pub(super) fn fence_cache(heap: &mut Heap, stream: StreamId) {
    if heap.epochs.fenced(stream) < MAX_SPECULATIVE_EPOCHS {
        fence_frees(heap, stream);
    }
}

/// [`fence_cache`] for all streams but `own`.
pub(super) fn fence_caches(heap: &mut Heap, own: Option<StreamId>) {
    let others = heap.streams.table.watched().into_iter().filter(|&it| Some(it) != own);
    others.for_each(|it| fence_cache(heap, it));
}

/// A fence behind as much of the stream's unfinished frees and moves as can be waited for.
pub(super) fn final_fence(heap: &mut Heap, stream: StreamId) -> Outcome<Option<Fence>> {
    fence_frees(heap, stream);
    heap.streams.final_fence(stream)
}

/// Makes idle all that the stream has finished with.
pub(super) fn collect(heap: &mut Heap, stream: StreamId) -> Outcome {
    // The stream itself is touched only if need be: it may be another thread's.
    if heap.epochs.unfenced(stream).is_none() && heap.streams.queue(stream).is_fenced() {
        poll_recorded(heap, stream)?;
    } else if has_unfinished(heap, stream) && poll(heap, stream)? {
        deferred::make_idle(&mut heap.memory, stream, None);
        heap.memory.usage.note_idle(stream);
    }
    Ok(())
}

/// Acts on the stream's fences that have passed. Says whether the stream has no work at all.
pub(super) fn poll(heap: &mut Heap, stream: StreamId) -> Outcome<bool> {
    run_passed(heap, |streams, passed| streams.poll(stream, passed))
}

/// Like [`poll`], but records no event.
pub(super) fn poll_recorded(heap: &mut Heap, stream: StreamId) -> Outcome {
    run_passed(heap, |streams, passed| streams.poll_recorded(stream, passed))
}

pub(super) fn poll_foreign(heap: &mut Heap, count: usize) -> Outcome {
    run_passed(heap, |streams, passed| streams.poll_foreign(count, passed))
}

/// Acts on what `poll` finds, even if it then fails.
fn run_passed<T: Default>(
    heap: &mut Heap,
    poll: impl FnOnce(&mut StreamFences<Deferred>, &mut SmallVec<[Deferred; 4]>) -> Outcome<T>,
) -> Outcome<T> {
    if heap.are_fences_paused {
        return Ok(T::default());
    }
    let mut passed = SmallVec::new();
    let outcome = poll(&mut heap.streams, &mut passed);
    passed.into_iter().for_each(|item| deferred::run(heap, item));
    outcome
}
