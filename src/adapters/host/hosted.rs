//! One device's allocator under a host.

use std::sync::{Arc, OnceLock};

use super::captures::Captures;
use super::deferred::DeferredFrees;
use super::growable::HostGrowable;
use super::known_streams::KnownStreams;
use super::own_stream::OwnStream;
use super::plain_blocks::PlainBlocks;
use super::scopes;
use crate::allocator::{Allocator, Builder, Pool, Stream};
use crate::block::Block;
use crate::driver::RawStream;
use crate::error::Result;
use crate::snapshot::with_label;

type ShortageHook = Box<dyn Fn() -> bool + Send + Sync>;

/// An allocator that passes freed memory to another stream, or unmaps it, only when every stream
/// that it knows has run all that it had at the free.
pub struct Hosted {
    allocator: Allocator,
    streams: KnownStreams,
    idle_stream: OwnStream,
    proxy_stream: OwnStream,
    plain_blocks: PlainBlocks,
    deferred: Arc<DeferredFrees>,
    shortage: Arc<OnceLock<ShortageHook>>,
}

#[allow(unsafe_code)]
impl Hosted {
    /// Builds the allocator.
    pub fn new(settings: Builder) -> Result<Self> {
        let (allocator, deferred) = (settings.build()?, Arc::<DeferredFrees>::default());
        allocator.lock().use_barriers();
        // What is deferred keeps the allocator alive, so the callback must not keep that.
        let weak = Arc::downgrade(&deferred);
        let shortage = Arc::<OnceLock<ShortageHook>>::default();
        let hook = shortage.clone();
        allocator.on_shortage(move |owner| {
            let has_freed = hook.get().is_some_and(|hook| hook());
            let has_reclaimed = weak.upgrade().is_some_and(|it| it.reclaim(owner).unwrap_or(false));
            has_freed || has_reclaimed
        });
        let (streams, idle_stream, proxy_stream, plain_blocks) = Default::default();
        Ok(Self { allocator, streams, idle_stream, proxy_stream, plain_blocks, deferred, shortage })
    }

    /// Lets the host give things up before a request overflows or fails. The hook says whether it
    /// has. Only the first call counts.
    pub fn on_shortage(&self, hook: impl Fn() -> bool + Send + Sync + 'static) {
        self.shortage.get_or_init(|| Box::new(hook));
    }

    /// Lets a host that keeps its own stack frames say where a live block was allocated, for the error when
    /// memory runs out. No lock is held meanwhile. Only the first call counts.
    pub fn name_places(&self, place: impl Fn(u64) -> Option<String> + Send + Sync + 'static) {
        self.set_namer(Box::new(place));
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

    /// [`HostGrowable::new`]. If it is dropped when the device can't be waited for, its memory comes back as
    /// an abandoned graph's does.
    pub fn growable(
        &self,
        stream: &Stream,
        pool: Option<Pool>,
        max_len: usize,
        step: usize,
    ) -> Result<Arc<HostGrowable>> {
        HostGrowable::deferring_to(Arc::downgrade(&self.deferred), stream, pool, max_len, step)
    }

    /// [`Allocator::trim_to`], with what has been deferred too.
    pub fn trim_to(&self, target: usize) -> Result<usize> {
        self.with_current_label(|| {
            self.deferred.reclaim(self)?;
            self.allocator.trim_to(target)
        })
    }

    /// The most that has ever been requested, and held, whoever has reset the peaks.
    pub fn highest(&self) -> [usize; 2] {
        self.lock().recorder().highest()
    }

    pub(super) fn forget_created_streams(&self) {
        self.streams.forget_created();
        self.idle_stream.forget();
        self.proxy_stream.forget();
    }

    pub(super) fn idle_stream(&self) -> &OwnStream {
        &self.idle_stream
    }

    pub(super) fn proxy_stream(&self) -> &OwnStream {
        &self.proxy_stream
    }

    pub(super) fn plain_blocks(&self) -> &PlainBlocks {
        &self.plain_blocks
    }

    /// The label has no place in the source: that would be the binding's.
    #[inline]
    pub(super) fn with_current_label<T>(&self, work: impl FnOnce() -> T) -> T {
        #[cold]
        fn labelled<T>(work: impl FnOnce() -> T) -> T {
            match scopes::current_label() {
                Some(label) => with_label(label, None, work),
                None => work(),
            }
        }
        if self.has_history() { labelled(work) } else { work() }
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
