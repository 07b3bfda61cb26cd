//! Opening and closing a named pool, and the flags of its chunks.

use super::executor::Executor;
use crate::backend::Backend;
use crate::backing::Kind;
use crate::driver::{Attribute, ChunkFlags, Device, Outcome};
use crate::error::{DriverError, Error, Result};
use crate::heap::state::Heap;
use crate::heap::{fences, pool_life};
use crate::stats::PoolStats;
use crate::types::{PoolId, PoolOptions, Rdma};

/// The flags that a pool's chunks need, as far as the device has them.
pub(crate) fn flags_for(options: &PoolOptions, kind: Kind, device: &Device) -> Result<ChunkFlags> {
    let has = |attribute| Outcome::Ok(kind.backend() == Backend::Vmm && device.has(attribute)?);
    let descriptors = options.is_exportable && has(Attribute::Descriptors)?;
    let rdma = options.rdma.is_some() && has(Attribute::Rdma)?;
    let feature = if options.is_exportable && !descriptors {
        "an exportable pool"
    } else if options.rdma == Some(Rdma::Required) && !rdma {
        "an RDMA-capable pool"
    } else {
        // NCCL wants fabric handles wherever they can be had.
        let fabric = descriptors && has(Attribute::Fabric)?;
        return Ok(ChunkFlags { descriptors, fabric, rdma });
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
    if executor.pools()[pool].has_flags {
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
    let can_spare = own.fabric || own.rdma && !needs_rdma;
    let is_refusal = |error: &DriverError| {
        ["cuMemCreate", "cuMemMap", "cuMemSetAccess"].contains(&error.call) && !error.is_fatal()
    };
    let mut outcome = attempt(executor, own);
    // Its own flags come first again, which outlasts a passing fault.
    for (fabric, rdma) in [(true, true), (false, true), (true, false), (false, false)] {
        let is_allowed =
            can_spare && fabric <= own.fabric && rdma <= own.rdma && rdma >= needs_rdma;
        if is_allowed && outcome.as_ref().is_err_and(is_refusal) {
            let flags = ChunkFlags { fabric, rdma, ..own };
            outcome = attempt(executor, flags);
            if matches!(outcome, Ok(Some(_))) {
                executor.memory.pools.set_flags(pool, flags);
            }
        }
    }
    outcome
}
