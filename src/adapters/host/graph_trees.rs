//! What PyTorch does with a pool of graphs between its captures: it allocates there, and takes it back
//! to a checkpoint.

use super::captures::Captures;
use super::hosted::Hosted;
use crate::allocator::{Pool, Stream};
use crate::driver::cuda::require_parent;
use crate::driver::{CaptureId, RawStream};
use crate::error::{Error, Result};
use crate::heap::captured;
use crate::heap::fast_path::{self, Purpose};
use crate::heap::graph_memory::{self, Placed};
use crate::streams::{Fence, StreamKey};
use crate::types::{Allocation, PoolId, PoolPart, Request};
use crate::units::{BLOCK_ALIGN, Span};

/// A live block of a pool.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolBlock {
    /// Its start.
    pub address: u64,
    /// Its bytes.
    pub size: usize,
    /// Those that were asked for.
    pub requested: usize,
    /// The handle of its stream.
    pub stream: u64,
}

/// The pools and graphs are this allocator's.
impl Hosted {
    /// Allocates from a pool that may have graphs, and gives the address. In a capture into another
    /// pool, the block is held for that graph.
    ///
    /// `is_origin` is [`Captures::is_only_origin`]. Outside a capture, such a stream allocates from the
    /// graphs' own memory, as under PyTorch's allocator, which puts a graph's inputs there. The block is
    /// lost at their next launch. Before that memory grows, this waits for what has been freed in it.
    pub fn allocate_in(
        &self,
        pool: &Pool,
        bytes: usize,
        stream: &Stream,
        is_origin: bool,
    ) -> Result<u64> {
        self.listed(|| {
            let Some(request) = self.request(bytes, BLOCK_ALIGN, stream, pool.id())? else {
                return pool.allocate(bytes, stream);
            };
            let new = match self.open_device().capture_id(stream.key.raw)? {
                Some(capture) => self.allocate_apart(request, pool.id(), capture)?,
                None if is_origin => Some(self.allocate_between_captures(request, pool.id())?),
                None => None,
            };
            new.map_or_else(|| pool.allocate(bytes, stream), |new| Ok(self.block(new, bytes)))
        })
    }

    /// The live blocks in the memory of the graphs.
    pub fn checkpoint(&self, graphs: &Captures) -> Vec<PoolBlock> {
        self.blocks_in(graphs.pool().id().captured())
    }

    /// The other live blocks of their pool.
    pub fn blocks_beside(&self, graphs: &Captures) -> Vec<PoolBlock> {
        self.blocks_in(graphs.pool().id().ordinary())
    }

    /// Makes the blocks of a [checkpoint](Self::checkpoint) live again, in place of those that are
    /// live in the graphs' memory now, whose addresses it gives. It waits for the known streams.
    /// After a failure nothing has changed.
    pub fn restore(&self, graphs: &Captures, checkpoint: &[PoolBlock]) -> Result<Vec<u64>> {
        require_parent()?;
        let fence = self.lock().fence_everything()?;
        fence.ok_or(Error::Capture("no pool can go back to a checkpoint during one"))?.wait()?;
        self.with_current_label(|| {
            // No fence is acted upon while another thread has the executor.
            let mut heap = self.executor()?;
            graph_memory::collect(&mut heap)?;
            let mut wanted = Vec::new();
            for &PoolBlock { address, size, requested, stream } in checkpoint {
                let own = heap.find_stream(StreamKey::here(RawStream(stream as usize)));
                let found =
                    Span::checked(address, size).zip(own.or(graphs.origin().map(|it| it.id)));
                let foreign = || Error::pool(graphs.pool().name(), "has had no such checkpoint");
                let (span, stream) = found.ok_or_else(foreign)?;
                wanted.push(Placed { span, requested, stream });
            }
            let ended = graph_memory::restore(&mut heap, graphs.pool().id(), wanted)?;
            Ok(ended.into_iter().map(|it| it.0).collect())
        })
    }

    fn blocks_in(&self, part: PoolPart) -> Vec<PoolBlock> {
        let heap = self.lock();
        let describe = |Placed { span, requested, stream }| {
            let stream = heap.stream_handle(stream);
            PoolBlock { address: span.start.0, size: span.len(), requested, stream }
        };
        graph_memory::live_blocks(&heap, part).into_iter().map(describe).collect()
    }

    /// `None` if the capture is into `pool`.
    fn allocate_apart(
        &self,
        request: Request,
        pool: PoolId,
        capture: CaptureId,
    ) -> Result<Option<Allocation>> {
        if captured::join(&mut self.lock(), request.stream, capture)? == pool {
            return Ok(None);
        }
        let new = self.serve(request, Purpose::Block(pool))?;
        captured::hold_for_capture(&mut self.lock(), new.id, capture);
        Ok(Some(new))
    }

    fn allocate_between_captures(&self, request: Request, pool: PoolId) -> Result<Allocation> {
        let (mut heap, purpose) = (self.lock(), Purpose::BetweenCaptures(pool));
        if let Some(new) = fast_path::allocate(&mut heap, request, purpose)? {
            return Ok(new);
        }
        let fences = graph_memory::fences_behind_frees(&mut heap, pool)?;
        drop(heap);
        fences.iter().try_for_each(Fence::wait)?;
        self.serve(request, purpose)
    }
}
