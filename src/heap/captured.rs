//! Which streams are in a capture, and holding the blocks that they use for its graph.

use super::deferred::add_hold;
use super::state::Heap;
use crate::driver::{CaptureId, Outcome};
use crate::error::{Error, Result};
use crate::streams::{StreamKey, ThreadKey};
use crate::types::{BlockId, GraphId, PoolId, StreamId};

/// Notes that the stream is in the capture `id`, which must be one that was opened here. Gives its
/// pool.
pub(crate) fn join(heap: &mut Heap, stream: StreamId, id: CaptureId) -> Result<PoolId> {
    let (graph, pool) = find(heap, id)?.ok_or_else(Error::unknown_capture)?;
    add_member(heap, graph, stream);
    Ok(pool)
}

/// Whether the stream began an open capture, and so has no real work.
pub(crate) fn is_origin(heap: &Heap, key: StreamKey) -> bool {
    let stream = heap.streams.table.find(key);
    heap.captures.find(|capture| Some(capture.members[0]) == stream).is_some()
}

/// Whether a named pool is awake and in no capture, and has just one owner of graphs.
pub(super) fn is_at_rest(heap: &Heap, pool: PoolId) -> bool {
    let named = &heap.pools()[pool];
    named.graphs == 1 && !named.is_asleep && !heap.captures.is_open_in(pool)
}

pub(crate) fn is_thread_capturing(heap: &Heap) -> bool {
    !of_this_thread(heap).is_empty()
}

/// Whether the stream is in a capture that this thread began, or neither has to do with any.
pub(crate) fn is_in_step_with_thread(heap: &mut Heap, stream: StreamId) -> Outcome<bool> {
    let (of_stream, of_thread) = (of_stream(heap, stream)?, of_this_thread(heap));
    Ok(of_stream.map_or(of_thread.is_empty(), |own| of_thread.contains(&own)))
}

/// Holds a block for the graph of the capture `id`, where a stream other than its own uses it.
pub(crate) fn hold_for_capture(heap: &mut Heap, block: BlockId, id: CaptureId) {
    if let Some(graph) = heap.captures.with_id(id).map(|it| it.graph) {
        hold_in_any_pool(heap, block, graph);
    }
}

/// Holds a block for the graphs that this thread is capturing. Says whether there are any.
pub(crate) fn hold_for_this_thread(heap: &mut Heap, block: BlockId) -> bool {
    let graphs = of_this_thread(heap);
    graphs.iter().for_each(|&graph| hold(heap, block, graph));
    !graphs.is_empty()
}

/// If the stream is in a capture, holds the block for its graph, and gives the graph. If the driver
/// won't say, the block is held for all that are being captured.
pub(crate) fn hold_if_captured(
    heap: &mut Heap,
    block: BlockId,
    stream: StreamId,
) -> Option<GraphId> {
    let Ok(graph) = of_stream(heap, stream) else {
        let all = Vec::from_iter(heap.captures.open().iter().map(|it| it.graph));
        all.into_iter().for_each(|graph| hold(heap, block, graph));
        return None;
    };
    graph.inspect(|&graph| hold(heap, block, graph))
}

/// Like [`hold_if_captured`], at a free. Says whether the block's stream may reuse it in the capture:
/// it is of that pool, and no real work on the stream can still use it.
pub(super) fn note_free(heap: &mut Heap, block: BlockId, owner: StreamId) -> bool {
    let (graph, part) = (hold_if_captured(heap, block, owner), heap.blocks().pool(block).part());
    let was_fresh = heap.captures.remove_fresh(block);
    let capture = heap.captures.find(|it| Some(it.graph) == graph);
    // The table's capture begins before the driver's, and ends after it.
    let is_capturing = |key: StreamKey| heap.device.is_capturing(key.raw) == Ok(true);
    capture.is_some_and(|it| it.pool.captured() == part && (was_fresh || it.members[0] == owner))
        && heap.streams.table.key_here(owner).is_none_or(is_capturing)
}

/// A block of the graph's own pool needs no hold: the pool outlives the graph.
fn hold(heap: &mut Heap, block: BlockId, graph: GraphId) {
    if heap.captures.graph(graph).map(|it| it.pool.captured())
        != Some(heap.blocks().pool(block).part())
    {
        hold_in_any_pool(heap, block, graph);
    }
}

fn hold_in_any_pool(heap: &mut Heap, block: BlockId, graph: GraphId) {
    if heap.captures.hold(graph, block) {
        add_hold(heap, block);
    }
}

fn of_this_thread(heap: &Heap) -> Vec<GraphId> {
    let own = heap.captures.open().iter().filter(|it| it.thread == ThreadKey::current());
    own.map(|capture| capture.graph).collect()
}

/// A stream joins a capture by waiting for one of its events, which only the driver sees.
fn of_stream(heap: &mut Heap, stream: StreamId) -> Outcome<Option<GraphId>> {
    let known = heap.captures.of_stream(stream).map(|capture| capture.graph);
    let may_have_joined = known.is_none() && !heap.captures.open().is_empty();
    let Some(key) = heap.streams.table.key_here(stream).filter(|_| may_have_joined) else {
        return Ok(known);
    };
    let found = heap.device.capture_id(key.raw)?.map_or(Ok(None), |id| find(heap, id))?;
    Ok(found.map(|(graph, _)| graph).inspect(|&graph| add_member(heap, graph, stream)))
}

/// A capture that was only announced gets its id from the stream that it was to begin on.
fn find(heap: &mut Heap, id: CaptureId) -> Outcome<Option<(GraphId, PoolId)>> {
    let announced = heap.captures.open().iter().filter(|capture| capture.id.is_none());
    for (graph, origin) in Vec::from_iter(announced.map(|it| (it.graph, it.members[0]))) {
        if let Some(key) = heap.streams.table.key_here(origin) {
            heap.captures.set_id(graph, heap.device.capture_id(key.raw)?);
        }
    }
    Ok(heap.captures.with_id(id).map(|it| (it.graph, it.pool)))
}

/// A capture is a user of each of its streams.
fn add_member(heap: &mut Heap, graph: GraphId, stream: StreamId) {
    if heap.captures.join(graph, stream) {
        heap.streams.table.add_user(stream);
    }
}
