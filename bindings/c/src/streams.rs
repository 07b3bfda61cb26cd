//! The streams that callers have named, from their first use until they are forgotten.

use std::ffi::c_void;
use std::sync::{Arc, LazyLock};

use allocator::Stream;
use allocator::host::Hosted;
use dashmap::{DashMap, Entry};
use rustc_hash::FxBuildHasher;

use crate::devices;
use crate::status::{Result, Status, status_of};

/// Another stream on each thread, which the allocator keeps track of by itself.
const PER_THREAD: usize = 2;

/// By device and handle.
static STREAMS: LazyLock<DashMap<(usize, usize), Arc<Stream>, FxBuildHasher>> =
    LazyLock::new(DashMap::default);

/// # Safety
/// `handle` must be a live stream, and stay so until it is forgotten.
#[inline]
pub(crate) unsafe fn stream_of(allocator: &Hosted, handle: *mut c_void) -> Result<Arc<Stream>> {
    let key = (allocator.device(), handle.addr());
    if let Some(known) = STREAMS.get(&key) {
        return Ok(known.clone());
    }
    // SAFETY: passed on to the caller.
    let stream = Arc::new(unsafe { allocator.raw_stream(handle.cast()) }?);
    if handle.addr() != PER_THREAD {
        STREAMS.entry(key).or_insert_with(|| stream.clone());
    }
    Ok(stream)
}

/// Must come before a stream that cuvmm has been given is destroyed: until then, cuvmm may record
/// events on it at any time. It doesn't wait. The stream's blocks stay valid, and its queued work
/// still holds back the reuse of memory. For a default or unknown stream it does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_forget_stream(stream: *mut c_void) -> Status {
    status_of(|| {
        if devices::is_forked() || stream.addr() <= PER_THREAD {
            return Ok(());
        }
        for allocator in devices::all_open() {
            if let Entry::Occupied(known) = STREAMS.entry((allocator.device(), stream.addr())) {
                allocator.forget(known.get())?;
                known.remove();
            }
        }
        Ok(())
    })
}
