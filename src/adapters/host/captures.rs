//! The graphs that a host captures by itself.

use crate::adapters::graph::GraphMemory;
use crate::allocator::{Pool, Stream};
use crate::driver::CaptureId;
use crate::error::{Error, Result};
use crate::heap::graphs;
use crate::types::GraphId;

/// The graphs that the host captures itself into one pool. They keep their memory until this is
/// dropped and the known streams have run their work.
pub struct Captures {
    pool: Pool,
    /// That of its first capture, which takes over those of the others.
    memory: Option<GraphMemory>,
    open: Option<GraphId>,
    has_several_origins: bool,
}

impl Captures {
    /// None yet.
    pub fn new(pool: Pool) -> Self {
        Self { pool, memory: None, open: None, has_several_origins: false }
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
        let first = || GraphMemory { stream: stream.clone(), graph: Some(graph) };
        self.has_several_origins |= self.memory.get_or_insert_with(first).stream.id != origin;
        self.open = Some(graph);
        Ok(())
    }

    /// The capture with this id, of the body of a conditional node, is part of the open one.
    pub fn nest(&self, id: u64) -> Result<()> {
        let graph = self.open.ok_or(Error::Capture("the pool is in none"))?;
        graphs::nest_capture(&mut self.pool.allocator().lock(), graph, CaptureId(id));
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

    pub(super) fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The stream that its first capture began on.
    pub(super) fn origin(&self) -> Option<&Stream> {
        self.memory.as_ref().map(|it| &it.stream)
    }

    /// Whether all its captures began on this stream.
    pub fn is_only_origin(&self, stream: &Stream) -> bool {
        !self.has_several_origins && self.origin().is_some_and(|it| it.id == stream.id)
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
