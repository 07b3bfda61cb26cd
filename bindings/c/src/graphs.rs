//! The graphs that the caller captures into a pool.

use std::ffi::c_void;

use crate::devices::DEVICES;
use crate::pools::{find, unknown};
use crate::status::{Status, locked, status_of};

/// Comes just before cudaStreamBeginCapture on `stream`. What is allocated in that capture, on any
/// of its streams, is then from the pool. Until the end, no memory passes between the device's streams.
///
/// What the graph allocates keeps its address, and stays out of everyone else's reach, until the pool
/// is destroyed. A later graph of the pool may get what an earlier one has freed.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_begin_capture(pool: u64, stream: *mut c_void) -> Status {
    status_of(|| {
        let known = find(pool)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { known.allocator.stream_of(stream.addr()) }?;
        Ok(locked(&known.captures).as_mut().ok_or_else(|| unknown(pool))?.begin(&stream)?)
    })
}

/// Comes after cudaStreamEndCapture, whether that succeeded or not.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pool_end_capture(pool: u64) -> Status {
    status_of(|| {
        let known = find(pool)?;
        Ok(DEVICES.end_capture(locked(&known.captures).as_mut().ok_or_else(|| unknown(pool))?)?)
    })
}
