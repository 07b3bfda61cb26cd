//! Allocating, and finding a block again by its pointer.

use std::ffi::{c_int, c_void};
use std::ptr;

use allocator::host::Hosted;

use crate::arguments::put;
use crate::devices::{self, DEVICES};
use crate::status::{Failure, Result, Status, guarded, status_of};
use crate::{imports, owners};

/// # Safety
/// As for [`Hosted::stream_of`].
#[inline]
pub(crate) unsafe fn allocate(
    device: c_int,
    bytes: usize,
    stream: *mut c_void,
) -> Result<*mut c_void> {
    let allocator = devices::open(device)?;
    // SAFETY: passed on to the caller.
    let address = unsafe { allocator.allocate_on(bytes, stream.addr()) }?;
    owners::note(address, allocator);
    Ok(ptr::without_provenance_mut(address as usize))
}

#[inline]
pub(crate) fn free(pointer: *mut c_void) -> Result {
    if pointer.is_null() || devices::is_forked() {
        return Ok(());
    }
    let address = pointer.addr() as u64;
    let is_freed = owners::take(address).is_some_and(|owner| DEVICES.free(owner, address));
    if is_freed { Ok(()) } else { Err(unknown(pointer)) }
}

#[cfg(unix)]
pub(crate) fn export(pointer: *mut c_void) -> Result<allocator::Export> {
    devices::require_parent()?;
    let export = ask_owner(pointer, Hosted::export_at);
    Ok(export.ok_or_else(|| unknown(pointer))??)
}

pub(crate) fn ask_owner<T>(
    pointer: *mut c_void,
    ask: impl FnOnce(&Hosted, u64) -> Option<T>,
) -> Option<T> {
    let address = pointer.addr() as u64;
    ask(owners::find(address)?, address)
}

#[cold]
pub(crate) fn unknown(pointer: *mut c_void) -> Failure {
    Failure::invalid(format!(
        "{pointer:p} is not the start of a live block: it has been freed, lies inside a block, or \
         is not from cuvmm"
    ))
}

/// Allocates `bytes` for work on `stream`, aligned to 512. It gives null on failure, and for 0 bytes.
///
/// Work that is queued on `stream` may still be using the memory, so another stream must wait for
/// `stream` before it uses the block. If `stream` is being captured, that must be into a pool.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_allocate(
    device: c_int,
    bytes: usize,
    stream: *mut c_void,
) -> *mut c_void {
    // SAFETY: the caller's promise.
    guarded(|| unsafe { allocate(device, bytes, stream) }).unwrap_or(ptr::null_mut())
}

/// Frees a block, with work still queued on it or not. Null is no error.
///
/// The block's own stream can reuse the memory at once, unless another was recorded. It goes to
/// another stream, or back to the driver, only when all the device's streams that cuvmm has been
/// given have run the work that they have now.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_free(pointer: *mut c_void) -> Status {
    status_of(|| free(pointer))
}

/// Says that `stream`, of `device`, uses a block of another stream. After the free, not even the
/// block's own stream reuses it before that work has run. A null `pointer` is no error, and an
/// import may be named too.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_record_stream(
    pointer: *mut c_void,
    device: c_int,
    stream: *mut c_void,
) -> Status {
    status_of(|| {
        if pointer.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let stream = unsafe { devices::open(device)?.stream_of(stream.addr()) }?;
        let own = ask_owner(pointer, |it, at| it.record_stream_at(at, &stream).then_some(()));
        let found = own.or_else(|| imports::describe(pointer.addr()).map(drop));
        found.ok_or_else(|| unknown(pointer))
    })
}

/// The device that a live block or an import is on, and the bytes that were asked for.
///
/// # Safety
/// `device` and `bytes` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_describe(
    pointer: *mut c_void,
    device: *mut c_int,
    bytes: *mut usize,
) -> Status {
    status_of(|| {
        devices::require_parent()?;
        let own = ask_owner(pointer, |it, at| Some((it.device(), it.len_at(at)?)));
        let found = own.or_else(|| imports::describe(pointer.addr()));
        let (ordinal, len) = found.ok_or_else(|| unknown(pointer))?;
        // SAFETY: the caller's promise.
        unsafe {
            put(device, ordinal as c_int);
            put(bytes, len);
        }
        Ok(())
    })
}

/// Gives memory back to the driver until at most `target` bytes are held, or only those that live
/// blocks and graphs need. It may wait for queued work. Users of cuvmm never need it for one another.
///
/// # Safety
/// `released` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_trim(device: c_int, target: usize, released: *mut usize) -> Status {
    status_of(|| {
        let bytes = devices::find(device)?.map_or(Ok(0), |allocator| allocator.trim_to(target))?;
        // SAFETY: the caller's promise.
        unsafe { put(released, bytes) };
        Ok(())
    })
}
