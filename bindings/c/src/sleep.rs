//! Pools that give their memory back for a while.

use std::ffi::c_int;

use crate::arguments::put;
use crate::devices::DEVICES;
use crate::pools::find;
use crate::status::{Failure, Status, status_of};

/// A sleeping pool's contents go to pinned host memory, and are back after waking.
pub const CUVMM_CONTENTS_SAVE: c_int = 1;
/// They are undefined after waking.
pub const CUVMM_CONTENTS_DISCARD: c_int = 2;

/// Gives a pool's physical memory back to the driver, and keeps its addresses. `contents` is
/// CUVMM_CONTENTS_SAVE or CUVMM_CONTENTS_DISCARD. A second call changes nothing.
///
/// It first waits for the device's primary context, and for the streams of other devices that cuvmm
/// has been given, so it fails during a capture. From the call until the pool has woken, no other
/// work may use its memory. Its blocks can be freed meanwhile.
///
/// A failure loses no saved contents. It may leave the pool asleep with some memory still held.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pool_sleep(pool: u64, contents: c_int) -> Status {
    status_of(|| {
        if ![CUVMM_CONTENTS_SAVE, CUVMM_CONTENTS_DISCARD].contains(&contents) {
            let why =
                format!("{contents} is neither CUVMM_CONTENTS_SAVE nor CUVMM_CONTENTS_DISCARD");
            return Err(Failure::invalid(why));
        }
        let known = find(pool)?;
        // SAFETY: the caller queues no work on the pool until it has woken.
        Ok(unsafe { DEVICES.sleep(&known.pool, contents == CUVMM_CONTENTS_SAVE) }?)
    })
}

/// Gives a sleeping pool its memory back. Its pointers, and the graphs that use them, then work as
/// before. After a failure it is still asleep, has lost nothing, and can be woken later.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pool_wake(pool: u64) -> Status {
    status_of(|| Ok(find(pool)?.pool.wake()?))
}

/// Frees the pinned host memory that an earlier sleep has left for the next. The pool must be awake.
///
/// # Safety
/// `released` must be writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_release_host_memory(pool: u64, released: *mut usize) -> Status {
    status_of(|| {
        let bytes = find(pool)?.pool.release_host_memory()?;
        // SAFETY: the caller's promise.
        unsafe { put(released, bytes) };
        Ok(())
    })
}
