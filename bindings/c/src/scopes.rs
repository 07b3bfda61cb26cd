//! The pool that a thread's allocations go to, and the label that they get.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::Mutex;

use allocator::host::{Extent, Scope};

use crate::arguments::{put, text};
use crate::handles::{end_handle, require_place};
use crate::status::{Failure, Result, Status, locked, status_of};
use crate::{devices, pools};

/// By handle.
static SCOPES: Mutex<BTreeMap<u64, Scope>> = Mutex::new(BTreeMap::new());

thread_local!(static PUSHED: RefCell<Vec<Scope>> = const { RefCell::new(Vec::new()) });

/// # Safety
/// `handle` must be null or writable.
pub(crate) unsafe fn use_pool(pool: u64, extent: Extent, handle: *mut u64) -> Result {
    devices::require_parent()?;
    let known = (pool != 0).then(|| pools::find(pool)).transpose()?;
    // SAFETY: passed on to the caller.
    unsafe { keep(Scope::of_pool(known.as_ref().map(|it| &it.pool), extent), handle) }
}

/// Gives the scope a handle for cuvmm_end_use.
///
/// # Safety
/// `handle` must be null or writable.
pub(crate) unsafe fn keep(scope: Option<Scope>, handle: *mut u64) -> Result {
    require_place(handle, "use")?;
    let scope = scope.ok_or_else(exiting)?;
    // SAFETY: passed on to the caller.
    unsafe { put(handle, scope.id()) };
    locked(&SCOPES).insert(scope.id(), scope);
    Ok(())
}

fn exiting() -> Failure {
    Failure::invalid("a thread that is exiting can't use a pool or have a label")
}

/// Until it is ended, or hidden by a later one, this use sends the thread's allocations on the pool's
/// device to the pool. Those in a capture still come from the capture's pool. A `pool` of 0 hides
/// all earlier uses.
///
/// # Safety
/// `handle` must be writable, and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_use(pool: u64, handle: *mut u64) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { use_pool(pool, Extent::Thread, handle) })
}

/// Ends a use, whichever thread began it.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_end_use(handle: u64) -> Status {
    status_of(|| end_handle(&SCOPES, handle, "use"))
}

/// Until it is popped, or hidden by a later one, the label names this thread's allocations and frees
/// in snapshots. That takes the setting `history`.
///
/// # Safety
/// `label` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_push_label(label: *const c_char) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let label = unsafe { text(label, "label") }?.into_owned();
        let scope = Scope::of_label(label, Extent::Thread).ok_or_else(exiting)?;
        PUSHED.try_with(|pushed| pushed.borrow_mut().push(scope)).map_err(|_| exiting())
    })
}

/// Ends the label that this thread pushed last.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pop_label() -> Status {
    status_of(|| {
        let popped = PUSHED.try_with(|pushed| pushed.borrow_mut().pop()).ok().flatten();
        popped.map(drop).ok_or_else(|| Failure::invalid("this thread has no label"))
    })
}
