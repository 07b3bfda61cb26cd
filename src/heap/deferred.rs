//! What happens when a fence has passed or a hold has gone.

use std::sync::Arc;

use super::memory::Memory;
use super::state::{Deferred, Heap};
use super::{aliases, pool_life};
use crate::backing::Release;
use crate::tables::State;
use crate::types::{BlockId, Epoch, GraphId, SizePool, StreamId};

pub(super) fn run(heap: &mut Heap, item: Deferred) {
    match item {
        Deferred::Frees(stream, epoch) => {
            heap.epochs.note_passed(stream);
            make_idle(&mut heap.memory, stream, Some(epoch));
        }
        Deferred::Stale(ids) => ids.into_iter().for_each(|id| heap.memory.release_stale(id)),
        Deferred::Alias(id) => heap.memory.remove_alias(id),
        Deferred::Holds(ids) => ids.into_iter().for_each(|id| release_hold(heap, id)),
        Deferred::Graph(graph) => forget_graph(heap, graph),
        Deferred::Import(start) => {
            heap.memory.releases.extend(Arc::into_inner(start).map(Release::Import));
        }
        Deferred::Nothing => {}
    }
}

/// Makes idle the stream's cached blocks of one epoch, or of all.
pub(super) fn make_idle(memory: &mut Memory, stream: StreamId, epoch: Option<Epoch>) {
    for pool in Vec::from_iter(memory.blocks.free().pools_with_cache(stream)) {
        make_idle_in(memory, pool, stream, epoch);
    }
}

pub(super) fn make_idle_in(
    memory: &mut Memory,
    pool: SizePool,
    stream: StreamId,
    epoch: Option<Epoch>,
) {
    let cached = memory.blocks.free().cached(pool, stream).at_least(0);
    for id in Vec::from_iter(cached.map(|entry| entry.id)) {
        if epoch.is_none_or(|epoch| memory.blocks.state(id) == State::Cached(stream, epoch)) {
            memory.blocks.set_state(id, State::Idle);
        }
    }
}

/// Keeps an active block out of use, after its free too, until the hold is released.
pub(super) fn add_hold(heap: &mut Heap, id: BlockId) {
    mark_held(&mut heap.memory, id);
    heap.holds.add(id);
}

/// Takes a live block off the fast path of a free.
pub(super) fn mark_held(memory: &mut Memory, id: BlockId) {
    if let State::Live(owner) = memory.blocks.state(id) {
        memory.blocks.set_state(id, State::LiveWithHolds(owner));
    }
}

pub(super) fn release_hold(Heap { memory, holds, .. }: &mut Heap, id: BlockId) {
    let Some(handle) = holds.release(id) else { return };
    match memory.blocks.state(id) {
        State::Live(owner) | State::LiveWithHolds(owner) => {
            _ = memory.blocks.set_state(id, State::Live(owner))
        }
        State::Anchor { is_open: true } => {}
        State::Anchor { is_open: false } => memory.end_growable(id),
        _ => {
            count_pending(memory, id, -1);
            complete_free(memory, id, handle, State::Idle);
        }
    }
}

pub(super) fn count_pending(memory: &mut Memory, id: BlockId, sign: isize) {
    if !memory.pools.is_asleep(memory.blocks.pool(id).id()) {
        memory.recorder.count_pending(sign * memory.blocks.span(id).len() as isize);
    }
}

/// Makes a freed block reusable, in this state.
pub(super) fn complete_free(memory: &mut Memory, id: BlockId, handle: u64, state: State) {
    let block = memory.blocks.info(id);
    if memory.pools.is_asleep(block.tag.pool.id()) {
        memory.recorder.count_sleeping(block.tag.pool.id(), -(block.span.len() as isize));
        memory.recorder.history.forget(id);
    } else {
        memory.count_completion(block, || handle);
    }
    memory.cold.remove(&id);
    if block.tag.is_alias {
        aliases::vacate(memory, block, state);
    } else {
        memory.make_free(id, state);
    }
}

/// The graph's launches have run.
pub(super) fn forget_graph(heap: &mut Heap, graph: GraphId) {
    if let Some(holds) = heap.captures.remove_graph(graph) {
        holds.blocks.into_iter().for_each(|block| release_hold(heap, block));
        pool_life::remove_graph(&mut heap.memory, holds.pool);
    }
}
