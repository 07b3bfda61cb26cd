//! Buffers that grow in place.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex};

use allocator::Pool;
use allocator::host::HostGrowable;

use crate::arguments::put;
use crate::handles::{end_handle, new_handle};
use crate::status::{Failure, Result, Status, locked, status_of};
use crate::{devices, pools};

static GROWABLES: Mutex<BTreeMap<u64, Arc<HostGrowable>>> = Mutex::new(BTreeMap::new());

pub(crate) fn find(growable: u64) -> Result<Arc<HostGrowable>> {
    devices::require_parent()?;
    let found = locked(&GROWABLES).get(&growable).cloned();
    found.ok_or_else(|| Failure::invalid(format!("there is no growable {growable}")))
}

pub(crate) fn range(offset: usize, bytes: usize) -> Range<usize> {
    offset..offset.saturating_add(bytes)
}

/// Makes an empty buffer for work on `stream`, which can grow to `max_bytes` with no copy and at the same
/// `pointer`. The maximum costs only addresses. It fails with CUVMM_UNAVAILABLE on the fallback.
///
/// Memory comes `step_bytes` at a time, rounded up to granules, and from `pool` unless that is 0. A step
/// of 0 is 1/64 of the maximum, up to 32 MiB. New bytes are undefined.
///
/// # Safety
/// `growable` must be writable and not null, and `pointer` writable. `stream` must be neither forgotten
/// nor destroyed before the growable is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_growable_create(
    device: c_int,
    pool: u64,
    max_bytes: usize,
    step_bytes: usize,
    stream: *mut c_void,
    growable: *mut u64,
    pointer: *mut *mut c_void,
) -> Status {
    status_of(|| {
        let (handle, allocator) = (new_handle(growable, "growable")?, devices::open(device)?);
        let pool =
            (pool != 0).then(|| pools::find(pool)).transpose()?.map(|it| Pool::clone(&it.pool));
        // SAFETY: the caller's promise.
        let stream = unsafe { allocator.stream_of(stream.addr()) }?;
        let made = allocator.growable(&stream, pool, max_bytes, step_bytes)?;
        // SAFETY: the caller's promise.
        unsafe {
            put(growable, handle);
            put(pointer, ptr::without_provenance_mut(made.address() as usize));
        }
        locked(&GROWABLES).insert(handle, made);
        Ok(())
    })
}

/// Sets its length. If that fails, the length and the contents are as they were. Within the capacity,
/// growing makes no driver call, and only that is allowed while its stream is being captured.
///
/// Shrinking gives back the steps above the new length, after the work that is queued on them, and the host
/// doesn't wait. No graph that uses those bytes may be launched afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_growable_resize(growable: u64, bytes: usize) -> Status {
    status_of(|| Ok(find(growable)?.resize(bytes)?))
}

/// Makes its capacity at least `bytes`, and leaves its length.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_growable_reserve(growable: u64, bytes: usize) -> Status {
    status_of(|| Ok(find(growable)?.reserve(bytes)?))
}

/// Puts memory behind a range above its length, such as one request's slot in a cache.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_growable_back(growable: u64, offset: usize, bytes: usize) -> Status {
    status_of(|| Ok(find(growable)?.back(range(offset, bytes))?))
}

/// Undoes that. A step goes back once no range needs it, as when the growable shrinks.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_growable_release(growable: u64, offset: usize, bytes: usize) -> Status {
    status_of(|| Ok(find(growable)?.release(range(offset, bytes))?))
}

/// Like cuvmm_record_stream, for a stream of its own device. That counts at each shrinking too.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_growable_record_stream(
    growable: u64,
    stream: *mut c_void,
) -> Status {
    status_of(|| {
        let growable = find(growable)?;
        // SAFETY: the caller's promise.
        let stream =
            unsafe { devices::open(growable.device() as c_int)?.stream_of(stream.addr()) }?;
        Ok(growable.record_stream(&stream)?)
    })
}

/// Its device, and its length, capacity and step in bytes.
///
/// # Safety
/// The four must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_growable_describe(
    growable: u64,
    device: *mut c_int,
    bytes: *mut usize,
    capacity: *mut usize,
    step_bytes: *mut usize,
) -> Status {
    status_of(|| {
        let growable = find(growable)?;
        // SAFETY: the caller's promise.
        unsafe {
            put(device, growable.device() as c_int);
            [bytes, capacity, step_bytes]
                .into_iter()
                .zip(growable.sizes())
                .for_each(|(to, it)| put(to, it));
        }
        Ok(())
    })
}

/// Frees it, as cuvmm_free frees a block.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_growable_destroy(growable: u64) -> Status {
    status_of(|| end_handle(&GROWABLES, growable, "growable"))
}
