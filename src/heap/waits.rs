//! Choosing the fences to wait for when memory is short.

use std::cmp::Reverse;

use super::fences;
use super::state::{Deferred, Heap};
use crate::driver::{Outcome, with_second_try};
use crate::streams::Fence;
use crate::types::{PoolId, StreamId};

/// Fences behind all the unfinished frees and moves that can be waited for. The stream with the most
/// to give comes first. With `only`, streams that have nothing for that pool are left out.
pub(super) fn all_fences(heap: &mut Heap, only: Option<PoolId>) -> Outcome<Vec<Fence>> {
    let mut all = Vec::new();
    for stream in unfinished_streams(heap, only) {
        all.extend(fences::final_fence(heap, stream)?);
    }
    all.extend(heap.streams.foreign_fences());
    Ok(all)
}

/// The first of [`all_fences`], but `own` comes last: it can use its cache as it is.
pub(super) fn next_fence(
    heap: &mut Heap,
    own: StreamId,
    only: Option<PoolId>,
) -> Outcome<Option<Fence>> {
    for stream in unfinished_streams(heap, only).into_iter().filter(|&stream| stream != own) {
        if let Some(fence) = fences::final_fence(heap, stream)? {
            return Ok(Some(fence));
        }
    }
    let foreign = heap.streams.foreign_fences().next();
    let is_no_help = only.is_some_and(|pool| !has_unfinished_in(heap, pool, own));
    if foreign.is_some() || is_no_help { Ok(foreign) } else { fences::final_fence(heap, own) }
}

/// Whether no wait could free more than the cache of `own`.
pub(super) fn has_only_own_cache(heap: &Heap, own: StreamId) -> bool {
    let mut others = heap.streams.table.watched().into_iter().filter(|&it| it != own);
    !others.any(|it| fences::has_unfinished(heap, it)) && !has_fenced_holds(heap)
}

pub(super) fn has_fences(Heap { streams, .. }: &Heap) -> bool {
    let mut queues = streams.table.watched().into_iter().map(|it| streams.queue(it));
    queues.any(|it| !it.is_empty() && it.is_fenced()) || streams.foreign_fences().len() > 0
}

/// Whether a fence keeps a freed block or a dropped graph.
pub(super) fn has_fenced_holds(Heap { streams, .. }: &Heap) -> bool {
    let mut items = streams.table.watched().into_iter().flat_map(|it| streams.queue(it).items());
    items.any(|it| matches!(it, Deferred::Holds(_) | Deferred::Graph(_)))
        || streams.foreign_fences().len() > 0
}

/// No fewer than the fences that a request may have to wait for, if no other thread adds any.
pub(super) fn most_fences(heap: &Heap) -> usize {
    heap.streams.table.ids().len() + heap.streams.foreign_fences().len()
}

/// For the heap's end, when nobody else can want it: waits for every stream that may use the memory.
/// Says whether all could be fenced.
pub(super) fn finish_all_work(heap: &mut Heap) -> Outcome<bool> {
    let mut all = Vec::from_iter(heap.streams.foreign_fences());
    for stream in heap.streams.table.ids() {
        if heap.streams.table.key(stream).is_some() || heap.streams.is_covered(stream) {
            heap.streams.defer_from_now(stream, Deferred::Nothing);
        }
        all.extend(fences::final_fence(heap, stream)?);
    }
    all.iter().try_for_each(|fence| with_second_try(|| fence.wait()))?;
    let mut streams = heap.streams.table.ids();
    Ok(!heap.has_unfenced_work && streams.all(|it| heap.streams.queue(it).is_fenced()))
}

fn unfinished_streams(heap: &Heap, only: Option<PoolId>) -> Vec<StreamId> {
    let is_unfinished = |&stream: &StreamId| {
        fences::has_unfinished(heap, stream)
            && only.is_none_or(|pool| has_unfinished_in(heap, pool, stream))
    };
    let mut streams =
        Vec::from_iter(heap.streams.table.watched().into_iter().filter(is_unfinished));
    streams.sort_by_cached_key(|&stream| Reverse(fences::cached_bytes(heap, stream)));
    streams
}

fn has_unfinished_in(heap: &Heap, pool: PoolId, stream: StreamId) -> bool {
    fences::has_cache_in(heap, pool, stream)
        || heap.streams.queue(stream).items().any(|item| match item {
            Deferred::Holds(ids) => ids.iter().any(|&id| heap.blocks().pool(id).id() == pool),
            Deferred::Graph(_) => true,
            _ => false,
        })
}
