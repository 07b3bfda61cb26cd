//! What the C interface needs to serve a host such as PyTorch. None of it is promised.

mod pointers;

pub use self::pointers::Freed;
use super::graph::GraphMemory;
use crate::allocator::{Allocator, Builder, Import, Pool, Stream};
use crate::block::Block;
pub use crate::driver::cuda::is_forked;
use crate::driver::{Device, cuda};
use crate::error::{Error, Result};
use crate::heap::{fast_path, graphs, stream_life};
use crate::snapshot::with_label;
use crate::types::GraphId;

/// How many devices there are. It creates no context.
pub fn device_count() -> Result<usize> {
    Device::count(&*cuda::load()?)
}

/// Fails unless there is such a device. It creates no context.
pub fn require_device(ordinal: usize) -> Result<()> {
    let count = device_count()?;
    if ordinal < count { Ok(()) } else { Err(Error::NoSuchDevice { ordinal, count }) }
}

/// The device whose context is current on this thread, if one is.
pub fn current_device() -> Result<Option<usize>> {
    Ok(cuda::load()?.current_device()?)
}

/// An allocator that passes freed memory to another stream, or unmaps it, only when every stream
/// that it knows has run all that it had at the free.
///
/// Other threads' per-thread streams count only while it knows the legacy stream, which waits for them.
#[derive(Debug)]
pub struct Hosted(Allocator);

impl Hosted {
    /// Builds the allocator.
    pub fn new(settings: Builder) -> Result<Self> {
        let allocator = settings.build()?;
        allocator.lock().use_barriers();
        Ok(Self(allocator))
    }

    /// Whether labels have any effect.
    #[inline]
    pub fn takes_labels(&self) -> bool {
        self.has_history()
    }

    /// [`Allocator::labelled`], with no place in the source: that would be the binding's.
    pub fn labelled<T>(&self, label: String, work: impl FnOnce() -> T) -> T {
        with_label(label, None, work)
    }

    /// Makes the stream's handle safe to destroy. Its blocks stay valid, and its queued work is
    /// waited for like any other.
    ///
    /// # Safety
    /// No more work may be queued on the stream, and nothing be done through `stream`.
    #[allow(unsafe_code)]
    pub unsafe fn forget(&self, stream: &Stream) -> Result<()> {
        let id = stream.id_in(self)?;
        if stream.key.is_default() { Ok(()) } else { stream_life::forget(&mut self.lock(), id) }
    }

    /// Frees a block that the streams of other devices use too. It is handed back if one of those
    /// can't be fenced now.
    pub fn free_after<'a>(
        &self,
        block: Block,
        others: impl Iterator<Item = &'a Self>,
    ) -> Result<(), Block> {
        let fences = others.map(|other| other.lock().fence_everything().ok().flatten());
        match fences.collect::<Option<Vec<_>>>().filter(|_| self.owns(&block)) {
            None => return Err(block),
            Some(_) if block.is_empty() => {}
            Some(fences) => fast_path::free_after(&mut self.lock(), block.id(), fences),
        }
        Ok(())
    }

    /// Makes another device's import outlast the work that this one's known streams have now.
    pub fn outlast(&self, import: &mut Import) -> Result<()> {
        let fence = self.lock().fence_everything()?;
        import.fences.push(fence.ok_or(Error::Capture("another device may be using the import"))?);
        Ok(())
    }

    /// Waits for the work of every stream, known or not. It says no instead if it sees a capture,
    /// which that would break.
    pub fn wait_for_device(&self) -> Result<bool> {
        self.0.wait_for_device()
    }

    /// [`Pool::sleep`], after the known streams of `others`.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], but that those streams may have work on the pool.
    #[allow(unsafe_code)]
    pub unsafe fn sleep<'a>(
        pool: &Pool,
        saves: bool,
        mut others: impl Iterator<Item = &'a Self>,
    ) -> Result<()> {
        pool.fall_asleep(saves, || {
            others.try_for_each(|other| {
                let fence = other.lock().fence_everything()?;
                Ok(fence.ok_or_else(Error::sleep_in_capture)?.wait()?)
            })
        })
    }
}

impl std::ops::Deref for Hosted {
    type Target = Allocator;

    #[inline]
    fn deref(&self) -> &Allocator {
        &self.0
    }
}

/// The graphs that the host captures itself into one pool. They keep their memory until this is
/// dropped and the known streams have run their work.
pub struct Captures {
    pool: Pool,
    /// That of its first capture, which takes over those of the others.
    memory: Option<GraphMemory>,
    open: Option<GraphId>,
}

impl Captures {
    /// None yet.
    pub fn new(pool: Pool) -> Self {
        Self { pool, memory: None, open: None }
    }

    /// The pool's [number in snapshots](crate::Segment::pool).
    pub fn number(&self) -> u32 {
        self.pool.id().0
    }

    /// Whether there has been one.
    pub fn has_begun(&self) -> bool {
        self.memory.is_some()
    }

    /// The next capture on `stream` will allocate from the pool.
    pub fn begin(&mut self, stream: &Stream) -> Result<()> {
        let allocator = self.pool.allocator();
        let origin = stream.id_here(allocator)?;
        stream.require_capturable()?;
        let _no_wait = allocator.between_device_waits();
        let graph = graphs::open_capture(&mut *allocator.executor()?, origin, self.pool.id())?;
        self.memory
            .get_or_insert_with(|| GraphMemory { stream: stream.clone(), graph: Some(graph) });
        self.open = Some(graph);
        Ok(())
    }

    /// That capture has ended or failed, or will not begin.
    pub fn end(&mut self) -> Result<()> {
        let graph = self.open.take().ok_or(Error::Capture("the pool is in none"))?;
        let mut executor = self.pool.allocator().heap().executor();
        graphs::hold_reachable_blocks(&mut executor);
        graphs::close_capture(&mut executor, graph);
        if let Some(first) = self.first().filter(|&first| first != graph) {
            graphs::merge_graph(&mut executor, graph, first);
        }
        Ok(())
    }

    fn first(&self) -> Option<GraphId> {
        self.memory.as_ref()?.graph
    }
}

impl Drop for Captures {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
