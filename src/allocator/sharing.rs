//! Sharing blocks with other processes.

use std::fmt;
use std::ops::Range;

use super::{Allocator, Stream};
use crate::block::Block;
use crate::description::Description;
use crate::driver::cuda::require_parent;
use crate::driver::{BorrowedDescriptor, Descriptor, RawChunk};
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::heap::slow_path::sharing;
use crate::streams::Fence;
use crate::sync::Guard;
use crate::types::BlockId;
use crate::units::Address;

/// A block on its way to other processes, which [import](Allocator::import) it.
/// [`Allocator::export`] has an example.
///
/// While this lives, the block's memory is not moved, reused or put to sleep, even once the block
/// has been freed. So keep it until the importers have finished, or have died.
#[derive(Debug)]
#[must_use = "the memory can be reused as soon as this and the block have gone"]
pub struct Export {
    description: String,
    descriptors: Vec<Descriptor>,
    _hold: ExportHold,
}

/// An export whose descriptors are made on demand, so that few need be open at once.
#[derive(Debug)]
pub(crate) struct ExportHold {
    allocator: Allocator,
    block: BlockId,
    pub description: Description,
    chunks: Vec<RawChunk>,
}

/// Another process's chunks on their way to an [`Import`], so that few descriptors need be open at
/// once.
pub(crate) struct ImportedChunks<'a> {
    allocator: &'a Allocator,
    chunks: Vec<RawChunk>,
}

/// Another process's block, mapped here. It stays valid if that process dies.
///
/// After it is dropped, it is unmapped once its stream, and every other that still has a
/// [`Stream`], has run the work that it had then: at once, or else at a later growth or trim. A peer's work on it must have run, and
/// no graph keeps it.
pub struct Import {
    stream: Stream,
    start: Address,
    offset: usize,
    len: usize,
    /// Behind other devices' work on it.
    pub(crate) fences: Vec<Fence>,
}

impl Allocator {
    /// Exports a block of an [exportable](super::PoolBuilder::exportable) pool, or any block that was
    /// allocated under the [setting](super::Builder::exportable) of that name.
    ///
    /// An importer can read and write the whole of the block's chunks, and so whatever else lies
    /// in them. Nothing orders its work with this process's: finish the block's stream
    /// before it starts.
    ///
    /// ```no_run
    /// # let (allocator, theirs) = (cuvmm::Allocator::new(0)?, cuvmm::Allocator::new(0)?);
    /// let pool = allocator.pool("shared").exportable(true).build()?;
    /// let block = pool.allocate(1 << 30, &allocator.default_stream())?;
    /// let export = allocator.export(&block)?;
    ///
    /// // In another process, which has been sent the two:
    /// let import = theirs.import(export.description(), &export.descriptors(), &theirs.default_stream())?;
    /// println!("{} bytes at {:#x}", import.len(), import.address());
    /// # Ok::<(), cuvmm::Error>(())
    /// ```
    pub fn export(&self, block: &Block) -> Result<Export> {
        if !self.owns(block) {
            return Err(Error::NotExportable("it belongs to another allocator"));
        }
        if block.is_empty() {
            return Err(Error::NotExportable("it is empty"));
        }
        require_parent()?;
        self.hold_for_export(self.lock(), block.id())?.into_export()
    }

    pub(crate) fn hold_for_export(
        &self,
        mut heap: Guard<'_, Heap>,
        block: BlockId,
    ) -> Result<ExportHold> {
        self.0.kind.require_vmm("exporting")?;
        let (description, chunks) = sharing::begin_export(&mut heap, block, self.0.device.uuid()?)?;
        Ok(ExportHold { allocator: self.clone(), block, description, chunks })
    }

    /// Maps an [`Export`] of this device, for work on `stream`. The descriptors must be in the order
    /// that they were exported in, and can be closed afterwards.
    ///
    /// It counts towards no limit, and observers don't hear of it. Peers can use it.
    pub fn import(
        &self,
        description: &str,
        descriptors: &[BorrowedDescriptor<'_>],
        stream: &Stream,
    ) -> Result<Import> {
        stream.id_in(self)?;
        let (described, mut chunks) = (description.parse()?, ImportedChunks::new(self));
        chunks.check(&described, descriptors.len())?;
        chunks.add(descriptors)?;
        chunks.map(&described, stream)
    }
}

impl ExportHold {
    /// For the chunks at these places, as far as it has them.
    pub fn descriptors(&self, places: Range<usize>) -> Result<Vec<Descriptor>> {
        let chunks = self.chunks.iter().take(places.end).skip(places.start);
        let device = self.allocator.open_device();
        Ok(device.call(|driver| chunks.map(|&chunk| driver.export_chunk(chunk)).collect())?)
    }

    pub fn into_export(self) -> Result<Export> {
        let descriptors = self.descriptors(0..self.chunks.len())?;
        Ok(Export { description: self.description.to_string(), descriptors, _hold: self })
    }
}

impl Drop for ExportHold {
    fn drop(&mut self) {
        if let Some(mut heap) = self.allocator.lock_for_drop() {
            sharing::end_export(&mut heap, self.block);
        }
    }
}

impl<'a> ImportedChunks<'a> {
    pub fn new(allocator: &'a Allocator) -> Self {
        Self { allocator, chunks: Vec::new() }
    }

    /// Opens the next chunks.
    pub fn add(&mut self, descriptors: &[BorrowedDescriptor<'_>]) -> Result<()> {
        let chunks = &mut self.chunks;
        self.allocator.executor()?.unlocked(|backing| backing.open_imported(descriptors, chunks))
    }

    /// `stream` is the allocator's.
    pub fn map(self, described: &Description, stream: &Stream) -> Result<Import> {
        let &Description { offset, len, .. } = described;
        let start =
            self.allocator.executor()?.unlocked(|it| it.map_import(described, &self.chunks))?;
        Ok(Import { stream: stream.clone(), start, offset, len, fences: Vec::new() })
    }

    fn check(&self, described: &Description, count: usize) -> Result<()> {
        self.allocator.executor()?.unlocked(|it| it.check_import(described, count).map(drop))
    }
}

/// A mapping keeps its chunk alive, so the handles can go.
impl Drop for ImportedChunks<'_> {
    fn drop(&mut self) {
        if let Some(mut executor) = self.allocator.executor_for_drop() {
            executor.unlocked(|backing| backing.close_imported(&self.chunks));
        }
    }
}

impl Export {
    /// One line of text, which later versions of cuvmm can import too.
    pub fn description(&self) -> &str {
        &self.description
    }

    /// A file descriptor for each of the block's chunks. They are closed on `exec`, and when this
    /// is dropped. Send them over a Unix socket with `SCM_RIGHTS`, or let a child inherit copies.
    pub fn descriptors(&self) -> Vec<BorrowedDescriptor<'_>> {
        #[cfg(not(windows))]
        let borrow = std::os::fd::AsFd::as_fd;
        #[cfg(windows)]
        let borrow = std::os::windows::io::AsHandle::as_handle;
        self.descriptors.iter().map(borrow).collect()
    }
}

#[allow(clippy::len_without_is_empty)]
impl Import {
    /// The block's `CUdeviceptr` in this process.
    pub fn address(&self) -> u64 {
        (self.start + self.offset).0
    }

    /// The bytes that the exporter asked for, which are never 0.
    pub fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn device(&self) -> usize {
        self.stream.allocator.device()
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let Some(mut executor) = self.stream.allocator.executor_for_drop() {
            sharing::close_import(
                &mut executor,
                self.start,
                self.stream.id,
                std::mem::take(&mut self.fences),
            );
        }
    }
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.start + self.offset;
        f.debug_struct("Import").field("address", &address).field("len", &self.len).finish()
    }
}
