//! The pools that each thread's allocations go to.

use std::cell::RefCell;

use allocator::{Allocator, Block, Error, Stream};

use crate::pools;
use crate::status::{Failure, Result, Status, status_of};

// Devices and handles.
thread_local!(static POOLS: RefCell<Vec<(usize, u64)>> = const { RefCell::new(Vec::new()) });

/// Allocates from this thread's latest pool on the device, if it has one.
#[inline]
pub(crate) fn allocate(allocator: &Allocator, bytes: usize, stream: &Stream) -> Result<Block> {
    let latest = |pools: &RefCell<Vec<(usize, u64)>>| {
        pools.borrow().iter().rfind(|(device, _)| *device == allocator.device()).copied()
    };
    if let Ok(Some((_, pool))) = POOLS.try_with(latest) {
        match pools::find(pool)?.pool.allocate(bytes, stream) {
            Err(Error::Capture(_)) => {}
            outcome => return Ok(outcome?),
        }
    }
    Ok(allocator.allocate(bytes, stream)?)
}

/// Until it is popped, or hidden by a later one, this thread's allocations on the pool's device come
/// from the pool. Those in a capture still come from the capture's pool.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_push_pool(pool: u64) -> Status {
    status_of(|| {
        let device = pools::find(pool)?.allocator.device();
        let pushed = POOLS.try_with(|pools| pools.borrow_mut().push((device, pool)));
        pushed.map_err(|_| Failure::invalid("a thread that is exiting can't have a pool"))
    })
}

/// Ends this thread's latest cuvmm_push_pool.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pop_pool() -> Status {
    status_of(|| {
        let popped = POOLS.try_with(|pools| pools.borrow_mut().pop()).ok().flatten();
        popped.map(drop).ok_or_else(|| Failure::invalid("this thread has pushed no pool"))
    })
}
