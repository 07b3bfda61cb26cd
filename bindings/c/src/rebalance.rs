//! Changing the memory behind live blocks.

use std::ffi::{c_int, c_void};

use crate::blocks::{ask_owner, unknown};
use crate::devices::{self, DEVICES};
use crate::status::{Status, status_of};

/// Marks a live block as seldom used, or with 0 takes the mark away. The next cuvmm_rebalance sends a
/// cold block to the host, as far as the setting `overflow` allows. Null is no error.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_set_cold(pointer: *mut c_void, is_cold: c_int) -> Status {
    status_of(|| {
        devices::require_parent()?;
        let found = ask_owner(pointer, |it, at| it.set_cold_at(at, is_cold != 0).then_some(()));
        if found.is_some() || pointer.is_null() { Ok(()) } else { Err(unknown(pointer)) }
    })
}

/// Waits for the device, and then changes the memory behind live blocks, which keep their addresses and
/// contents. Those that have overflowed come back, cold ones go to the host, and the unused parts of
/// chunks are freed. What is exported, observed or kept in place is left alone. It fails during a capture.
///
/// No other thread may launch work meanwhile, and no library may have registered the memory unseen, as
/// NCCL can. A failure loses no contents. After CUVMM_DRIVER_ERROR, some blocks may have no memory until
/// a later call succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_rebalance(device: c_int) -> Status {
    // SAFETY: the caller keeps the terms above.
    status_of(|| Ok(devices::find(device)?.map_or(Ok(()), |it| unsafe { DEVICES.rebalance(it) })?))
}
