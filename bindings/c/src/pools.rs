//! The pools that callers have handles for.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard};

use allocator::host::{Captures, Hosted};
use allocator::{Pool, PoolBuilder, Rdma};

use crate::arguments::{put, text};
use crate::devices::{self, DEVICES};
use crate::handles::new_handle;
use crate::status::{Failure, Result, Status, locked, status_of};

/// Its blocks can be exported, and registered with NCCL.
pub const CUVMM_POOL_EXPORTABLE: u32 = 1;
/// Its memory is RDMA-capable, or there is an error.
pub const CUVMM_POOL_RDMA_REQUIRED: u32 = 2;
/// Its memory is RDMA-capable for as long as the driver will have that.
pub const CUVMM_POOL_RDMA_PREFERRED: u32 = 4;
/// Its free chunks stay where they are, even when others run short.
pub const CUVMM_POOL_KEEP_IN_PLACE: u32 = 8;

pub(crate) struct Known {
    pub allocator: &'static Hosted,
    /// A use refers to this, and so ends with the handle.
    pub pool: Arc<Pool>,
    /// In snapshots.
    pub number: u32,
    /// `None` once the handle has been destroyed.
    pub captures: Mutex<Option<Captures>>,
}

/// By handle. All devices share the lock, so nothing slow is done under it.
pub(crate) fn pools() -> Result<MutexGuard<'static, BTreeMap<u64, Arc<Known>>>> {
    static POOLS: Mutex<BTreeMap<u64, Arc<Known>>> = Mutex::new(BTreeMap::new());
    devices::require_parent()?;
    Ok(locked(&POOLS))
}

pub(crate) fn find(pool: u64) -> Result<Arc<Known>> {
    pools()?.get(&pool).cloned().ok_or_else(|| unknown(pool))
}

/// Of the device's pool with this number, or 0.
pub(crate) fn oldest_handle(device: usize, number: u32) -> u64 {
    let Ok(all) = pools() else { return 0 };
    let is_it = |known: &Known| (known.allocator.device(), known.number) == (device, number);
    all.iter().find(|(_, known)| is_it(known)).map_or(0, |(&handle, _)| handle)
}

pub(crate) fn unknown(pool: u64) -> Failure {
    Failure::invalid(format!("there is no pool {pool}: it has been closed, or never was one"))
}

fn with_flags(builder: PoolBuilder, flags: u32) -> Result<PoolBuilder> {
    let others = CUVMM_POOL_EXPORTABLE | CUVMM_POOL_KEEP_IN_PLACE;
    let builder = match flags & !others {
        0 => builder,
        CUVMM_POOL_RDMA_REQUIRED => builder.rdma(Rdma::Required),
        CUVMM_POOL_RDMA_PREFERRED => builder.rdma(Rdma::Preferred),
        _ => {
            return Err(Failure::invalid(format!("the flags {flags:#x} are unknown, or conflict")));
        }
    };
    let is_kept = flags & CUVMM_POOL_KEEP_IN_PLACE != 0;
    Ok(builder.exportable(flags & CUVMM_POOL_EXPORTABLE != 0).keep_in_place(is_kept))
}

fn give_up(pool: u64, abandons: bool) -> Result {
    if devices::is_forked() {
        return Ok(());
    }
    // The table's lock ends here, because host memory is slow to free.
    let known = pools()?.remove(&pool).ok_or_else(|| unknown(pool))?;
    let captures = locked(&known.captures).take();
    captures.into_iter().for_each(|it| DEVICES.end_graphs(known.allocator, it, abandons));
    Ok(())
}

fn list(handle: u64, allocator: &'static Hosted, pool: Pool) -> Result {
    let captures = Captures::new(pool.clone());
    let (number, captures) = (captures.number(), Mutex::new(Some(captures)));
    pools()?.insert(handle, Arc::new(Known { allocator, pool: pool.into(), number, captures }));
    Ok(())
}

/// Makes a pool: blocks with chunks of their own, for cuvmm_pool_use, for graphs, or for both. Its
/// handle is never 0, and never used again.
///
/// `name`, of 1 to 256 bytes, is for errors and snapshots. `flags` are any of CUVMM_POOL_*. `limit`
/// is the most physical bytes that it may hold, and SIZE_MAX is none.
///
/// # Safety
/// `name` must be a C string, and `pool` writable and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_create(
    device: c_int,
    name: *const c_char,
    flags: u32,
    limit: usize,
    pool: *mut u64,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let (handle, name) = (new_handle(pool, "pool")?, unsafe { text(name, "pool's name") }?);
        let allocator = devices::open(device)?;
        let builder = with_flags(allocator.pool(&name), flags)?;
        let made = if limit == usize::MAX { builder } else { builder.limit(limit) }.build()?;
        list(handle, allocator, made)?;
        // SAFETY: the caller's promise.
        unsafe { put(pool, handle) };
        Ok(())
    })
}

/// Gives the pool another handle, for another owner. The pool lasts while it has any, and each keeps
/// the memory of the graphs that were captured through it.
///
/// # Safety
/// `other` must be writable, and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_duplicate(pool: u64, other: *mut u64) -> Status {
    status_of(|| {
        let (handle, known) = (new_handle(other, "pool")?, find(pool)?);
        list(handle, known.allocator, Pool::clone(&known.pool))?;
        // SAFETY: the caller's promise.
        unsafe { put(other, handle) };
        Ok(())
    })
}

/// Ends a handle, whose graphs will not be launched again. Launches may still be queued on streams
/// that cuvmm has been given, and must have run on any other.
///
/// Live blocks outlast their pool. If it ends asleep, they have no memory and can only be freed.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pool_destroy(pool: u64) -> Status {
    status_of(|| give_up(pool, false))
}

/// Like cuvmm_pool_destroy, when launches may be queued on any stream. The memory comes back at the
/// next trim, or when memory runs out, either of which then waits for the whole device.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pool_abandon(pool: u64) -> Status {
    status_of(|| give_up(pool, true))
}

/// Gives back the pool's free chunks, even if it is kept in place. It may wait for queued work.
///
/// # Safety
/// `released` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_trim(pool: u64, released: *mut usize) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| Ok(find(pool)?.pool.trim().map(|bytes| unsafe { put(released, bytes) })?))
}

/// A pool's device, whether it is asleep, and whether its new chunks are RDMA-capable.
///
/// # Safety
/// The three must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_describe(
    pool: u64,
    device: *mut c_int,
    is_asleep: *mut c_int,
    is_rdma_capable: *mut c_int,
) -> Status {
    status_of(|| {
        let pool = &find(pool)?.pool;
        // SAFETY: the caller's promise.
        unsafe {
            put(device, pool.allocator().device() as c_int);
            put(is_asleep, pool.is_asleep().into());
            put(is_rdma_capable, pool.is_rdma_capable().into());
        }
        Ok(())
    })
}
