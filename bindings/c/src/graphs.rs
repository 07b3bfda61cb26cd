//! Pools for the graphs that the caller captures.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

use allocator::host::{GraphPool, Hosted};

use crate::arguments::put;
use crate::devices;
use crate::leftovers::{self, free_parked};
use crate::status::{Failure, Result, Status, locked, status_of};
use crate::streams::stream_of;

pub(crate) type Pools = BTreeMap<u64, (&'static Hosted, GraphPool)>;

/// By handle. While they are locked, none gains or loses its number.
pub(crate) fn pools() -> Result<MutexGuard<'static, Pools>> {
    static POOLS: Mutex<Pools> = Mutex::new(BTreeMap::new());
    devices::require_parent()?;
    Ok(locked(&POOLS))
}

fn unknown(pool: u64) -> Failure {
    Failure::invalid(format!("there is no graph pool {pool}"))
}

/// Makes a pool for the memory of one or more graphs. Its handle is never 0, and never used again.
///
/// What the graphs allocate keeps its address, and stays out of everyone else's reach, until the pool
/// is destroyed. A later graph of the pool may get what an earlier one has freed.
///
/// # Safety
/// `pool` must be writable, and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_graph_pool_create(device: c_int, pool: *mut u64) -> Status {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    status_of(|| {
        if pool.is_null() {
            return Err(Failure::invalid("the place for the pool's handle is null"));
        }
        let (allocator, handle) = (devices::open(device)?, NEXT.fetch_add(1, Ordering::Relaxed));
        pools()?.insert(handle, (allocator, allocator.graph_pool()));
        // SAFETY: the caller's promise.
        unsafe { put(pool, handle) };
        Ok(())
    })
}

/// Comes just before cudaStreamBeginCapture on `stream`. What is allocated in that capture, on any
/// of its streams, is then from the pool. Until the end, no memory passes between the device's streams.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_graph_pool_begin(pool: u64, stream: *mut c_void) -> Status {
    status_of(|| {
        devices::require_parent()?;
        let _no_wait = leftovers::between_device_waits();
        let mut pools = pools()?;
        let (allocator, pool) = pools.get_mut(&pool).ok_or_else(|| unknown(pool))?;
        // SAFETY: the caller's promise.
        let stream = unsafe { stream_of(allocator, stream) }?;
        Ok(pool.begin(&stream)?)
    })
}

/// Comes after cudaStreamEndCapture, whether that succeeded or not.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_graph_pool_end(pool: u64) -> Status {
    status_of(|| {
        pools()?.get_mut(&pool).ok_or_else(|| unknown(pool))?.1.end()?;
        free_parked();
        Ok(())
    })
}

/// Says that the pool's graphs will not be launched again. Its live blocks stay valid. Launches may
/// still be queued on streams that cuvmm has been given, and must have run on any other.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_graph_pool_destroy(pool: u64) -> Status {
    status_of(|| {
        if !devices::is_forked() {
            pools()?.remove(&pool).ok_or_else(|| unknown(pool))?;
            free_parked();
        }
        Ok(())
    })
}

/// Like cuvmm_graph_pool_destroy, when launches may be queued on any stream. The memory comes back at
/// the next trim, or when memory runs out, either of which then waits for the whole device.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_graph_pool_abandon(pool: u64) -> Status {
    status_of(|| {
        if !devices::is_forked() {
            let (allocator, mut pool) = pools()?.remove(&pool).ok_or_else(|| unknown(pool))?;
            // It fails only if no capture is open.
            let _ = pool.end();
            leftovers::abandon(allocator, pool);
        }
        Ok(())
    })
}
