//! Workspaces for cuBLAS, which would otherwise put an allocation into every graph.

#[cfg(feature = "cublas")]
mod handle;
mod size;

use std::env;

#[cfg(feature = "cublas")]
pub use self::handle::Blas;
use crate::allocator::{Allocator, Stream};
use crate::error::{Result, warn};
use crate::heap::fast_path::Purpose;
use crate::heap::{captured, stream_life};
use crate::tables::CublasHandle;
use crate::types::PoolId;
use crate::units::{BLOCK_ALIGN, Readable};

/// The arguments for `cublasSetWorkspace`, from [`Allocator::cublas_workspace`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Workspace {
    /// A `CUdeviceptr`, or 0 for no workspace.
    pub address: u64,
    /// Its size.
    pub bytes: usize,
}

impl Allocator {
    /// The workspace for a `cublasHandle_t` on a stream, allocated at the first call for the pair.
    ///
    /// Pass it to `cublasSetWorkspace` after each `cublasSetStream`, which resets it. The handle
    /// is only a key here. With cudarc's `CudaBlas`, the feature `cublas` does all this for you.
    ///
    /// It stays until it is [released](Self::release_cublas_workspaces) or the stream is gone, and
    /// then for as long as a graph that was [captured](Self::capture) on the stream lives. Its size
    /// is that of `CUBLAS_WORKSPACE_CONFIG` at the allocator's first call, or else 32 MiB from
    /// compute capability 9.0 on and 4 MiB before.
    ///
    /// A thread that joins another's capture with its per-thread stream must call this again there.
    pub fn cublas_workspace<H>(&self, handle: *mut H, stream: &Stream) -> Result<Workspace> {
        self.workspace(CublasHandle::Raw(handle.addr()), stream)
    }

    /// Frees the workspaces that [`cublas_workspace`](Self::cublas_workspace) gave for a handle,
    /// after the work that is queued, and says how many bytes that was.
    ///
    /// The handle must get another workspace or another stream before it is used again.
    pub fn release_cublas_workspaces<H>(&self, handle: *mut H) -> usize {
        self.release_workspaces(CublasHandle::Raw(handle.addr()))
    }

    fn workspace(&self, handle: CublasHandle, stream: &Stream) -> Result<Workspace> {
        let bytes = self.workspace_size()?;
        let Some(request) = self.request(bytes, BLOCK_ALIGN, stream, PoolId::GENERAL)? else {
            return Ok(Workspace::default());
        };
        if let Some(capture) = self.open_device().capture_id(stream.key.raw)? {
            captured::join(&mut self.lock(), request.stream, capture)?;
        }
        let block = self.serve(request, Purpose::Workspace(handle))?;
        Ok(Workspace { address: block.address.0, bytes })
    }

    fn release_workspaces(&self, handle: CublasHandle) -> usize {
        self.lock_for_drop()
            .map_or(0, |mut heap| stream_life::release_workspaces(&mut heap, handle))
    }

    fn workspace_size(&self) -> Result<usize> {
        if let Some(&bytes) = self.workspace_bytes().get() {
            return Ok(bytes);
        }
        let text = env::var_os(size::VARIABLE).unwrap_or_default();
        let (text, default) = (text.to_string_lossy(), self.open_device().compute_major()?);
        let (parsed, default) = (size::parse(&text)?, size::default_bytes(default));
        Ok(*self.workspace_bytes().get_or_init(|| {
            if parsed.is_none() && !text.trim().is_empty() {
                warn(&format!(
                    "{} is {text:?}, not one or more :SIZE:COUNT such as :4096:8; using the default \
                     of {}",
                    size::VARIABLE,
                    Readable(default),
                ));
            }
            parsed.unwrap_or(default)
        }))
    }
}
