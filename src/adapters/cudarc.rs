//! cudarc's streams, and raw ones.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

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

/// Names the call behind one of cudarc's errors.
pub(super) fn failure(call: &'static str) -> impl Fn(cudarc::driver::DriverError) -> DriverError {
    move |error| DriverError { call, code: error.0 as u32 }
}
