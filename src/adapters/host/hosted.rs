//! One device's allocator under a host.

use std::sync::Arc;

use super::captures::Captures;
use super::deferred::DeferredFrees;
use super::known_streams::KnownStreams;
use crate::allocator::{Allocator, Builder, Remedy, Stream};
use crate::block::Block;
use crate::driver::RawStream;
use crate::error::Result;

/// An allocator that passes freed memory to another stream, or unmaps it, only when every stream
/// that it knows has run all that it had at the free.
pub struct Hosted {
    allocator: Allocator,
    streams: KnownStreams,
    deferred: Arc<DeferredFrees>,
}

#[allow(unsafe_code)]
impl Hosted {
    /// Builds the allocator.
    pub fn new(settings: Builder) -> Result<Self> {
        let (allocator, deferred) = (settings.build()?, Arc::<DeferredFrees>::default());
        allocator.lock().use_barriers();
        // What is deferred keeps the allocator alive, so the callback must not keep that.
        let weak = Arc::downgrade(&deferred);
        allocator.on_out_of_memory(move |owner, _| {
            match weak.upgrade().map(|it| it.reclaim(owner)) {
                Some(Ok(true)) => Remedy::Retry,
                _ => Remedy::Fail,
            }
        });
        Ok(Self { allocator, streams: KnownStreams::default(), deferred })
    }

    /// The stream with this handle, which is known from now on.
    ///
    /// # Safety
    /// `handle` must be a live stream, and stay so until it is [forgotten](Self::forget).
    #[inline]
    pub unsafe fn stream_of(&self, handle: usize) -> Result<Arc<Stream>> {
        self.streams.get(self, RawStream(handle))
    }

    /// Makes a stream's handle safe to destroy. Its blocks stay valid, and its queued work is waited
    /// for like any other. It does nothing for a default or unknown stream.
    ///
    /// # Safety
    /// No more work may be queued on the stream, and nothing be done through its [`Stream`].
    pub unsafe fn forget(&self, handle: usize) -> Result<()> {
        self.streams.forget(RawStream(handle))
    }

    /// Ends graphs whose launches may be queued on any stream, known or not. Their memory comes back
    /// at a trim or a shortage, which then waits for the whole device.
    pub fn abandon(&self, mut graphs: Captures) {
        if graphs.has_begun() {
            // It fails only if no capture is open.
            let _ = graphs.end();
            self.deferred.add_graphs(graphs);
        }
    }

    /// [`Allocator::trim_to`], with what has been deferred too.
    pub fn trim_to(&self, target: usize) -> Result<usize> {
        self.deferred.reclaim(self)?;
        self.allocator.trim_to(target)
    }

    /// Frees a block that the streams of `peers` use too, as soon as they can all be fenced.
    pub(super) fn free_after(&self, block: Block, peers: Vec<Allocator>) {
        self.deferred.add_block(block, peers);
        self.retry_deferred_frees();
    }

    pub(super) fn retry_deferred_frees(&self) {
        self.deferred.free_blocks(self);
    }
}

impl std::ops::Deref for Hosted {
    type Target = Allocator;

    #[inline]
    fn deref(&self) -> &Allocator {
        &self.allocator
    }
}
