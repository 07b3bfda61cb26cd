//! Putting the host's memory behind what the device can't hold.

use super::executor::Executor;
use super::retry::unless_short;
use super::trim;
use crate::driver::Outcome;
use crate::error::{code, warn};
use crate::placement::{self, Conditions, SearchMode};
use crate::types::{Allocation, Request};
use crate::units::Readable;

/// `None` if the cap or the host has too little.
pub(super) fn allocate(
    executor: &mut Executor<'_>,
    request: Request,
) -> Outcome<Option<Allocation>> {
    // The plan would be long in the making, and only then be refused.
    let beyond_device = request
        .len
        .saturating_sub(executor.memory.policy.capacity() + executor.backing().ledger.on_host());
    if beyond_device > 0 && beyond_device > executor.unlocked(|it| it.device.host_bytes_available())
    {
        return Ok(None);
    }
    // A refusal for the host's sake is no reason for the pool to give up a flag.
    let flags = executor.pools().flags(request.pool.id());
    let mut outcome = Ok(None);
    for spared in [0, executor.memory.policy.left_to_driver(), usize::MAX] {
        outcome = executor.plan_and_execute(request, flags, |executor, _| {
            let asked = executor.conditions(request, SearchMode::Overflow, flags)?;
            let on_device = executor.on_device.unwrap_or(0).saturating_sub(spared).max(asked.held);
            let conditions = Conditions {
                ceiling: asked.ceiling.min(on_device),
                host_room: room_on_host(executor),
                ..asked
            };
            Ok(placement::plan_overflow(executor.memory.view(), request, conditions))
        });
        if !outcome.as_ref().is_err_and(|it| it.code == code::OUT_OF_MEMORY) {
            break;
        }
    }
    let new = unless_short(outcome)?;
    warn_once(executor);
    Ok(new.map(|(new, _)| new))
}

pub(super) fn room_on_host(executor: &Executor<'_>) -> usize {
    executor.memory.policy.overflow().saturating_sub(executor.backing().ledger.on_host())
}

/// Releases idle chunks of the host if need be, and says whether the cap then allows that many more bytes.
pub(super) fn make_room_on_host(executor: &mut Executor<'_>, bytes: usize) -> Outcome<bool> {
    if room_on_host(executor) < bytes {
        let most = executor.memory.policy.overflow().saturating_sub(bytes);
        trim::release_idle_on_host(executor, None, most)?;
    }
    Ok(bytes <= room_on_host(executor))
}

/// Overflow must not be silent.
pub(super) fn warn_once(executor: &mut Executor<'_>) {
    if executor.backing().ledger.on_host() > 0
        && !std::mem::replace(&mut executor.has_overflowed, true)
    {
        let (device, cap) = (executor.device.ordinal, Readable(executor.memory.policy.overflow()));
        executor.unlocked(|_| {
            warn(&format!(
                "device {device} has no more memory for this job, so blocks now overflow to the \
                 host, up to {cap}, and work on them is slower: see the statistic `overflow_bytes`"
            ));
        });
    }
}
