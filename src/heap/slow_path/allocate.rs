//! The order in which dearer and dearer means are tried for a request that has missed.

use super::executor::Executor;
use super::retry::{Progress, unless_short};
use super::{growable, headroom, overflow, pools, trim};
use crate::driver::Outcome;
use crate::error::Result;
use crate::heap::fast_path::{self, Purpose};
use crate::heap::state::Heap;
use crate::heap::{alias_life, fences, waits};
use crate::placement::{self, Conditions, SearchMode};
use crate::stats::SizeClass;
use crate::tables::Edit;
use crate::types::{Allocation, PoolId, Request, SizePool};

/// One try for a request that the fast path could not serve.
pub(crate) fn attempt(
    executor: &mut Executor<'_>,
    request: Request,
    purpose: Purpose,
) -> Result<Progress<Allocation>> {
    let request = fast_path::direct(executor, request, purpose)?;
    let is_paid_for = executor.streams.is_barrier_paid_for(request.bytes);
    executor.spare_barriers(!is_paid_for);
    executor.leaves_room = placement::may_overflow(executor.memory.view(), request.pool.id());
    let placed = place(executor, request);
    executor.spare_barriers(false);
    if executor.on_device.is_some() {
        headroom::note_debt(executor);
    }
    Ok(match placed? {
        Progress::Done(new) => Progress::Done(fast_path::deliver(executor, request, purpose, new)),
        blocked => blocked,
    })
}

fn place(executor: &mut Executor<'_>, request: Request) -> Result<Progress<Allocation>> {
    let request @ Request { stream, pool, .. } = placement::sized(executor.memory.view(), request);
    if !placement::can_ever_fit(executor.memory.view(), request) {
        return Err(executor.out_of_memory(request));
    }
    executor.memory.usage.note_miss();
    executor.collect_all(Some(stream))?;
    if request.fixed.is_some()
        && let Some(fence) = growable::clear(executor, request)?
    {
        return Ok(Progress::Blocked(fence));
    }
    if placement::is_wasting(executor.memory.view()) && executor.streams.is_covered(stream) {
        fences::fence_caches(executor, Some(stream));
    }
    if executor.memory.usage.tight_chunk_len().is_some() && pool == SizePool::GENERAL_LARGE {
        let is_idle = fences::poll(executor, stream)?;
        let oversize = placement::oversize_chunks(executor.memory.view(), request, is_idle);
        executor.memory.release(&oversize);
    }
    let mode = choose_mode(executor, request)?;
    let mapped = fast_path::allocate_mapped(executor, request, mode);
    if let Some(new) = mapped.or_else(|| in_other_caches(executor, request, mode)) {
        return Ok(Progress::Done(new));
    }

    if executor.memory.policy.granule().is_none() {
        // A segment can't be made of idle ones, so they go first.
        trim::collect_garbage(executor, request, request.len);
    }
    alias_life::retire_spare(executor);
    let grown = unless_short(grow(executor, request, mode))?;
    let Some((new, has_created)) = grown else {
        let new = fast_path::allocate_mapped(executor, request, SearchMode::Usual);
        return new.map_or_else(|| when_short(executor, request), |new| Ok(Progress::Done(new)));
    };
    let in_use = executor.memory.view().in_use();
    executor.memory.usage.note_in_use(in_use);
    if has_created {
        trim::collect_garbage(executor, request, 0);
        // A fence breaks a cache up, so there is none until the others' memory has been missed.
        let keeps_cache = !placement::has_unmovable_cache(executor.memory.view(), request);
        fences::fence_caches(executor, keeps_cache.then_some(stream));
    }
    Ok(Progress::Done(new))
}

fn when_short(executor: &mut Executor<'_>, request: Request) -> Result<Progress<Allocation>> {
    let Request { stream, pool, .. } = request;
    executor.was_short = true;
    executor.spare_barriers(false);
    let only = is_short_by_own_limit(executor, request)?.then(|| pool.id());
    fences::collect(executor, stream)?;
    let may_overflow = executor.leaves_room && only.is_none();
    // Once the job overflows, most of its requests come here. They don't wait where that can't help.
    if may_overflow
        && executor.memory.chunks.has_any_on_host()
        && waits::has_only_own_cache(executor, stream)
        && placement::can_use_whole_cache(executor.memory.view(), request)
    {
        if !executor.may_overflow {
            return Ok(Progress::Overflows);
        }
        if let Some(new) = overflow::allocate(executor, request)? {
            return Ok(Progress::Done(new));
        }
    }
    if executor.may_wait
        && let Some(fence) = waits::next_fence(executor, stream, only)?
    {
        return Ok(Progress::Blocked(fence));
    }

    if only.is_some() {
        trim::release_idle_on_host(executor, only, 0)?;
    }
    let mut new = last_resort(executor, request, only)?;
    if new.is_none() && may_overflow {
        if !executor.may_overflow {
            return Ok(Progress::Overflows);
        }
        new = overflow::allocate(executor, request)?;
    }
    if new.is_none() && may_overflow {
        // What the cap allows goes into new chunks, and the headroom is no longer spared.
        trim::release_idle_on_host(executor, None, 0)?;
        new = overflow::allocate(executor, request)?;
        executor.leaves_room = false;
        new = new.map_or_else(|| overflow::allocate(executor, request), |new| Ok(Some(new)))?;
    }
    new.map(Progress::Done).ok_or_else(|| executor.out_of_memory(request))
}

/// Every free block that waiting can help is idle now, and merged with its neighbours.
fn last_resort(
    executor: &mut Executor<'_>,
    request: Request,
    only: Option<PoolId>,
) -> Outcome<Option<Allocation>> {
    if let Some(new) = fast_path::allocate_mapped(executor, request, SearchMode::Usual) {
        return Ok(Some(new));
    }
    trim::release_idle(executor, only, 0)?;
    let grown = unless_short(grow(executor, request, SearchMode::LastResort))?.map(|(new, _)| new);
    // A small block in the large pool may pin a lot, which is still better than failing.
    let large = request.pool.part().sized(SizeClass::Large);
    Ok(grown.or_else(|| fast_path::allocate_in(executor, large, request, SearchMode::Usual)))
}

fn choose_mode(heap: &mut Heap, request @ Request { stream, .. }: Request) -> Outcome<SearchMode> {
    heap.memory.usage.note_taker(stream, fences::has_cache(heap, stream));
    if placement::must_use_cache(heap.memory.view(), request) {
        // If it is idle, it is in nobody's way.
        fences::collect(heap, stream)?;
    }
    let can_move = heap.memory.policy.granule().is_some();
    let is_cache_first = can_move && placement::must_use_cache(heap.memory.view(), request);
    Ok(if is_cache_first { SearchMode::CacheFirst } else { SearchMode::Usual })
}

/// Under barriers, a stream's own work would keep the others' caches from it. If they wait for nothing
/// else, it is given what it needs of them, and the rest is fenced.
fn in_other_caches(heap: &mut Heap, request: Request, mode: SearchMode) -> Option<Allocation> {
    let (streams, own) = (&heap.streams, request.stream);
    if !streams.is_busy_alone(own) || mode == SearchMode::CacheFirst {
        return None;
    }
    let mut others = streams.table.watched();
    others.retain(|&mut it| it != own && streams.is_covered(it));
    let parts = placement::in_other_caches(heap.memory.view(), request, &others);
    if parts.is_empty() {
        return None;
    }
    let state = fences::spare_state(heap, request);
    heap.memory.blocks.apply(parts.into_iter().map(|(near, span)| Edit { near, span, state }));
    fences::fence_caches(heap, Some(own));
    fast_path::allocate_mapped(heap, request, mode)
}

/// Gives the block, and whether memory was created for it. `None` if there is not enough memory.
fn grow(
    executor: &mut Executor<'_>,
    request: Request,
    mode: SearchMode,
) -> Outcome<Option<(Allocation, bool)>> {
    pools::with_flags_that_work(executor, request.pool.id(), |executor, flags| {
        executor.plan_and_execute(request, flags, |executor, is_second_try| {
            let conditions =
                Conditions { is_second_try, ..executor.conditions(request, mode, flags)? };
            let tight = placement::tight_chunk_len(executor.memory.view(), request, conditions);
            executor.memory.usage.note_room(tight);
            Ok(placement::plan_growth(executor.memory.view(), request, conditions))
        })
    })
}

/// If so, the other pools and their streams can't help, and are left alone.
fn is_short_by_own_limit(executor: &mut Executor<'_>, request: Request) -> Outcome<bool> {
    let most_needed = request.padded_len() + 2 * executor.backing().kind.granule().unwrap_or(0);
    Ok(executor.pools().allowance(request.pool.id()) < most_needed
        && executor.ceiling(SearchMode::Usual)? >= executor.held() + most_needed)
}
