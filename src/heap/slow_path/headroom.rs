//! Giving back the last of the device's memory, which other libraries need, once live blocks have left it.

use super::executor::Executor;
use super::trim;
use crate::driver::Outcome;
use crate::heap::state::Heap;
use crate::heap::{fences, waits};
use crate::placement;

/// Whether enough has been freed for [`give_back`] to be worth its calls.
#[inline(always)]
pub(crate) fn is_due(heap: &Heap) -> bool {
    heap.memory.usage.owes_headroom()
}

/// Releases idle chunks until the headroom is free, and waits for nothing. It stays due while queued work
/// is in the way, and says whether a fence is behind some of that.
///
/// Unless it `may_record`, it only asks the events that there are.
pub(crate) fn give_back(executor: &mut Executor<'_>, may_record: bool) -> bool {
    let can_wait = release(executor, may_record).is_ok_and(|is_enough| {
        let streams = executor.streams.table.watched();
        !is_enough
            && (waits::has_fenced_holds(executor)
                || placement::has_cached_chunks(executor.memory.view(), &streams))
    });
    if !can_wait {
        note_debt(executor);
    }
    can_wait && waits::has_fences(executor)
}

/// Puts fences behind what has been freed, for a later [`give_back`].
pub(crate) fn fence_frees(heap: &mut Heap) {
    fences::fence_caches(heap, None);
}

/// Sets how far the live bytes must fall, from what the driver last called free. The fallback owes
/// nothing, since `cuMemFree` would make a free wait for the device.
pub(super) fn note_debt(executor: &mut Executor<'_>) {
    let owed = executor
        .memory
        .policy
        .granule()
        .map_or(0, |_| executor.held().saturating_sub(most_held(executor)));
    executor.memory.usage.owe_headroom(owed);
}

fn release(executor: &mut Executor<'_>, may_record: bool) -> Outcome<bool> {
    executor.ceiling(placement::SearchMode::Usual)?;
    let most = most_held(executor);
    if executor.held() > most {
        if may_record {
            executor.collect_all(None)?;
        } else {
            executor
                .streams
                .table
                .watched()
                .into_iter()
                .try_for_each(|it| fences::poll_recorded(executor, it))?;
            fences::poll_foreign(executor, usize::MAX)?;
        }
        trim::release_idle(executor, None, most)?;
    }
    if executor.held() > most && may_record {
        fence_frees(executor);
    }
    Ok(executor.held() <= most)
}

fn most_held(executor: &Executor<'_>) -> usize {
    executor.on_device.map_or(usize::MAX, |it| it.saturating_sub(executor.memory.policy.headroom()))
}
