//! The pools that each thread's allocations go to.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use allocator::{Allocator, Block, Error, Stream};

use crate::arguments::put;
use crate::handles::{end_handle, new_handle};
use crate::status::{Failure, Result, Status, locked, status_of};
use crate::{devices, pools};

/// The device and the pool of each use, or `None` for the general pools of every device. Uses end
/// in any order and on any thread, as Python's generators do.
static USES: Mutex<BTreeMap<u64, Option<(usize, u64)>>> = Mutex::new(BTreeMap::new());

// The uses that this thread has begun, oldest first. Some may have ended.
thread_local!(static OWN: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

/// Until the first use, no thread need look at its own.
static HAS_BEEN_USED: AtomicBool = AtomicBool::new(false);

/// If not, this thread's allocations go to the general pools.
#[inline]
pub(crate) fn is_any_in_use() -> bool {
    HAS_BEEN_USED.load(Ordering::Relaxed) && has_own()
}

#[inline(never)]
fn has_own() -> bool {
    OWN.try_with(|own| !own.borrow().is_empty()) == Ok(true)
}

/// Allocates from this thread's latest pool on the device, if it has one.
#[inline]
pub(crate) fn allocate(allocator: &Allocator, bytes: usize, stream: &Stream) -> Result<Block> {
    if is_any_in_use()
        && let Some(pool) = latest_on(allocator.device())
    {
        match pools::find(pool)?.pool.allocate(bytes, stream) {
            Err(Error::Capture(_)) => {}
            outcome => return Ok(outcome?),
        }
    }
    Ok(allocator.allocate(bytes, stream)?)
}

#[cold]
fn latest_on(device: usize) -> Option<u64> {
    let uses = locked(&USES);
    OWN.with_borrow_mut(|own| {
        own.retain(|handle| uses.contains_key(handle));
        let mut targets = own.iter().rev().map(|handle| uses[handle]);
        targets.find(|it| it.is_none_or(|(its, _)| its == device))?.map(|(_, pool)| pool)
    })
}

/// Until it is ended, or hidden by a later one, this use sends the thread's allocations on the pool's
/// device to the pool. Those in a capture still come from the capture's pool. A `pool` of 0 hides
/// all earlier uses.
///
/// # Safety
/// `handle` must be writable, and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_use(pool: u64, handle: *mut u64) -> Status {
    status_of(|| {
        devices::require_parent()?;
        let known = (pool != 0).then(|| pools::find(pool)).transpose()?;
        let (key, mut uses) = (new_handle(handle, "use")?, locked(&USES));
        let begin = |own: &RefCell<Vec<u64>>| {
            own.borrow_mut().retain(|handle| uses.contains_key(handle));
            own.borrow_mut().push(key);
        };
        OWN.try_with(begin)
            .map_err(|_| Failure::invalid("a thread that is exiting can't use a pool"))?;
        HAS_BEEN_USED.store(true, Ordering::Relaxed);
        uses.insert(key, known.map(|known| (known.allocator.device(), pool)));
        // SAFETY: the caller's promise.
        unsafe { put(handle, key) };
        Ok(())
    })
}

/// Ends a use, whichever thread began it.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_end_use(handle: u64) -> Status {
    status_of(|| end_handle(&USES, handle, "use"))
}
