//! Using the memory of a pool's graphs between their captures, as PyTorch's graph trees do.
//!
//! What is freed there outside a capture waits for a fence, so an idle block there has no work on it but
//! the graphs' launches.

use std::collections::BTreeSet;

use super::state::Heap;
use super::{captured, deferred, fast_path, stream_life, waits};
use crate::driver::Outcome;
use crate::error::{Error, Result};
use crate::placement::Target;
use crate::streams::Fence;
use crate::tables::State;
use crate::types::{BlockId, PoolId, PoolPart, Request, StreamId};
use crate::units::{Address, BLOCK_ALIGN, Span};

/// A live block as it is now, or is to be again.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub span: Span,
    pub requested: usize,
    pub stream: StreamId,
}

/// Each reservation's, lowest first.
pub(crate) fn live_blocks(heap: &Heap, part: PoolPart) -> Vec<Placed> {
    let blocks = &heap.memory.blocks;
    let placed = |id| {
        let stream = blocks.state(id).owner()?;
        Some(Placed { span: blocks.span(id), requested: blocks.requested(id), stream })
    };
    let active = blocks.reservations_in(part).into_iter().flat_map(|it| heap.memory.active_in(it));
    active.filter_map(placed).collect()
}

/// The fences after which the blocks that have been freed in the graphs' memory can be used again.
pub(crate) fn fences_behind_frees(heap: &mut Heap, pool: PoolId) -> Outcome<Vec<Fence>> {
    if captured::is_at_rest(heap, pool) && heap.pools()[pool].pending() > 0 {
        return waits::all_fences(heap, Some(pool));
    }
    Ok(Vec::new())
}

/// Makes idle what the streams have finished with.
pub(crate) fn collect(heap: &mut Heap) -> Outcome {
    stream_life::collect_all(heap, None)
}

/// Makes `wanted` the host's live blocks in the graphs' memory, or changes nothing. Gives the
/// addresses of the earlier ones, whose work must have run.
///
/// A block that a graph, an export or another device still uses is left live, and is not given.
pub(crate) fn restore(
    heap: &mut Heap,
    pool: PoolId,
    mut wanted: Vec<Placed>,
) -> Result<Vec<Address>> {
    heap.pools().require_awake(pool)?;
    if heap.captures.is_open_in(pool) {
        return Err(Error::Capture("a pool can't go back to a checkpoint while it is in one"));
    }
    wanted.sort_unstable_by_key(|it| it.span);
    let (mut ended, mut going) = (Vec::new(), BTreeSet::new());
    for Placed { span, .. } in live_blocks(heap, pool.captured()) {
        let Some(id) = heap.addresses.find(span.start) else { continue };
        if let Ok(same) = wanted.binary_search_by_key(&span, |it| it.span) {
            wanted.remove(same);
        } else if heap.holds.count(id) == 0 && !heap.addresses.has_peers(id) {
            going.insert(id);
        } else {
            continue;
        }
        ended.push(span.start);
    }
    if let Err(problem) = check_room(heap, pool, &wanted, &going) {
        let problem = format!("can't go back to the checkpoint: {problem}");
        return Err(Error::pool(&heap.pools()[pool].options.name, problem));
    }

    // Their streams must outlast the blocks that go.
    wanted.iter().for_each(|it| stream_life::join(heap, it.stream));
    going.into_iter().for_each(|id| discard(heap, id));
    let mut last = None;
    for Placed { span, requested, stream } in wanted {
        if let Some(near) = find(heap, pool, span, last) {
            let request = Request::new(requested, BLOCK_ALIGN, stream);
            let new = fast_path::occupy(heap, Target { near, span, missing: 0 }, request);
            heap.addresses.insert(new.address, new.id);
            last = Some(new.id);
        }
        stream_life::leave(heap, stream);
    }
    Ok(ended)
}

/// `wanted` is sorted.
fn check_room(
    heap: &Heap,
    pool: PoolId,
    wanted: &[Placed],
    going: &BTreeSet<BlockId>,
) -> Result<(), &'static str> {
    const FOREIGN: &str = "one of its blocks is not from this pool's graphs";
    let (blocks, mut near, mut end) = (heap.blocks(), None, Address(0));
    for &Placed { span, requested, .. } in wanted {
        let is_whole = span.rounded_out(BLOCK_ALIGN) == span
            && (1..=span.len()).contains(&requested)
            && std::mem::replace(&mut end, span.end) <= span.start;
        near = find(heap, pool, span, near).filter(|_| is_whole);
        for id in blocks.covering(near.ok_or(FOREIGN)?, span) {
            match blocks.state(id) {
                state if !state.has_memory() => return Err(FOREIGN),
                state if state == State::Idle || going.contains(&id) => {}
                _ => {
                    return Err("another process, device or graph uses a block that is in the way");
                }
            }
        }
    }
    Ok(())
}

/// Frees a block that has no holds, and whose work has run.
fn discard(heap: &mut Heap, id: BlockId) {
    let block = heap.blocks().info(id);
    let Some(owner) = block.tag.state.owner() else { return };
    let handle = heap.streams.table.handle(owner);
    heap.addresses.remove(block.span.start);
    heap.holds.free(id, handle);
    heap.holds.release(id);
    heap.memory.count_free(block, owner, || handle);
    deferred::complete_free(&mut heap.memory, id, handle, State::Idle);
    stream_life::leave(heap, owner);
}

/// The block of the graphs' memory that `span` starts in, if one reservation has all of the span.
fn find(heap: &Heap, pool: PoolId, span: Span, hint: Option<BlockId>) -> Option<BlockId> {
    let blocks = &heap.memory.blocks;
    let has_span =
        |&id: &BlockId| blocks.reservation(blocks.tag(id).reservation).span.contains(span);
    let search = || {
        let all = blocks.reservations_in(pool.captured()).into_iter();
        all.map(|it| blocks.reservation(it).lowest).find(has_span)
    };
    blocks.covering(hint.filter(has_span).or_else(search)?, span).next()
}
