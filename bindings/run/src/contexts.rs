//! Which allocator serves a context. Only a device's primary context has one.

use std::ffi::c_int;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use allocator::host::{DEVICES, Hosted, MAX_DEVICES, device_count};
use allocator::{Allocator, Backend};

use crate::driver::{self, Handle, answer};
use crate::options::tell;

/// A bit for each device that is left to the driver.
static UNSERVED: AtomicU64 = AtomicU64::new(0);

/// # Safety
/// `stream` must be a live stream, or a default one.
#[inline]
pub(crate) unsafe fn of_stream(stream: Handle) -> Option<Handle> {
    // SAFETY: the caller's promise.
    answer(|it| unsafe { driver::cuStreamGetCtx(stream, it) })
}

pub(crate) fn current() -> Option<Handle> {
    // SAFETY: writes to a local.
    answer(|it| unsafe { driver::cuCtxGetCurrent(it) }).filter(|&context| context != 0)
}

/// It is made if need be.
#[inline]
pub(crate) fn allocator(context: Handle) -> Option<&'static Hosted> {
    let serves = |it: &&Hosted| it.owns_context(context) && it.backend() == Backend::Vmm;
    let known = DEVICES.first().filter(serves).or_else(|| DEVICES.all().find(serves));
    known.or_else(|| open(device_of(context)?).filter(serves))
}

/// The device whose primary context this is.
#[cold]
pub(crate) fn device_of(context: Handle) -> Option<c_int> {
    driver::ordinals().find(|&device| {
        // SAFETY: these write to locals, and what is retained is released.
        unsafe {
            // Retaining one that is not active would create it.
            answer(|it| driver::cuDevicePrimaryCtxGetState(device, &mut 0, it)) == Some(1)
                && answer(|it| driver::cuDevicePrimaryCtxRetain(it, device))
                    .inspect(|_| _ = driver::cuDevicePrimaryCtxRelease_v2(device))
                    == Some(context)
        }
    })
}

/// If the device can't be served, that is said once. The fallback can't serve: a reset would take its
/// memory from under it.
pub(crate) fn open(device: c_int) -> Option<&'static Hosted> {
    let ordinal = usize::try_from(device).ok().filter(|&it| it < MAX_DEVICES)?;
    if UNSERVED.load(Relaxed) >> ordinal & 1 == 1 {
        return None;
    }
    // Finding the driver takes the loader's lock, which a thread that waits for the allocator may have.
    let why = match device_count().and_then(|_| DEVICES.open(ordinal, Allocator::builder())) {
        Ok(host) => match host.fallback_reason() {
            None => return Some(host),
            Some(reason) => reason.to_string(),
        },
        Err(error) => error.to_string(),
    };
    if UNSERVED.fetch_or(1 << ordinal, Relaxed) >> ordinal & 1 == 0 {
        tell(&format!("warning: device {device} is left to the driver's own pool: {why}"));
    }
    None
}
