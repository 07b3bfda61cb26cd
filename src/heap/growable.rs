//! Reservations whose owner says which of their addresses have memory.
//!
//! Each step of memory there is an ordinary block. The uses of the whole are noted on its *anchor*, a range
//! with no memory at the top, and a step inherits them when it is freed.

use super::state::{Deferred, Heap};
use super::{captured, deferred, free};
use crate::tables::State;
use crate::types::{BlockId, GraphId, PoolId};
use crate::units::Span;

/// Gives the anchor, which is the last `granule` of `span`.
pub(super) fn open(heap: &mut Heap, span: Span, pool: PoolId, granule: usize) -> BlockId {
    let memory = &mut heap.memory;
    // Those of earlier growables would pile up.
    memory.remove_empty_reservations();
    if pool != PoolId::GENERAL {
        memory.pools.mark_used(pool);
    }
    let near = memory.add_reservation(span, pool.ordinary().fixed(), State::Hole, false);
    memory.blocks.add_anchor(near, Span::at(span.end - granule, granule))
}

/// Whether a graph that can still be launched has used it, or one that is being captured may.
pub(crate) fn is_in_graph(heap: &mut Heap, anchor: BlockId) -> bool {
    if heap.holds.contains(anchor) {
        for user in heap.holds.users(anchor) {
            captured::hold_if_captured(heap, anchor, user);
        }
    }
    let items = || heap.streams.table.ids().flat_map(|it| heap.streams.queue(it).items());
    let is_dropped = |graph| items().any(|it| matches!(*it, Deferred::Graph(its) if its == graph));
    graphs_with(heap, anchor).into_iter().any(|graph| !is_dropped(graph))
}

/// Makes a step wait at its free for all that uses the anchor.
pub(super) fn inherit_holds(heap: &mut Heap, anchor: BlockId, step: BlockId) {
    if !heap.holds.contains(anchor) {
        return;
    }
    heap.holds.users(anchor).into_iter().for_each(|user| free::record_stream(heap, step, user));
    let mut count = 0;
    for graph in graphs_with(heap, anchor) {
        count += usize::from(heap.captures.hold(graph, step));
    }
    for item in heap.streams.items_mut() {
        if let Deferred::Holds(ids) = item
            && ids.contains(&anchor)
        {
            ids.push(step);
            count += 1;
        }
    }
    (0..count).for_each(|_| deferred::add_hold(heap, step));
}

/// Its live steps, lowest first.
pub(super) fn steps(heap: &Heap, anchor: BlockId) -> Vec<BlockId> {
    let active = heap.memory.active_in(heap.blocks().tag(anchor).reservation);
    active.filter(|&id| heap.blocks().state(id).owner().is_some()).collect()
}

/// The steps have been freed. The anchor stays until its last hold has gone.
pub(super) fn close(heap: &mut Heap, anchor: BlockId) {
    heap.memory.blocks.set_state(anchor, State::Anchor { is_open: false });
    heap.holds.free(anchor, 0);
    deferred::release_hold(heap, anchor);
}

fn graphs_with(heap: &Heap, anchor: BlockId) -> Vec<GraphId> {
    heap.captures.graphs_with(anchor).collect()
}
