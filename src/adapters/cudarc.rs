//! cudarc's streams, and raw ones.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use crate::allocator::{Allocator, Register, Stream, StreamSource};
use crate::driver::{RawContext, RawStream};
use crate::error::{Error, Result};

impl StreamSource for Arc<CudaStream> {}

impl Register for Arc<CudaStream> {
    fn register(&self, allocator: &Allocator) -> Result<Stream> {
        // A default stream's handle is the same on every device, so the handle alone won't tell.
        if !allocator.open_device().owns(RawContext(self.context().cu_ctx() as usize)) {
            return Err(Error::foreign_stream());
        }
        allocator.register(RawStream(self.cu_stream() as usize), Some(Box::new(self.clone())))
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
    /// `stream` must be a live stream. It must not be destroyed before the result and its clones
    /// have been dropped, and either their blocks have been freed or the allocator has been dropped.
    /// Until then the allocator may pass the handle to the driver, from any thread.
    pub unsafe fn raw_stream(&self, stream: CUstream) -> Result<Stream> {
        self.register(RawStream(stream as usize), None)
    }
}
