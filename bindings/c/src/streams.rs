//! The streams that callers have named, from their first use until they are forgotten.

use std::ffi::{c_int, c_void};

use crate::devices::{self, DEVICES};
use crate::status::{Status, status_of};

/// Tells cuvmm of a stream that may use the blocks of others without allocating any. Freed memory
/// then waits for its work too, before it goes to another stream or to the driver.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_introduce_stream(device: c_int, stream: *mut c_void) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| Ok(unsafe { devices::open(device)?.stream_of(stream.addr()) }.map(drop)?))
}

/// Must come before a stream that cuvmm has been given is destroyed: until then, cuvmm may record
/// events on it at any time. It doesn't wait. The stream's blocks stay valid, and its queued work
/// still holds back the reuse of memory. For a default or unknown stream it does nothing.
///
/// It fails for a stream that is in a capture, which must then not be destroyed yet.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_forget_stream(stream: *mut c_void) -> Status {
    status_of(|| {
        for allocator in DEVICES.all().filter(|_| !devices::is_forked()) {
            // SAFETY: the caller is about to destroy it.
            unsafe { allocator.forget(stream.addr()) }?;
        }
        Ok(())
    })
}
