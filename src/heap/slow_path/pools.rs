//! Opening and closing a named pool, and the flags of its chunks.

use super::executor::Executor;
use crate::backend::Backend;
use crate::backing::Kind;
use crate::driver::{Attribute, ChunkFlags, Device, Outcome};
use crate::error::{DriverError, Error, Result, code};
use crate::heap::state::Heap;
use crate::heap::{fences, pool_life};
use crate::stats::PoolStats;
use crate::types::{PoolId, PoolOptions, Rdma};

/// Every flag that the device says its chunks can have.
pub(crate) fn all_flags(kind: Kind, device: &Device) -> Outcome<ChunkFlags> {
    let has = |attribute| Outcome::Ok(kind.backend() == Backend::Vmm && device.has(attribute)?);
    let descriptors = has(Attribute::Descriptors)?;
    // NCCL wants fabric handles wherever they can be had.
    let fabric = descriptors && has(Attribute::Fabric)?;
    Ok(ChunkFlags { descriptors, fabric, rdma: has(Attribute::Rdma)?, on_host: false })
}

/// The flags that a pool's chunks need, as far as the device has them.
pub(crate) fn flags_for(options: &PoolOptions, kind: Kind, device: &Device) -> Result<ChunkFlags> {
    if !options.is_exportable && options.rdma.is_none() {
        return Ok(ChunkFlags::default());
    }
    let all = all_flags(kind, device)?;
    let descriptors = options.is_exportable && all.descriptors;
    let rdma = options.rdma.is_some() && all.rdma;
    let feature = if options.is_exportable && !descriptors {
        "an exportable pool"
    } else if options.rdma == Some(Rdma::Required) && !rdma {
        "an RDMA-capable pool"
    } else {
        return Ok(ChunkFlags { descriptors, fabric: descriptors && all.fabric, rdma, ..all });
    };
    kind.require_vmm(feature)?;
    Err(Error::Unsupported(format!("device {} doesn't support {feature}", device.ordinal)))
}

pub(crate) fn open(heap: &mut Heap, options: PoolOptions, flags: ChunkFlags) -> PoolId {
    let pool = heap.memory.pools.open(options, flags);
    heap.recorder().count_in_pool(pool, |stats| *stats = PoolStats::default());
    pool
}

/// Its owner has gone.
pub(crate) fn close(executor: &mut Executor<'_>, pool: PoolId) {
    if executor.pools().is_isolated(pool) {
        // Its chunks can only be released, and no fence might ever come otherwise.
        for stream in executor.streams.table.ids() {
            if fences::has_cache_in(executor, pool, stream) {
                fences::fence_cache(executor, stream);
            }
        }
    }
    pool_life::close(&mut executor.memory, pool);
    let _ = executor.flush();
}

/// Makes `attempt` with the pool's flags. If the driver refuses, it tries without those that the pool
/// can spare, and the pool keeps to what works. `attempt` gives `None` for lack of memory.
pub(super) fn with_flags_that_work<T>(
    executor: &mut Executor<'_>,
    pool: PoolId,
    attempt: impl Fn(&mut Executor<'_>, ChunkFlags) -> Outcome<Option<T>>,
) -> Outcome<Option<T>> {
    let own = executor.pools().flags(pool);
    let needs_rdma =
        executor.pools().get(pool).is_some_and(|it| it.options.rdma == Some(Rdma::Required));
    let is_isolated = executor.pools().is_isolated(pool);
    let is_refusal = |error: &DriverError| {
        // A full device is no reason to take a flag from all the pools.
        let is_full = (error.call, error.code) == ("cuMemCreate", code::OUT_OF_MEMORY);
        ["cuMemCreate", "cuMemMap", "cuMemSetAccess"].contains(&error.call)
            && !error.is_fatal()
            && (is_isolated || !is_full)
    };
    let mut outcome = attempt(executor, own);
    if !outcome.as_ref().is_err_and(is_refusal) {
        return outcome;
    }
    let fewer = [(true, true), (false, true), (true, false), (false, false)].into_iter();
    let fewer = fewer
        .filter(|&(fabric, rdma)| fabric <= own.fabric && (needs_rdma..=own.rdma).contains(&rdma))
        .map(|(fabric, rdma)| ChunkFlags { fabric, rdma, ..own });
    let none = (own.descriptors && !is_isolated).then(ChunkFlags::default);
    let choices = Vec::from_iter(fewer.chain(none));
    // Its own flags come first again, which outlasts a passing fault.
    for &flags in choices.iter().filter(|_| choices.len() > 1) {
        if outcome.as_ref().is_err_and(is_refusal) {
            outcome = attempt(executor, flags);
            // The setting may have changed meanwhile.
            if matches!(outcome, Ok(Some(_))) && executor.pools().flags(pool) == own {
                executor.memory.pools.set_flags(pool, flags);
            }
        }
    }
    outcome
}
