//! Giving memory back to the driver.

use super::executor::{Executor, SharedHeap};
use crate::driver::Outcome;
use crate::heap::memory::Memory;
use crate::heap::{alias_life, fences, waits};
use crate::placement;
use crate::types::{PoolId, Request, SizePool};

/// Gives memory back until at most `target` bytes are held, and says how many bytes that was.
pub(crate) fn trim(heap: &SharedHeap, target: usize) -> Outcome<usize> {
    let is_above =
        |it: &Executor<'_>| it.held_anywhere() > target || it.backing().has_closing_imports();
    let mut executor = heap.executor();
    let mut released = trim_idle(&mut executor, target)?;
    // Only the work that is queued now is waited for, however much other threads add.
    let fences =
        if is_above(&executor) { waits::all_fences(&mut executor, None)? } else { Vec::new() };
    for fence in fences {
        if !is_above(&executor) {
            break;
        }
        drop(executor);
        fence.wait()?;
        executor = heap.executor();
        released += trim_idle(&mut executor, target)?;
    }
    Ok(released)
}

/// Releases all that is free in one pool, kept in place or not, and says how many bytes that was.
pub(crate) fn trim_pool(heap: &SharedHeap, pool: PoolId) -> Outcome<usize> {
    let fences = waits::all_fences(&mut heap.executor(), Some(pool))?;
    fences.iter().try_for_each(|fence| fence.wait())?;

    let executor = &mut heap.executor();
    executor.collect_all(None)?;
    let before = executor.pools()[pool].held();
    if executor.pools().is_asleep(pool) {
        forget_evicted(&mut executor.memory, pool);
    } else {
        queue_idle(&mut executor.memory, &Vec::from_iter(pool.ordinary().all_pools()), usize::MAX);
    }
    let released = before - executor.pools()[pool].held();
    executor.flush().map(|()| released)
}

/// Releases idle chunks, of every pool or `only` of one, until at most `target` bytes are held.
pub(super) fn release_idle(
    executor: &mut Executor<'_>,
    only: Option<PoolId>,
    target: usize,
) -> Outcome {
    release_idle_of(executor, |pool| only.is_none_or(|only| pool.id() == only), target)
}

/// The same for the bytes on the host.
pub(super) fn release_idle_on_host(
    executor: &mut Executor<'_>,
    only: Option<PoolId>,
    target: usize,
) -> Outcome {
    let pools = executor.pools().releasable().filter(|it| only.is_none_or(|only| it.id() == only));
    let pools = Vec::from_iter(pools.map(SizePool::on_host));
    let excess = executor.memory.chunks.host_bytes().saturating_sub(target);
    if excess > 0 {
        queue_idle(&mut executor.memory, &pools, excess);
    }
    executor.flush()
}

fn release_idle_of(
    executor: &mut Executor<'_>,
    is_chosen: impl Fn(SizePool) -> bool,
    target: usize,
) -> Outcome {
    executor.flush()?;
    let pools = Vec::from_iter(executor.pools().releasable().filter(|&pool| is_chosen(pool)));
    let excess = executor.held().saturating_sub(target);
    queue_idle(&mut executor.memory, &pools, excess);
    executor.flush()
}

/// Takes `excess` bytes of idle chunks out of the heap, and then the reservations that are empty.
pub(super) fn queue_idle(memory: &mut Memory, pools: &[SizePool], excess: usize) {
    memory.release(&placement::plan_trim(memory.view(), pools, excess));
    memory.remove_empty_reservations();
}

/// Releases what is idle while more is held than the threshold allows, with `coming` bytes more. It
/// waits for no fence, and what the driver refuses stays queued.
pub(super) fn collect_garbage(executor: &mut Executor<'_>, request: Request, coming: usize) {
    let most = executor.memory.policy.collection_threshold().unwrap_or(usize::MAX);
    let target = most.saturating_sub(coming);
    if executor.held() <= target {
        return;
    }
    let pools = placement::pools_with_garbage(executor.memory.view(), request);
    if !pools.is_empty() {
        let collected = fences::collect(executor, request.stream);
        let _ =
            collected.and_then(|()| release_idle_of(executor, |it| pools.contains(&it), target));
        fences::fence_cache(executor, request.stream);
    }
}

/// Makes holes of a sleeping pool's evicted chunks that have nothing in them. Those of graphs stay.
pub(super) fn forget_evicted(memory: &mut Memory, pool: PoolId) {
    for reservation in memory.blocks.reservations_in(pool.ordinary()) {
        let [_, mut unused] = placement::split_by_use(memory.view(), reservation);
        unused.retain(|chunk| !memory.chunks[chunk.id].is_resident());
        memory.release(&unused);
    }
    memory.remove_empty_reservations();
}

/// Releases what is idle now, until at most `target` bytes are held. Says how many went.
pub(crate) fn trim_idle(executor: &mut Executor<'_>, target: usize) -> Outcome<usize> {
    let before = executor.held_anywhere();
    if before > target
        || executor.pools().has_sleepers()
        || executor.backing().has_closing_imports()
    {
        executor.collect_all(None)?;
        fences::fence_caches(executor, None);
    }
    // The device's idle memory is the more useful.
    release_idle_on_host(executor, None, target.saturating_sub(executor.held()))?;
    release_idle(executor, None, target.saturating_sub(executor.backing().ledger.on_host()))?;
    alias_life::retire_spare(executor);
    let (in_use, held) = (executor.memory.view().in_use(), executor.held());
    executor.memory.usage.reset(in_use, held);
    Ok(before - executor.held_anywhere())
}
