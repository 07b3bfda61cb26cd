//! The program's captures, and the ends of its streams.

use std::mem;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use allocator::host::{DEVICES, OutsideCapture};

use crate::contexts;
use crate::driver::{self, Call, Code, Forward, Handle, PER_THREAD_STREAM, SUCCESS, answer};

/// A handle, and for the per-thread stream its thread.
type Key = (Handle, Option<libc::pthread_t>);

struct Streams {
    /// By the stream that began each.
    captures: Vec<(Key, OutsideCapture<'static>)>,
    /// Each with its device. The program has destroyed them, and the allocator can't let them go yet.
    destroyed: Vec<(Handle, usize)>,
}

static STREAMS: Mutex<Streams> =
    Mutex::new(Streams { captures: Vec::new(), destroyed: Vec::new() });

/// No fewer than the open captures, so that most calls need not ask the driver.
static OPEN: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(crate) fn is_any_capture_open() -> bool {
    OPEN.load(Relaxed) > 0
}

/// # Safety
/// Here and below, `stream` must be a live stream or a default one.
#[inline]
pub(crate) unsafe fn is_capturing(stream: Handle) -> bool {
    // SAFETY: the caller's promise.
    is_any_capture_open()
        && answer(|it| unsafe { driver::cuStreamIsCapturing(stream, it) }) != Some(0)
}

/// The allocator is opened now, since one that came later would not know of the capture.
pub(crate) unsafe fn begin_capture(call: Call<impl Forward>, stream: Handle) -> Code {
    let stream = call.stream(stream);
    // SAFETY: the caller's promise.
    let Some(host) = unsafe { contexts::of_stream(stream) }.and_then(contexts::allocator) else {
        return (call.forward)();
    };
    OPEN.fetch_add(1, Relaxed);
    let capture = OutsideCapture::new(host);
    let code = capture.at_edge(&call.forward);
    if code == SUCCESS {
        streams().captures.push((key_of(stream), capture));
    } else {
        OPEN.fetch_sub(1, Relaxed);
    }
    code
}

pub(crate) unsafe fn end_capture(call: Call<impl Forward>, stream: Handle) -> Code {
    let stream = call.stream(stream);
    // SAFETY: the caller's promise.
    unsafe { end_with(stream, &call.forward) }.unwrap_or_else(&call.forward)
}

/// A stream that the allocator can't let go, since it is in a capture, is destroyed after that.
pub(crate) unsafe fn destroy(call: Call<impl Forward>, stream: Handle) -> Code {
    // SAFETY: the caller's promise. Nobody else will end this capture, or want its graph.
    unsafe {
        let end = || answer(|it| driver::cuStreamEndCapture(stream, it));
        end_with(stream, || end().map_or(SUCCESS, |graph| driver::cuGraphDestroy(graph)));
    }
    // SAFETY: the program gives it no more work.
    let keeper = DEVICES.all().find(|host| unsafe { host.forget(stream) }.is_err());
    let Some(host) = keeper else { return (call.forward)() };
    streams().destroyed.push((stream, host.device()));
    SUCCESS
}

/// A reset ends the device's captures, and destroys its streams.
pub(crate) fn forget_device(device: usize) {
    let mut streams = streams();
    streams.destroyed.retain(|&(_, its)| its != device);
    let ended = streams.captures.extract_if(.., |(_, it)| it.device() == device).count();
    OPEN.fetch_sub(ended, Relaxed);
}

/// `None` if we know of no capture that the stream began.
unsafe fn end_with(stream: Handle, end: impl FnOnce() -> Code) -> Option<Code> {
    let key = key_of(stream);
    let (_, capture) = streams().captures.extract_if(.., |(its, _)| *its == key).next()?;
    let code = capture.at_edge(end);
    // SAFETY: the caller's promise.
    if code != SUCCESS && unsafe { is_capturing(stream) } {
        // The wrong thread can't end it.
        streams().captures.push((key, capture));
        return Some(code);
    }
    drop(capture);
    OPEN.fetch_sub(1, Relaxed);
    let mut destroyed = mem::take(&mut streams().destroyed);
    destroyed.retain(|&(stream, _)| {
        // SAFETY: the stream is still live, and the program has given it up.
        unsafe {
            let is_forgotten = DEVICES.all().all(|host| host.forget(stream).is_ok());
            is_forgotten.then(|| driver::cuStreamDestroy_v2(stream)).is_none()
        }
    });
    streams().destroyed.extend(destroyed);
    Some(code)
}

fn key_of(stream: Handle) -> Key {
    // SAFETY: it only asks.
    (stream, (stream == PER_THREAD_STREAM).then(|| unsafe { libc::pthread_self() }))
}

fn streams() -> MutexGuard<'static, Streams> {
    STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
}
