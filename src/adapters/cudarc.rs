//! cudarc's streams, and raw ones.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{CUresult, CUstream};

use crate::allocator::{Allocator, Register, Stream, StreamSource};
use crate::driver::{RawContext, RawStream};
use crate::error::{DriverError, Error, Result};
use crate::streams::StreamOwner;

impl StreamSource for Arc<CudaStream> {}

impl Register for Arc<CudaStream> {
    fn register(&self, allocator: &Allocator) -> Result<Stream> {
        // A default stream's handle is the same on every device, so the handle alone won't tell.
        if !allocator.open_device().owns(RawContext(self.context().cu_ctx() as usize)) {
            return Err(Error::foreign_stream());
        }
        allocator
            .register(RawStream(self.cu_stream() as usize), Some(StreamOwner::new(self.clone())))
    }
}

#[allow(unsafe_code)]
impl Allocator {
    /// Like [`stream`](Self::stream), for a handle that something other than cudarc owns.
    ///
    /// Null is the legacy default stream.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream. Until the result and its clones have been dropped, the
    /// allocator may pass the handle to the driver, from any thread. So it may while the stream has
    /// live blocks or is in a [capture](Self::capture), and must not be destroyed before then.
    /// Dropping the last clone also ends what [`record_stream`](Self::record_stream) and a
    /// [workspace](Self::cublas_workspace) promise for work that is queued later. If the stream
    /// is then in a capture that this allocator did not begin, what it has cached is lost for good.
    pub unsafe fn raw_stream(&self, stream: CUstream) -> Result<Stream> {
        self.register(RawStream(stream as usize), None)
    }
}

/// So that `?` works in functions that return cudarc's error. That has only a code, so the text is lost.
impl From<Error> for cudarc::driver::DriverError {
    fn from(error: Error) -> Self {
        use CUresult::*;
        // A number that the bindings don't know would be no value of the enum.
        const KNOWN: [CUresult; 16] = [
            CUDA_ERROR_INVALID_VALUE,
            CUDA_ERROR_OUT_OF_MEMORY,
            CUDA_ERROR_NOT_INITIALIZED,
            CUDA_ERROR_DEINITIALIZED,
            CUDA_ERROR_INVALID_CONTEXT,
            CUDA_ERROR_NOT_MAPPED,
            CUDA_ERROR_ECC_UNCORRECTABLE,
            CUDA_ERROR_INVALID_HANDLE,
            CUDA_ERROR_ILLEGAL_ADDRESS,
            CUDA_ERROR_ASSERT,
            CUDA_ERROR_MISALIGNED_ADDRESS,
            CUDA_ERROR_LAUNCH_FAILED,
            CUDA_ERROR_NOT_SUPPORTED,
            CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        ];
        Self(match error {
            Error::Driver(DriverError { code, .. }) => {
                KNOWN.into_iter().find(|&it| it as u32 == code).unwrap_or(CUDA_ERROR_UNKNOWN)
            }
            Error::OutOfMemory(_) => CUDA_ERROR_OUT_OF_MEMORY,
            Error::NoDriver(_) | Error::Forked => CUDA_ERROR_NOT_INITIALIZED,
            Error::StubDriver => CUDA_ERROR_STUB_LIBRARY,
            Error::NoDevice => CUDA_ERROR_NO_DEVICE,
            Error::NoSuchDevice { .. } => CUDA_ERROR_INVALID_DEVICE,
            Error::UnreachablePeer { .. } => CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
            Error::Unsupported(_) | Error::VmmUnavailable(_) => CUDA_ERROR_NOT_SUPPORTED,
            Error::Capture(_) => CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            Error::Asleep(_) | Error::Unmapped(_) => CUDA_ERROR_NOT_MAPPED,
            Error::Cublas { .. } | Error::Observer(_) => CUDA_ERROR_UNKNOWN,
            _ => CUDA_ERROR_INVALID_VALUE,
        })
    }
}

/// Names the call behind one of cudarc's errors.
pub(super) fn failure(call: &'static str) -> impl Fn(cudarc::driver::DriverError) -> DriverError {
    move |error| DriverError { call, code: error.0 as u32 }
}
