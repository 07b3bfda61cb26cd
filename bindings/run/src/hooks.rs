//! The functions that we export under the driver's names.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use allocator::host::is_forked;

use crate::driver::{
    self, Call, Code, Function, Handle, LEGACY_STREAM, PER_THREAD_STREAM, SUCCESS, call,
};
use crate::pools::Access;
use crate::{memory, pools, streams};

pub(crate) struct Hook {
    /// The driver's, of the same name.
    pub real: &'static Function,
    pub ours: *mut c_void,
    /// What to ask `cuGetProcAddress` for: the name with no suffix, and the version that brought it.
    base: &'static CStr,
    version: c_int,
}

// SAFETY: the pointer is a function's.
unsafe impl Sync for Hook {}

const fn is_per_thread(name: &str) -> bool {
    matches!(name.as_bytes(), [.., b'_', b'p', b't', b's', b'z'])
}

macro_rules! hook {
    ($name:ident ($($argument:ident: $type:ty),*) $call:ident $body:expr) => {{
        static REAL: Function = Function::new(concat!(stringify!($name), "\0"));
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> Code {
            // This may take the loader's lock, and so comes before any of ours.
            let real = REAL.address();
            let forward = || call!(real, ($($argument: $type),*));
            if is_forked() {
                return forward();
            }
            let default_stream =
                const { if is_per_thread(stringify!($name)) { PER_THREAD_STREAM } else { LEGACY_STREAM } };
            let $call = Call { forward, default_stream };
            #[allow(unused_unsafe)]
            // SAFETY: the program keeps the terms of the driver's function.
            unsafe { $body }
        }
        (&REAL, $name as *mut c_void)
    }};
}

macro_rules! hooks {
    ($($base:literal: $($name:ident $version:literal),+; $parameters:tt |$call:ident| $body:expr;)*) => {
        pub(crate) static HOOKS: &[Hook] = &[$($({
            let (real, ours) = hook!($name $parameters $call $body);
            Hook { real, ours, base: $base, version: $version }
        },)+)*];
    };
}

hooks! {
    c"cuMemAllocAsync": cuMemAllocAsync 11020, cuMemAllocAsync_ptsz 11020;
    (address: *mut u64, bytes: usize, stream: Handle)
    |call| memory::allocate_async(call, address, bytes, None, stream);

    c"cuMemAllocFromPoolAsync": cuMemAllocFromPoolAsync 11020, cuMemAllocFromPoolAsync_ptsz 11020;
    (address: *mut u64, bytes: usize, pool: Handle, stream: Handle)
    |call| memory::allocate_async(call, address, bytes, Some(pool), stream);

    c"cuMemFreeAsync": cuMemFreeAsync 11020, cuMemFreeAsync_ptsz 11020;
    (address: u64, stream: Handle) |call| memory::free_async(call, address, stream);

    c"cuMemAlloc": cuMemAlloc_v2 3020;
    (address: *mut u64, bytes: usize) |call| memory::allocate(call, address, bytes);

    c"cuMemFree": cuMemFree_v2 3020;
    (address: u64) |call| memory::free(call, address);

    c"cuMemGetAddressRange": cuMemGetAddressRange_v2 3020;
    (start: *mut u64, len: *mut usize, address: u64) |call| memory::address_range(call, start, len, address);

    c"cuMemRetainAllocationHandle": cuMemRetainAllocationHandle 11000;
    (chunk: *mut u64, address: u64) |call| memory::retain_chunk(call, address);

    c"cuCtxEnablePeerAccess": cuCtxEnablePeerAccess 4000;
    (owner: Handle, flags: c_uint) |call| memory::enable_peer(call, owner);

    c"cuDevicePrimaryCtxReset": cuDevicePrimaryCtxReset 7000, cuDevicePrimaryCtxReset_v2 11000;
    (device: c_int) |call| memory::reset(call, device);

    c"cuDeviceSetMemPool": cuDeviceSetMemPool 11020;
    (device: c_int, pool: Handle) |call| pools::choose(call);

    c"cuMemSetMemPool": cuMemSetMemPool 13000;
    (location: *mut c_void, kind: c_uint, pool: Handle) |call| pools::choose(call);

    c"cuMemPoolGetAttribute": cuMemPoolGetAttribute 11020;
    (pool: Handle, name: c_uint, value: *mut c_void) |call| pools::get(call, pool, name, value);

    c"cuMemPoolSetAttribute": cuMemPoolSetAttribute 11020;
    (pool: Handle, name: c_uint, value: *mut c_void) |call| pools::set(call, pool, name);

    c"cuMemPoolTrimTo": cuMemPoolTrimTo 11020;
    (pool: Handle, keep: usize) |call| pools::trim(call, pool, keep);

    c"cuMemPoolSetAccess": cuMemPoolSetAccess 11020;
    (pool: Handle, list: *const Access, count: usize) |call| pools::set_access(call, pool, list, count);

    c"cuStreamDestroy": cuStreamDestroy 2000, cuStreamDestroy_v2 4000;
    (stream: Handle) |call| streams::destroy(call, stream);

    c"cuStreamBeginCapture": cuStreamBeginCapture 10000, cuStreamBeginCapture_ptsz 10000;
    (stream: Handle) |call| streams::begin_capture(call, stream);

    c"cuStreamBeginCapture": cuStreamBeginCapture_v2 10010, cuStreamBeginCapture_v2_ptsz 10010;
    (stream: Handle, mode: c_uint) |call| streams::begin_capture(call, stream);

    c"cuStreamBeginCaptureToGraph":
    cuStreamBeginCaptureToGraph 12030, cuStreamBeginCaptureToGraph_ptsz 12030;
    (stream: Handle, graph: Handle, after: *const c_void, edges: *const c_void, count: usize, mode: c_uint)
    |call| streams::begin_capture(call, stream);

    c"cuStreamBeginRecaptureToGraph":
    cuStreamBeginRecaptureToGraph 13030, cuStreamBeginRecaptureToGraph_ptsz 13030;
    (stream: Handle, mode: c_uint, graph: Handle, callback: *const c_void, data: *mut c_void)
    |call| streams::begin_capture(call, stream);

    c"cuStreamBeginCaptureToCig": cuStreamBeginCaptureToCig 13010, cuStreamBeginCaptureToCig_ptsz 13010;
    (stream: Handle, parameters: *mut c_void) |call| streams::begin_capture(call, stream);

    c"cuStreamEndCaptureToCig": cuStreamEndCaptureToCig 13010, cuStreamEndCaptureToCig_ptsz 13010;
    (stream: Handle) |call| streams::end_capture(call, stream);

    c"cuStreamEndCapture": cuStreamEndCapture 10000, cuStreamEndCapture_ptsz 10000;
    (stream: Handle, graph: *mut Handle) |call| streams::end_capture(call, stream);

    c"cuGetProcAddress": cuGetProcAddress 11030;
    (name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64)
    |call| replace_found((call.forward)(), name, found);

    c"cuGetProcAddress": cuGetProcAddress_v2 12000;
    (name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64, status: *mut c_void)
    |call| replace_found((call.forward)(), name, found);
}

/// Which version of a function the program has been given is told by asking for ours too. So a later one,
/// with another signature, is left alone. Of versions that share an address, the newest is taken.
///
/// # Safety
/// `code` is that of `cuGetProcAddress` for these arguments.
unsafe fn replace_found(code: Code, name: *const c_char, found: *mut *mut c_void) -> Code {
    // SAFETY: the driver has just read the one, and written the other.
    unsafe {
        if code == SUCCESS && !(*found).is_null() {
            let is_found = |hook: &&Hook| {
                let flags = if hook.real.name.to_str().is_ok_and(is_per_thread) { 2 } else { 1 };
                driver::answer(|it| driver::cuGetProcAddress(name, it, hook.version, flags))
                    == Some(*found)
            };
            let named = HOOKS.iter().filter(|hook| hook.base == CStr::from_ptr(name));
            let mut named = named.filter(|hook| !hook.real.address().is_null());
            *found = named.rfind(is_found).map_or(*found, |hook| hook.ours);
        }
    }
    code
}
