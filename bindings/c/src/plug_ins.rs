//! What the Python package's plug-ins for Numba and RMM call. It is not in the header, and none of it
//! is promised.

use std::ffi::c_int;

use crate::devices::{self, DEVICES};
use crate::status::{Failure, Result, Status, guarded, status_of};

/// `Hosted::allocate_plain`. It gives 0 for a failure, or for no bytes.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_python_allocate_plain(device: c_int, bytes: usize) -> u64 {
    unless_empty(bytes, || Ok(devices::open(device)?.allocate_plain(bytes)?))
}

/// `Devices::free_plain`. A reset may have ended the block, so it is no failure to find none.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_python_free_plain(device: c_int, address: u64) -> Status {
    status_of(|| {
        let owner = DEVICES.get(device as usize).filter(|_| !devices::is_forked());
        Ok(owner.map_or(Ok(()), |owner| DEVICES.free_plain(owner, address).map(drop))?)
    })
}

/// `Hosted::allocate_unseen`. It gives 0 for a failure, or for no bytes.
///
/// # Safety
/// As for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_allocate_unseen(
    device: c_int,
    bytes: usize,
    stream: usize,
) -> u64 {
    // SAFETY: the caller's promise.
    unless_empty(bytes, || Ok(unsafe { devices::open(device)?.allocate_unseen(bytes, stream) }?))
}

/// `Hosted::free_unseen`. For address 0, and in a forked child, it has no effect.
///
/// # Safety
/// As for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_free_unseen(
    device: c_int,
    address: u64,
    stream: usize,
) -> Status {
    status_of(|| {
        let is_needless = address == 0 || devices::is_forked();
        // SAFETY: the caller's promise.
        if is_needless || unsafe { devices::open(device)?.free_unseen(address, stream) }? {
            return Ok(());
        }
        Err(Failure::invalid(format!("no block of RMM's starts at {address:#x}")))
    })
}

/// `Devices::prepare_for_reset`. In a forked child it has no effect.
///
/// # Safety
/// As for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_prepare_for_reset(device: c_int) {
    guarded(|| {
        devices::require_parent()?;
        // SAFETY: the caller's promise.
        unsafe { DEVICES.prepare_for_reset(device as usize) };
        Ok(())
    });
}

fn unless_empty(bytes: usize, allocate: impl FnOnce() -> Result<u64>) -> u64 {
    if bytes == 0 { 0 } else { guarded(allocate).unwrap_or(0) }
}
