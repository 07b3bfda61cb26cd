//! Finding a device's allocator by its ordinal.

use std::ffi::{c_char, c_int};

use allocator::host::{self, Hosted};
pub(crate) use allocator::host::{DEVICES, is_forked};
use allocator::{Allocator, Error};

use crate::arguments::put;
use crate::status::{Failure, Result, Status, status_of};

/// As a `device`: that of this thread's context, or 0 if it has none.
pub const CUVMM_CURRENT_DEVICE: c_int = -1;

/// Each `device` is below this. A later version may raise it.
pub const CUVMM_MAX_DEVICES: usize = 64;

const _: () = assert!(CUVMM_MAX_DEVICES <= host::MAX_DEVICES);

#[inline]
pub(crate) fn require_parent() -> Result {
    if is_forked() { Err(Error::Forked.into()) } else { Ok(()) }
}

pub(crate) fn ordinal(device: c_int) -> Result<usize> {
    require_parent()?;
    let ordinal = match device {
        CUVMM_CURRENT_DEVICE => Some(host::current_device()?.unwrap_or(0)),
        _ => usize::try_from(device).ok(),
    };
    ordinal.filter(|&ordinal| ordinal < CUVMM_MAX_DEVICES).ok_or_else(|| {
        let last = CUVMM_MAX_DEVICES - 1;
        Failure::invalid(format!("a device is a number from 0 to {last}, and this is {device}"))
    })
}

/// The device's allocator, which is made if need be. That creates its context.
#[inline]
pub(crate) fn open(device: c_int) -> Result<&'static Hosted> {
    let known = DEVICES.get(device as usize).filter(|_| !is_forked());
    known.map_or_else(|| make(device, ""), Ok)
}

/// `None` for a device that exists and has not been used. Looking must not cost it a context.
pub(crate) fn find(device: c_int) -> Result<Option<&'static Hosted>> {
    let ordinal = ordinal(device)?;
    let allocator = DEVICES.get(ordinal);
    if allocator.is_none() {
        host::require_device(ordinal)?;
    }
    Ok(allocator)
}

/// Like [`open`]. If the allocator has yet to be made, that is with these settings.
#[cold]
pub(crate) fn make(device: c_int, settings: &str) -> Result<&'static Hosted> {
    Ok(DEVICES.open(ordinal(device)?, Allocator::builder().config(settings))?)
}

/// The library's version, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// How many devices there are. None is a failure that says why.
///
/// # Safety
/// `devices` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_device_count(devices: *mut c_int) -> Status {
    status_of(|| {
        let count = host::device_count()?.min(CUVMM_MAX_DEVICES);
        // SAFETY: the caller's promise.
        unsafe { put(devices, count as c_int) };
        Ok(())
    })
}

/// Lets the kernels and copies of `peer` use all the memory of `device`, present and future.
/// cudaDeviceEnablePeerAccess alone doesn't reach it.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_allow_peer(device: c_int, peer: c_int) -> Status {
    status_of(|| Ok(open(device)?.allow_peer(ordinal(peer)?)?))
}
