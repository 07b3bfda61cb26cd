//! Allocating from free blocks, and freeing. Nearly every call ends here.

use super::state::Heap;
use super::{aliases, captured, fences, free, growable, stream_life};
use crate::driver::CaptureId;
use crate::error::{Error, Result};
use crate::placement::{self, AliasFit, SearchMode, Target};
use crate::streams::Fence;
use crate::tables::{BlockInfo, CublasHandle, State};
use crate::types::{Allocation, BlockId, PoolId, Request, SizePool, StreamId};

/// What a request is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A block of this pool, on a stream that is in no capture.
    Block(PoolId),
    /// A block in this capture. Unless the pool is the general one, the capture must be into it.
    Captured(CaptureId, PoolId),
    /// A block of this pool outside a capture, from its graphs' memory if that
    /// [is at rest](captured::is_at_rest). Their next launch will write over it.
    BetweenCaptures(PoolId),
    /// It serves every later graph too, so even in a capture it comes from the general pool.
    Workspace(CublasHandle),
}

/// Serves a request from a cache or an idle block, if there is one.
#[inline(always)]
pub(crate) fn allocate(
    heap: &mut Heap,
    request: Request,
    purpose: Purpose,
) -> Result<Option<Allocation>> {
    match purpose {
        Purpose::Block(PoolId::GENERAL) => Ok(allocate_cached(heap, request)),
        _ => allocate_with(heap, request, purpose, allocate_cached),
    }
}

/// The same with no regard for the policy, for a request that would otherwise wait for the executor.
pub(crate) fn allocate_any_free(
    heap: &mut Heap,
    request: Request,
    purpose: Purpose,
) -> Result<Option<Allocation>> {
    allocate_with(heap, request, purpose, |heap, request| {
        let request = placement::sized(heap.memory.view(), request);
        allocate_mapped(heap, request, SearchMode::Usual)
    })
}

/// Serves a request from any memory that is mapped already: free blocks, or an alias of some.
pub(super) fn allocate_mapped(
    heap: &mut Heap,
    request: Request,
    mode: SearchMode,
) -> Option<Allocation> {
    if let Some(target) = placement::in_free_blocks(heap.memory.view(), request, mode) {
        return Some(occupy(heap, target, request));
    }
    let fit = placement::in_alias(heap.memory.view(), request, mode)?;
    Some(occupy_alias(heap, fit, request))
}

pub(super) fn occupy_alias(heap: &mut Heap, fit: AliasFit, request: Request) -> Allocation {
    let AliasFit { id, span, pieces } = fit;
    let claims = pieces.iter().map(|it| heap.memory.blocks.claim(it.near, it.span)).collect();
    let block = aliases::occupy(&mut heap.memory, id, span, claims, request);
    count_allocation(heap, block, request.stream)
}

/// [`allocate`] for a request that has its pool. It calls no driver, unless it collects caches.
#[inline(always)]
pub(crate) fn allocate_cached(heap: &mut Heap, request: Request) -> Option<Allocation> {
    let view = heap.memory.view();
    let request @ Request { pool, stream, len, .. } = placement::sized(view, request);
    if pool == SizePool::GENERAL_LARGE && view.usage.has_phase_ended() {
        return allocate_in_new_phase(heap, request);
    }
    let fit = view.blocks.free().best_fit(pool, stream, len)?;
    if pool == SizePool::GENERAL_LARGE && placement::splits_oversize_chunk(view, fit.entry, len) {
        return None;
    }
    if fit.is_idle() && pool == SizePool::GENERAL_LARGE && !view.usage.is_alone(stream) {
        return allocate_beside_others(heap, request);
    }
    if !placement::is_plain(view, request) {
        return allocate_in(heap, pool, request, SearchMode::Usual);
    }
    let block = heap.memory.blocks.allocate_start(fit, request);
    Some(count_allocation(heap, block, stream))
}

#[inline(always)]
pub(crate) fn free(heap: &mut Heap, id: BlockId) {
    let (block, table) = (heap.memory.blocks.info(id), &heap.streams.table);
    match block.tag.state {
        State::Live(stream)
            if block.tag.pool.is_plain()
                && !block.tag.is_alias
                && heap.captures.open().is_empty()
                && !heap.memory.concerns_host(block) =>
        {
            heap.memory.count_free(block, stream, || table.handle(stream));
            heap.memory.count_completion(block, || table.handle(stream));
            let cached = fences::newly_cached(heap, stream);
            heap.memory.blocks.deactivate(block, cached);
            if heap.streams.table.is_thread_bound(stream) {
                heap.streams.note_dependency(stream);
            }
            stream_life::leave(heap, stream);
        }
        _ => free_after(heap, id, Vec::new()),
    }
}

/// The free that may need fences. `foreign` are behind uses on streams that we don't know.
#[cold]
pub(crate) fn free_after(heap: &mut Heap, id: BlockId, foreign: Vec<Fence>) {
    if heap.blocks().state(id) == (State::Anchor { is_open: true }) {
        let steps = growable::steps(heap, id);
        steps.into_iter().for_each(|step| free_step(heap, id, step, foreign.clone()));
        return growable::close(heap, id);
    }
    let Some(owner) = heap.blocks().state(id).owner() else {
        return debug_assert!(false, "a block can be freed only once");
    };
    free::free_block(heap, id, owner, foreign);
    stream_life::leave(heap, owner);
}

/// Frees one step of a growable, after all that uses the whole.
pub(crate) fn free_step(heap: &mut Heap, anchor: BlockId, step: BlockId, foreign: Vec<Fence>) {
    growable::inherit_holds(heap, anchor, step);
    free_after(heap, step, foreign);
}

/// Gives a request the pool that its purpose calls for.
pub(super) fn direct(heap: &mut Heap, request: Request, purpose: Purpose) -> Result<Request> {
    match purpose {
        Purpose::Block(PoolId::GENERAL) | Purpose::Workspace(_) => Ok(request),
        Purpose::BetweenCaptures(pool) if captured::is_at_rest(heap, pool) => {
            Ok(request.for_part(pool.captured()))
        }
        Purpose::Block(pool) | Purpose::BetweenCaptures(pool) => {
            heap.pools().require_awake(pool)?;
            heap.memory.pools.mark_used(pool);
            Ok(request.for_part(pool.ordinary()))
        }
        Purpose::Captured(capture, wanted) => {
            match captured::join(heap, request.stream, capture)? {
                pool if [PoolId::GENERAL, pool].contains(&wanted) => {
                    Ok(request.for_part(pool.captured()))
                }
                _ => Err(Error::Capture("the stream is being captured into another pool")),
            }
        }
    }
}

/// Notes what a new block is for, and gives the one that the caller gets.
pub(super) fn deliver(
    heap: &mut Heap,
    request: Request,
    purpose: Purpose,
    new: Allocation,
) -> Allocation {
    match purpose {
        Purpose::Block(_) | Purpose::BetweenCaptures(_) => {}
        Purpose::Captured(..) => heap.captures.add_fresh(request.pool.id(), new.id),
        Purpose::Workspace(handle) => {
            let kept = heap.workspaces.insert(request.stream, handle, new);
            if kept.id != new.id {
                // Another thread made one while this one was in the driver.
                free(heap, new.id);
                return kept;
            }
            heap.recorder().count_workspace(request.bytes as isize);
            // A workspace must not keep a dead stream. The caller's handle is still a user.
            heap.streams.table.remove_user(request.stream);
        }
    }
    new
}

#[cold]
pub(super) fn allocate_in(
    heap: &mut Heap,
    pool: SizePool,
    request: Request,
    mode: SearchMode,
) -> Option<Allocation> {
    let target = placement::in_pool(heap.memory.view(), pool, request, mode)?;
    Some(occupy(heap, target, request))
}

/// Makes a block of a target that lacks no memory.
pub(super) fn occupy(heap: &mut Heap, target: Target, request: Request) -> Allocation {
    let claim = heap.memory.blocks.claim(target.near, target.span);
    let id = heap.memory.blocks.allocate(claim, request);
    count_allocation(heap, heap.blocks().info(id), request.stream)
}

/// Counts a block that has just become live.
#[inline(always)]
pub(super) fn count_allocation(heap: &mut Heap, block: BlockInfo, stream: StreamId) -> Allocation {
    heap.memory.count_allocation(block, stream, || heap.streams.table.handle(stream));
    heap.streams.table.add_user(stream);
    Allocation { id: block.id, address: block.span.start }
}

#[inline(never)]
fn allocate_with(
    heap: &mut Heap,
    request: Request,
    purpose: Purpose,
    place: impl FnOnce(&mut Heap, Request) -> Option<Allocation>,
) -> Result<Option<Allocation>> {
    if let Purpose::Workspace(handle) = purpose
        && let Some(workspace) = heap.workspaces.get(request.stream, handle)
    {
        return Ok(Some(workspace));
    }
    let request = direct(heap, request, purpose)?;
    Ok(place(heap, request).map(|new| deliver(heap, request, purpose, new)))
}

/// Nearly all has been freed. If other streams have some of the memory, it is collected, so that the
/// next phase starts from whole blocks and repeats the last one's layout.
#[cold]
fn allocate_in_new_phase(heap: &mut Heap, request: Request) -> Option<Allocation> {
    heap.memory.usage.begin_phase(request.stream);
    let mut others = heap.streams.table.watched().into_iter().filter(|&it| it != request.stream);
    if others.any(|other| fences::has_cache(heap, other)) {
        collect_caches(heap, request.stream);
    }
    allocate_cached(heap, request)
}

/// Blocks that are freed on another stream than their own go into a cache that may serve no request. By
/// the next miss `own` would be busy, and its work would keep a barrier from passing. So they are
/// collected before that, once they are worth the calls.
#[inline]
pub(crate) fn collect_handed_over(heap: &mut Heap, own: StreamId) {
    if heap.memory.usage.take_handed_over() {
        collect_caches(heap, own);
        fences::fence_caches(heap, Some(own));
    }
}

/// That would close the stream if it had no user. What the driver won't say now, the slow path asks
/// again.
fn collect_caches(heap: &mut Heap, own: StreamId) {
    if heap.streams.table.users(own) > 0 && !heap.are_fences_paused {
        let _ = stream_life::collect_all(heap, None);
    }
}

/// The best fit is a large idle block, and another stream may want it too.
#[cold]
fn allocate_beside_others(
    heap: &mut Heap,
    request @ Request { stream, .. }: Request,
) -> Option<Allocation> {
    // A stream that takes over from another first collects the caches, so that it starts from whole
    // blocks and not from the scraps between them.
    if heap.memory.usage.due_takeover(stream).is_some_and(|last| fences::has_cache(heap, last)) {
        heap.memory.usage.note_takeover();
        collect_caches(heap, stream);
    }
    heap.memory.usage.note_taker(stream, fences::has_cache(heap, stream));
    let must_use_cache = placement::must_use_cache(heap.memory.view(), request);
    let mode = if must_use_cache { SearchMode::CacheFirst } else { SearchMode::Usual };
    allocate_in(heap, request.pool, request, mode)
}
