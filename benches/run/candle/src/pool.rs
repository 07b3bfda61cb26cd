//! The default pool of device 0.

use cudarc::driver::sys::{self, CUmemPool_attribute::*};

/// Sets the release threshold to the maximum.
pub fn keep_everything() {
    let (name, mut all) = (CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
    // SAFETY: it reads a 64-bit number.
    unsafe { sys::cuMemPoolSetAttribute(pool(), name, (&raw mut all).cast()) }.result().unwrap();
}

/// Of the used and the reserved bytes.
pub fn peaks() -> [u64; 2] {
    [CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH].map(|name| {
        let mut bytes = 0u64;
        // SAFETY: it writes a 64-bit number.
        unsafe { sys::cuMemPoolGetAttribute(pool(), name, (&raw mut bytes).cast()) }
            .result()
            .unwrap();
        bytes
    })
}

fn pool() -> sys::CUmemoryPool {
    let mut pool = std::ptr::null_mut();
    // SAFETY: it writes to a local.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, 0) }.result().unwrap();
    pool
}
