//! The beginning and the end of a capture, and the end of its graph.
//!
//! What is allocated in a capture comes from the part of a named pool whose chunks neither move nor
//! go. Any other block that the capture uses is held for the graph.
//!
//! Callers open and close a capture with the executor, so that none ends under a growth for it.

use super::state::{Deferred, Heap};
use super::{captured, deferred, fences, stream_life};
use crate::driver::CaptureId;
use crate::error::Result;
use crate::tables::Capture;
use crate::types::{BlockId, GraphId, PoolId, PoolPart, StreamId};

/// It keeps the end of a capture from growing with the heap.
const MOST_RETURNED: usize = 1024;

/// Opens the next capture that is begun on `origin`.
pub(crate) fn open_capture(heap: &mut Heap, origin: StreamId, pool: PoolId) -> Result<GraphId> {
    heap.captures.require_vacancy(origin, pool)?;
    heap.pools().require_awake(pool)?;
    let largest =
        heap.streams.table.watched().into_iter().max_by_key(|&it| fences::cached_bytes(heap, it));
    let lender = largest.filter(|&it| heap.pools()[pool].graphs > 0 && fences::has_cache(heap, it));
    // No fence can be recorded on a stream in the capture, so this is the last chance for one.
    stream_life::collect_all(heap, None)?;
    heap.streams.table.watched().into_iter().for_each(|stream| fences::fence_frees(heap, stream));

    let graph = heap.captures.begin(origin, pool, lender)?;
    heap.memory.pools.add_graph(pool);
    heap.streams.table.add_user(origin);
    heap.streams.set_capture_open(true);
    Ok(graph)
}

/// The driver has begun it.
pub(crate) fn identify_capture(heap: &mut Heap, graph: GraphId, id: CaptureId) {
    heap.captures.set_id(graph, Some(id));
}

/// The capture `id` is of the body of one of the graph's conditional nodes.
pub(crate) fn nest_capture(heap: &mut Heap, graph: GraphId, id: CaptureId) {
    heap.captures.nest(graph, id);
}

/// Nobody says when a workspace or a recorded block is used, so its stream's being in a capture must
/// do. This comes before the driver ends the capture, while it still tells of the streams in it.
pub(crate) fn hold_reachable_blocks(heap: &mut Heap) {
    for (stream, id) in Vec::from_iter(heap.workspaces.blocks().chain(heap.holds.uses())) {
        captured::hold_if_captured(heap, id, stream);
    }
}

/// The capture has ended, or will not begin.
pub(crate) fn close_capture(heap: &mut Heap, graph: GraphId) {
    let Some(Capture { pool, members, fresh, lender, .. }) = heap.captures.end(graph) else {
        return;
    };
    heap.streams.set_capture_open(!heap.captures.open().is_empty());
    let memory = &mut heap.memory;
    let outputs =
        fresh.into_iter().flat_map(|block| memory.chunks.under(memory.blocks.span(block)));
    for chunk in Vec::from_iter(outputs) {
        memory.chunks.set_graph_output(chunk, true);
    }

    // The pool's graphs run one at a time, so the next may use all that this one has freed.
    let is_own = |block: BlockId| memory.blocks.pool(block).part() == pool.captured();
    for block in heap.captures.release(graph, is_own) {
        deferred::release_hold(heap, block);
    }
    lender.into_iter().for_each(|stream| return_cache(heap, stream));
    for stream in members {
        for pool in pool.captured().all_pools() {
            deferred::make_idle_in(&mut heap.memory, pool, stream, None);
        }
        stream_life::leave(heap, stream);
    }
}

/// Idle blocks don't merge with later frees, so a job's addresses would differ after each capture. A
/// job that captures into one pool again and again may do so for just that reason.
fn return_cache(heap: &mut Heap, stream: StreamId) {
    let table = &heap.streams.table;
    if table.key(stream).is_none()
        || table.is_thread_bound(stream)
        || !heap.captures.open().is_empty()
    {
        return;
    }
    for pool in PoolPart::GENERAL.size_pools() {
        let largest = heap.memory.blocks.free().idle(pool).at_least(0).rev().take(MOST_RETURNED);
        // Each merges only with cached blocks, so the ids of the rest stay valid.
        for block in Vec::from_iter(largest) {
            let cached = fences::newly_cached(heap, stream);
            heap.memory.blocks.set_state(block.id, cached);
        }
    }
}

/// The driver has refused to begin it, so there is no graph.
pub(crate) fn cancel_capture(heap: &mut Heap, graph: GraphId) {
    close_capture(heap, graph);
    deferred::forget_graph(heap, graph);
}

/// Makes `heir`, of the same pool, keep all that `graph` does.
pub(crate) fn merge_graph(heap: &mut Heap, graph: GraphId, heir: GraphId) {
    for block in heap.captures.release(graph, |_| true) {
        if !heap.captures.hold(heir, block) {
            deferred::release_hold(heap, block);
        }
    }
    deferred::forget_graph(heap, graph);
}

/// The graph will not be launched again. Its launches were on `stream`.
pub(crate) fn drop_graph(heap: &mut Heap, graph: GraphId, stream: StreamId) {
    heap.streams.defer_from_now(stream, Deferred::Graph(graph));
    // What the driver won't say now, the slow path asks again.
    let _ = fences::poll_recorded(heap, stream);
}

/// A launch uses the graph's pool, and the blocks that are held for it.
pub(crate) fn require_awake(heap: &Heap, graph: GraphId) -> Result<()> {
    let Some(holds) = heap.captures.graph(graph) else { return Ok(()) };
    let of_blocks = holds.blocks.iter().map(|&block| heap.blocks().pool(block).id());
    [holds.pool].into_iter().chain(of_blocks).try_for_each(|pool| heap.pools().require_awake(pool))
}
