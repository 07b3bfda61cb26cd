//! Workspaces for cuBLAS, which would otherwise put an allocation into every graph.

#[cfg(feature = "cublas")]
mod handle;
mod size;

use std::env;

#[cfg(feature = "cublas")]
pub use self::handle::Blas;
use crate::allocator::{Allocator, Stream};
use crate::error::{Result, warn};
use crate::pools::Handle;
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
        self.workspace(Handle::Raw(handle.addr()), stream)
    }

    /// Frees the workspaces that [`cublas_workspace`](Self::cublas_workspace) gave for a handle,
    /// after the work that is queued, and says how many bytes that was.
    ///
    /// The handle must get another workspace or another stream before it is used again.
    pub fn release_cublas_workspaces<H>(&self, handle: *mut H) -> usize {
        self.release_workspaces(Handle::Raw(handle.addr()))
    }

    fn workspace(&self, handle: Handle, stream: &Stream) -> Result<Workspace> {
        let bytes = self.workspace_size()?;
        let Some(request) = self.request(bytes, BLOCK_ALIGN, stream)? else {
            return Ok(Workspace::default());
        };
        if let Some(capture) = self.open_device().capture_id(stream.key.raw)? {
            self.lock().join_capture(request.stream, capture)?;
        }
        let grant = self.persist(|pools| pools.workspace(handle, request))?;
        Ok(Workspace { address: grant.address.0, bytes })
    }

    fn release_workspaces(&self, handle: Handle) -> usize {
        self.lock_to_release().map_or(0, |mut pools| pools.release_workspaces(|it, _| it == handle))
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
