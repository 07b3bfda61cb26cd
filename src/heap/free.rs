//! Freeing a block that more than its own stream's later work depends on.

use smallvec::smallvec;

use super::state::{Deferred, Heap};
use super::{captured, deferred, fences};
use crate::streams::Fence;
use crate::tables::State;
use crate::types::{BlockId, StreamId};

/// Notes that `user` has work on a live block, or will have until it is freed.
pub(crate) fn record_stream(heap: &mut Heap, id: BlockId, user: StreamId) {
    captured::hold_if_captured(heap, id, user);
    if heap.blocks().state(id).owner() != Some(user) {
        deferred::mark_held(&mut heap.memory, id);
        heap.holds.add_user(id, user);
    }
}

/// Frees a live block of `owner`. `foreign` are fences behind uses on streams that we don't know.
pub(super) fn free_block(heap: &mut Heap, id: BlockId, owner: StreamId, foreign: Vec<Fence>) {
    let (block, handle) = (heap.blocks().info(id), heap.streams.table.handle(owner));
    if !heap.pools().is_asleep(block.tag.pool.id()) {
        heap.memory.count_free(block, owner, || handle);
    }
    let is_graphs = block.tag.pool.part().is_captured();
    let is_reusable = captured::note_free(heap, id, owner) || !is_graphs;
    if heap.holds.contains(id) || !foreign.is_empty() || !is_reusable {
        make_pending(heap, id, owner, foreign);
    } else if is_graphs {
        deferred::complete_free(&mut heap.memory, id, handle, State::Cached(owner, 0));
    } else {
        let cached = fences::newly_cached(heap, owner);
        deferred::complete_free(&mut heap.memory, id, handle, cached);
        heap.streams.note_dependency(owner);
    }
}

/// Ends the uses by a stream that will get no more work, once what it has is done.
pub(super) fn end_uses(heap: &mut Heap, stream: StreamId) {
    if heap.holds.is_user(stream) {
        let held = heap.holds.hold_uses_of(stream);
        held.iter().for_each(|&id| _ = captured::hold_if_captured(heap, id, stream));
        heap.streams.defer_from_now(stream, Deferred::Holds(held));
    }
}

fn make_pending(heap: &mut Heap, id: BlockId, owner: StreamId, foreign: Vec<Fence>) {
    let mut users = heap.holds.free(id, heap.streams.table.handle(owner));
    heap.memory.blocks.set_state(id, State::Pending);
    deferred::count_pending(&mut heap.memory, id, 1);
    users.iter().for_each(|&user| _ = captured::hold_if_captured(heap, id, user));
    users.retain(|&mut user| !heap.streams.is_covered(user));
    (0..users.len() + foreign.len()).for_each(|_| heap.holds.add(id));

    // Each new fence pays for a look at older ones, which keeps the events few. What the driver
    // won't say now, the slow path asks again.
    for stream in users.into_iter().chain([owner]) {
        heap.streams.defer_from_now(stream, Deferred::Holds(smallvec![id]));
        let _ = fences::poll_recorded(heap, stream);
    }
    for fence in foreign {
        heap.streams.defer_foreign(fence, Deferred::Holds(smallvec![id]));
        let _ = fences::poll_foreign(heap, 2);
    }
}
