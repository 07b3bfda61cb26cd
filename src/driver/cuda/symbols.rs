//! Finds the driver's library and its functions.
//!
//! The types are cudarc's, and the function pointers are our own. cudarc's wrappers panic on a
//! missing library or symbol, and return a Rust enum, for which a code from a newer driver would
//! be undefined behaviour.

use std::error::Error as _;
use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdeviceptr, CUevent, CUgraph, CUgraphExec, CUgraphNode, CUmemAccessDesc,
    CUmemGenericAllocationHandle, CUstream,
};
use libloading::Library;

use super::chunks::ChunkProperties;
use crate::driver::Outcome;
use crate::error::{DriverError, Error, Result, code};

/// In cudarc's order, so that both crates load the same file.
pub(super) const LIBRARY_NAMES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };

/// Declares a method for each function, which turns its absence or its code into an error.
macro_rules! functions {
    ($($name:ident $(as $symbol:literal)? ($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Symbols {
            $($name: Option<unsafe extern "system" fn($($type),*) -> c_uint>,)*
        }

        #[allow(non_snake_case)]
        #[cfg_attr(any(windows, not(feature = "cli")), allow(dead_code))]
        impl Symbols {
            fn find(library: &'static Library) -> Self {
                Self {$($name: {
                    let symbol = [$($symbol,)? stringify!($name)][0];
                    // SAFETY: the signature is the one in `cuda.h`, and the library stays loaded.
                    unsafe { library.get(symbol) }.ok().map(|function| *function)
                },)*}
            }

            pub fn has(&self, name: &str) -> bool {
                $((name == stringify!($name) && self.$name.is_some()))||*
            }

            $(
                /// # Safety
                /// The arguments must meet the function's terms in `cuda.h`.
                #[inline]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                    if super::is_forked() {
                        return Err(DriverError { call: stringify!($name), code: code::NOT_INITIALIZED });
                    }
                    // SAFETY: passed on to the caller.
                    let returned = self.$name.map(|function| unsafe { function($($argument),*) });
                    match returned.unwrap_or(code::NOT_FOUND) {
                        0 => Ok(()),
                        code => Err(DriverError { call: stringify!($name), code }),
                    }
                }
            )*
        }
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    cuDeviceGetUuid(uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);

    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease(device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent as "cuCtxPushCurrent_v2" (context: CUcontext);
    cuCtxPopCurrent as "cuCtxPopCurrent_v2" (context: *mut CUcontext);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxSynchronize();
    cuCtxGetDevice(device: *mut CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, owner: CUdevice);
    cuCtxEnablePeerAccess(owner: CUcontext, flags: c_uint);
    cuMemGetInfo as "cuMemGetInfo_v2" (free: *mut usize, total: *mut usize);

    cuMemGetAllocationGranularity(bytes: *mut usize, of: *const ChunkProperties, kind: c_uint);
    cuMemAddressReserve(
        start: *mut CUdeviceptr, len: usize, align: usize, hint: CUdeviceptr, flags: c_ulonglong
    );
    cuMemAddressFree(start: CUdeviceptr, len: usize);
    cuMemCreate(
        chunk: *mut CUmemGenericAllocationHandle, len: usize,
        properties: *const ChunkProperties, flags: c_ulonglong
    );
    cuMemRelease(chunk: CUmemGenericAllocationHandle);
    cuMemExportToShareableHandle(
        shareable: *mut c_void, chunk: CUmemGenericAllocationHandle, kind: c_uint, flags: c_ulonglong
    );
    cuMemImportFromShareableHandle(
        chunk: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, kind: c_uint
    );
    cuMemMap(
        start: CUdeviceptr, len: usize, offset: usize,
        chunk: CUmemGenericAllocationHandle, flags: c_ulonglong
    );
    cuMemSetAccess(start: CUdeviceptr, len: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemUnmap(start: CUdeviceptr, len: usize);

    cuMemAlloc as "cuMemAlloc_v2" (base: *mut CUdeviceptr, len: usize);
    cuMemFree as "cuMemFree_v2" (base: CUdeviceptr);

    cuMemHostAlloc(base: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(base: *mut c_void);
    cuMemcpyDtoHAsync as "cuMemcpyDtoHAsync_v2" (
        to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream
    );
    cuMemcpyHtoDAsync as "cuMemcpyHtoDAsync_v2" (
        to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream
    );
    cuMemcpyDtoDAsync as "cuMemcpyDtoDAsync_v2" (
        to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream
    );

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy as "cuStreamDestroy_v2" (stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy as "cuEventDestroy_v2" (event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    // The first version, which every later driver has too.
    cuStreamGetCaptureInfo(stream: CUstream, status: *mut c_uint, id: *mut u64);
    cuStreamBeginCapture as "cuStreamBeginCapture_v2" (stream: CUstream, mode: c_uint);
    cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    cuGraphDestroy(graph: CUgraph);
    cuGraphInstantiate(
        executable: *mut CUgraphExec, graph: CUgraph,
        culprit: *mut CUgraphNode, log: *mut c_char, log_len: usize
    );
    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: c_ulonglong);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
}

impl Symbols {
    /// Loads the first of `names` that opens. It is never unloaded: the driver has threads.
    pub fn load(names: &[&str]) -> Result<Self> {
        let mut complaints = Vec::new();
        for &name in names {
            // SAFETY: loading runs the library's initialisers, as in any CUDA program.
            match unsafe { Library::new(name) } {
                Ok(library) => return Ok(Self::find(Box::leak(Box::new(library)))),
                Err(error) => {
                    complaints.push(error.source().map_or(error.to_string(), ToString::to_string));
                }
            }
        }
        Err(Error::NoDriver(complaints.join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_absent_library_is_an_error_that_names_it() {
        let Err(error) = Symbols::load(&["libcuvmm-absent.so"]) else { panic!("it loaded") };
        assert!(matches!(error, Error::NoDriver(_)));
        assert!(error.to_string().contains("libcuvmm-absent.so"), "{error}");
    }

    #[test]
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    fn an_absent_symbol_is_an_error_that_names_it() {
        let symbols = Symbols::load(&["libc.so.6"]).unwrap();
        assert!(!symbols.has("cuInit"));
        // SAFETY: the call takes no pointer.
        let outcome = unsafe { symbols.cuInit(0) };
        assert_eq!(outcome, Err(DriverError { call: "cuInit", code: code::NOT_FOUND }));
    }
}
