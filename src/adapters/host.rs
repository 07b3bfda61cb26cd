//! What the C interface needs to serve a host such as PyTorch. None of it is promised.

use super::graph::Lease;
use crate::allocator::{Allocator, Builder, Stream};
use crate::block::Block;
use crate::driver::{Device, cuda};
use crate::error::{Error, Result};
use crate::pools::GraphId;

/// How many devices there are. It creates no context.
pub fn device_count() -> Result<usize> {
    Device::count(&*cuda::load()?)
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
        allocator.lock().fence_all_streams();
        Ok(Self(allocator))
    }

    /// Makes the stream's handle safe to destroy. Its blocks stay valid, and its queued work is
    /// waited for like any other. Nothing may be done through `stream` afterwards.
    pub fn forget(&self, stream: &Stream) -> Result<()> {
        let id = stream.id_in(self)?;
        if stream.key.is_default() { Ok(()) } else { self.lock().forget_stream(id) }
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
            Some(fences) => self.lock().free_after(block.id(), fences),
        }
        Ok(())
    }

    /// Waits for the work of every stream, known or not. It says no instead if it knows of a
    /// capture, which that would break. None may begin meanwhile.
    pub fn wait_for_device(&self) -> Result<bool> {
        if self.lock().fence_everything()?.is_none() {
            return Ok(false);
        }
        self.open_device().call(|driver| driver.wait_for_context())?;
        Ok(true)
    }

    /// A pool for the graphs that the host captures itself.
    pub fn graph_pool(&self) -> GraphPool {
        GraphPool { allocator: self.0.clone(), lease: None, open: None }
    }
}

impl std::ops::Deref for Hosted {
    type Target = Allocator;

    fn deref(&self) -> &Allocator {
        &self.0
    }
}

/// Keeps the memory of its graphs until it is dropped and the known streams have run their work.
pub struct GraphPool {
    allocator: Allocator,
    /// That of its first capture, which takes over those of the others.
    lease: Option<Lease>,
    open: Option<GraphId>,
}

impl GraphPool {
    /// The next capture on `stream` will allocate from this pool.
    pub fn begin(&mut self, stream: &Stream) -> Result<()> {
        let origin = stream.id_here(&self.allocator)?;
        if self.open.is_some() {
            return Err(Error::Capture("the pool is already in one"));
        }
        stream.require_capturable()?;
        let (graph, _) = self.allocator.lock().open_capture(origin, self.first(), || Ok(None))?;
        self.lease.get_or_insert_with(|| Lease { stream: stream.clone(), graph: Some(graph) });
        self.open = Some(graph);
        Ok(())
    }

    /// That capture has ended or failed, or will not begin.
    pub fn end(&mut self) -> Result<()> {
        let graph = self.open.take().ok_or(Error::Capture("the pool is in none"))?;
        let mut pools = self.allocator.lock();
        pools.close_capture(graph, || ());
        if let Some(first) = self.first().filter(|&first| first != graph) {
            pools.merge_graph(graph, first);
        }
        Ok(())
    }

    /// Its [number in snapshots](crate::Segment::pool), from the first capture on.
    pub fn number(&self) -> Option<u32> {
        self.allocator.lock().pool_number(self.first()?)
    }

    fn first(&self) -> Option<GraphId> {
        self.lease.as_ref()?.graph
    }
}

impl Drop for GraphPool {
    fn drop(&mut self) {
        let _ = self.end();
    }
}
