//! cudarc's cuBLAS handle, kept together with its workspaces (feature `cublas`).

#![allow(unsafe_code)]

use std::ops::Deref;

use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::{CudaBlas, sys};

use super::Workspace;
use crate::adapters::StreamAllocator;
use crate::adapters::cudarc::failure;
use crate::error::{Error, Result};
use crate::tables::CublasHandle;

/// A `CudaBlas` whose workspaces come from the allocator (feature `cublas`). It derefs to that.
///
/// It has one workspace for each stream that it has been set to, and releases them when dropped. On
/// the per-thread default stream, it must be used only by the thread that set that.
///
/// ```no_run
/// use cudarc::cublas::CudaBlas;
/// use cudarc::driver::CudaContext;
/// use cuvmm::{Allocator, Blas};
///
/// let allocator = Allocator::new(0)?;
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let memory = allocator.on(&stream)?;
/// let blas = Blas::new(CudaBlas::new(stream)?, &memory)?;
/// assert!(allocator.stats().workspace_bytes.current > 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Blas {
    blas: CudaBlas,
    memory: StreamAllocator,
}

impl Blas {
    /// Sets a handle to `memory`'s stream, with a workspace. It must be of the same device.
    pub fn new(blas: CudaBlas, memory: &StreamAllocator) -> Result<Self> {
        let mut this = Self { blas, memory: memory.clone() };
        this.set_stream(memory)?;
        Ok(this)
    }

    /// Moves to a stream of the same allocator, and sets the workspace for it.
    ///
    /// If there is no memory for that, the handle stays as it was.
    pub fn set_stream(&mut self, memory: &StreamAllocator) -> Result<()> {
        let handle = *self.blas.handle();
        let Workspace { address, bytes } =
            self.memory.allocator().workspace(self.key(), memory.stream())?;
        let stream = memory.cuda_stream();
        stream.context().bind_to_thread().map_err(failure("cuCtxSetCurrent"))?;
        self.memory = memory.clone();
        // SAFETY: cudarc's concern is work on two streams sharing memory. Each has its own
        // workspace, and operands are ordered by whoever hands out their addresses.
        unsafe { self.blas.set_stream(stream.clone()) }.map_err(refusal("cublasSetStream"))?;
        // SAFETY: the handle is live, and the workspace stays until the handle has let go of it.
        unsafe { sys::cublasSetWorkspace_v2(handle, address as _, bytes) }
            .result()
            .map_err(refusal("cublasSetWorkspace"))
    }

    /// Frees the workspaces of every stream, and says how many bytes that was. Graphs keep theirs.
    ///
    /// cuBLAS then uses memory of its own, until the next [`set_stream`](Self::set_stream).
    pub fn release_workspaces(&mut self) -> Result<usize> {
        let (handle, stream) = (*self.blas.handle(), self.memory.cuda_stream().cu_stream());
        // SAFETY: both are live, and the stream is the one that the handle has.
        unsafe { result::set_stream(handle, stream as _) }.map_err(refusal("cublasSetStream"))?;
        Ok(self.memory.allocator().release_workspaces(self.key()))
    }

    fn key(&self) -> CublasHandle {
        CublasHandle::Wrapped(self.blas.handle().addr())
    }
}

impl Deref for Blas {
    type Target = CudaBlas;

    fn deref(&self) -> &CudaBlas {
        &self.blas
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        self.memory.allocator().release_workspaces(self.key());
    }
}

fn refusal(call: &'static str) -> impl Fn(CublasError) -> Error {
    move |error| Error::Cublas { call, status: error.0 as u32 }
}
