//! Putting the host's memory behind what the device can't hold.

use super::executor::Executor;
use super::retry::unless_short;
use super::trim;
use crate::driver::{ChunkFlags, Outcome};
use crate::error::warn;
use crate::placement::{self, Conditions, SearchMode};
use crate::types::{Allocation, Request};
use crate::units::Readable;

/// `None` if the cap or the host has too little.
pub(super) fn allocate(
    executor: &mut Executor<'_>,
    request: Request,
) -> Outcome<Option<Allocation>> {
    let attempt = |executor: &mut Executor<'_>, flags: ChunkFlags, may_grow_on_device: bool| {
        executor.plan_and_execute(request, flags, |executor, _| {
            let mut conditions = executor.conditions(request, SearchMode::Overflow, flags)?;
            if !may_grow_on_device {
                conditions.ceiling = conditions.ceiling.min(conditions.held);
            }
            let conditions = Conditions { host_room: room_on_host(executor), ..conditions };
            Ok(placement::plan_overflow(executor.memory.view(), request, conditions))
        })
    };
    // A refusal for the host's sake is no reason for the pool to give up a flag.
    let flags = executor.pools().flags(request.pool.id());
    let new = match attempt(executor, flags, true) {
        // The driver refuses some of what it calls free.
        Err(error) => unless_short(Err(error))
            .and_then(|_: Option<()>| unless_short(attempt(executor, flags, false)))?,
        Ok(new) => new,
    };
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
