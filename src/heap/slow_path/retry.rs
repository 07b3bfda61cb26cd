//! Trying a request again after each fence that it waits for.

use super::executor::{Executor, SharedHeap};
use super::trim;
use crate::driver::Outcome;
use crate::error::{Result, code};
use crate::heap::state::Heap;
use crate::heap::waits;
use crate::placement;
use crate::streams::Fence;

/// A request that is short of memory waits this many times for each fence, while other threads go on
/// and may take what it waits for. After that it [sets the free memory aside](drain).
const ROUNDS: usize = 16;

/// The outcome of one try, which never waits for the GPU itself.
pub(crate) enum Progress<T> {
    Done(T),
    /// Try again when this fence has passed.
    Blocked(Fence),
    /// Try again when the host has given up what it can. The request would overflow otherwise.
    Overflows,
}

/// Makes `attempt`, and waits with no lock for each fence that blocks it.
///
/// If another thread has the executor, `shortcut` gets a chance first. `is_counted` keeps the request
/// from counting as retried twice. `reclaim` comes before the request overflows.
pub(crate) fn retry_after_fences<T>(
    heap: &SharedHeap,
    shortcut: impl Fn(&mut Heap) -> Result<Option<T>>,
    attempt: impl Fn(&mut Executor<'_>) -> Result<Progress<T>>,
    mut reclaim: Option<&dyn Fn()>,
    is_counted: &mut bool,
) -> Result<T> {
    let (mut waited, mut most_fences) = (0, 0);
    loop {
        let free = heap.try_executor();
        if free.is_none()
            && let Some(outcome) = shortcut(&mut heap.lock())?
        {
            return Ok(outcome);
        }
        let mut executor = free.unwrap_or_else(|| heap.executor());
        if waited > ROUNDS * most_fences {
            drain(&mut executor)?;
        }
        executor.may_overflow = reclaim.is_none();
        let progress = attempt(&mut executor);
        if executor.was_short && !std::mem::replace(is_counted, true) {
            executor.recorder().count_retry();
        }
        let fence = match progress? {
            Progress::Done(outcome) => return Ok(outcome),
            Progress::Blocked(fence) => fence,
            Progress::Overflows => {
                drop(executor);
                reclaim.take().into_iter().for_each(|reclaim| reclaim());
                continue;
            }
        };
        (waited, most_fences) = (waited + 1, waits::most_fences(&executor).max(most_fences));
        drop(executor);
        fence.wait()?;
    }
}

/// A driver that is out of memory is not at fault: the next step may make room.
pub(super) fn unless_short<T>(outcome: Outcome<Option<T>>) -> Outcome<Option<T>> {
    outcome.or_else(|error| if error.code == code::OUT_OF_MEMORY { Ok(None) } else { Err(error) })
}

/// Keeps other threads from starving a request, and makes its next try the last.
///
/// It claims the chunks that have no active block, waits for all their work, and gives them up to
/// the driver, from which only the executor can get memory. Meanwhile the others are still served from
/// what is free in the rest of the chunks.
fn drain(executor: &mut Executor<'_>) -> Outcome {
    let fences = waits::all_fences(executor, None)?;
    let Heap { memory, streams, .. } = &mut **executor;
    let fenced = Vec::from_iter(streams.table.ids().filter(|&it| streams.queue(it).is_fenced()));
    let free = placement::in_unused_chunks(memory.view(), &fenced);
    let claims =
        Vec::from_iter(free.into_iter().map(|(near, span)| memory.blocks.claim(near, span)));
    executor.are_fences_paused = true;
    let waited = executor.unlocked(|_| fences.iter().try_for_each(Fence::wait));
    executor.are_fences_paused = false;
    claims.into_iter().for_each(|claim| executor.memory.blocks.undo(claim));

    waited.and_then(|()| executor.collect_all(None))?;
    let pools = Vec::from_iter(executor.pools().releasable());
    trim::queue_idle(&mut executor.memory, &pools, usize::MAX);
    executor.may_wait = false;
    Ok(())
}
