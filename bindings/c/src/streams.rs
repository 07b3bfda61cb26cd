//! The streams that callers have named, from their first use until they are forgotten.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, LazyLock};
use std::{mem, ptr};

use allocator::Stream;
use allocator::host::Hosted;
use dashmap::{DashMap, Entry};
use rustc_hash::FxBuildHasher;

use crate::devices;
use crate::status::{Result, Status, status_of};

/// Another stream on each thread.
const PER_THREAD: usize = 2;

/// By device and handle.
static STREAMS: LazyLock<DashMap<(usize, usize), Arc<Stream>, FxBuildHasher>> =
    LazyLock::new(DashMap::default);

/// A thread's per-thread streams, by device.
struct OwnStreams(BTreeMap<usize, Arc<Stream>>);

thread_local!(static OWN: RefCell<OwnStreams> = const { RefCell::new(OwnStreams(BTreeMap::new())) });

impl Drop for OwnStreams {
    fn drop(&mut self) {
        if devices::is_forked() {
            mem::forget(mem::take(&mut self.0));
        }
    }
}

/// # Safety
/// `handle` must be a live stream, and stay so until it is forgotten.
#[inline]
pub(crate) unsafe fn stream_of(allocator: &Hosted, handle: *mut c_void) -> Result<Arc<Stream>> {
    let key = (allocator.device(), handle.addr());
    if let Some(known) = STREAMS.get(&key) {
        return Ok(known.clone());
    }
    if handle.addr() == PER_THREAD {
        return per_thread_stream(allocator);
    }
    // SAFETY: passed on to the caller.
    let stream = Arc::new(unsafe { allocator.raw_stream(handle.cast()) }?);
    Ok(STREAMS.entry(key).or_insert(stream).clone())
}

fn per_thread_stream(allocator: &Hosted) -> Result<Arc<Stream>> {
    let device = allocator.device();
    if let Ok(Some(known)) = OWN.try_with(|own| own.borrow().0.get(&device).cloned()) {
        return Ok(known);
    }
    // Other threads can fence it only through the legacy stream, which waits for it.
    STREAMS.entry((device, 0)).or_insert_with(|| Arc::new(allocator.default_stream()));
    // SAFETY: a default stream is never destroyed.
    let stream =
        Arc::new(unsafe { allocator.raw_stream(ptr::without_provenance_mut(PER_THREAD)) }?);
    let _ = OWN.try_with(|own| own.borrow_mut().0.insert(device, stream.clone()));
    Ok(stream)
}

/// Tells cuvmm of a stream that may use the blocks of others without allocating any. Freed memory
/// then waits for its work too, before it goes to another stream or to the driver.
///
/// # Safety
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_introduce_stream(device: c_int, stream: *mut c_void) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { stream_of(devices::open(device)?, stream) }.map(drop))
}

/// Must come before a stream that cuvmm has been given is destroyed: until then, cuvmm may record
/// events on it at any time. It doesn't wait. The stream's blocks stay valid, and its queued work
/// still holds back the reuse of memory. For a default or unknown stream it does nothing.
///
/// It fails for a stream that is in a capture, which must then not be destroyed yet.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_forget_stream(stream: *mut c_void) -> Status {
    status_of(|| {
        if devices::is_forked() || stream.addr() <= PER_THREAD {
            return Ok(());
        }
        for allocator in devices::all_open() {
            if let Entry::Occupied(known) = STREAMS.entry((allocator.device(), stream.addr())) {
                // SAFETY: the caller is about to destroy it, and its entry goes.
                unsafe { allocator.forget(known.get()) }?;
                known.remove();
            }
        }
        Ok(())
    })
}
