//! Telling the allocator about a stream.

use std::sync::Arc;

use super::Allocator;
use crate::driver::RawStream;
use crate::driver::cuda::require_parent;
use crate::error::{Error, Result};
use crate::heap::stream_life;
use crate::streams::{StreamKey, StreamOwner};
use crate::types::StreamId;

/// A stream that an allocator knows, from [`Allocator::stream`] or [`Allocator::default_stream`].
///
/// Keep it for as long as you use the stream: making one takes the driver, and having one lets a
/// free do without. It keeps the allocator alive.
#[derive(Debug)]
pub struct Stream {
    pub(crate) allocator: Allocator,
    pub(crate) id: StreamId,
    pub(crate) key: StreamKey,
}

impl Stream {
    #[inline]
    pub(crate) fn id_in(&self, allocator: &Allocator) -> Result<StreamId> {
        require_parent()?;
        if !Arc::ptr_eq(&self.allocator.0, &allocator.0) {
            return Err(Error::InvalidStream("it was made for another allocator"));
        }
        Ok(self.id)
    }

    /// Like [`Self::id_in`], for a caller that is about to queue work from this thread.
    #[inline]
    pub(crate) fn id_here(&self, allocator: &Allocator) -> Result<StreamId> {
        if !self.key.is_here() {
            return Err(Error::InvalidStream("it is another thread's per-thread default stream"));
        }
        self.id_in(allocator)
    }

    pub(crate) fn require_capturable(&self) -> Result<()> {
        if self.key == StreamKey::LEGACY {
            return Err(Error::Capture("the legacy default stream can't be captured"));
        }
        Ok(())
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        stream_life::join(&mut self.allocator.lock(), self.id);
        Self { allocator: self.allocator.clone(), ..*self }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(mut heap) = self.allocator.lock_for_drop() {
            stream_life::leave(&mut heap, self.id);
        }
    }
}

impl Allocator {
    /// Lets blocks be allocated on a stream of the device's primary context.
    ///
    /// The allocator keeps the stream alive for as long as it needs it. For the per-thread default
    /// stream, the result stands for this thread's, and only this thread can allocate on it.
    pub fn stream(&self, source: &impl StreamSource) -> Result<Stream> {
        source.register(self)
    }

    /// The device's legacy default stream.
    pub fn default_stream(&self) -> Stream {
        self.open_default_stream(RawStream::LEGACY)
    }

    /// `raw` must be a live stream of this allocator's driver, for as long as `owner` lives or,
    /// with no owner, for as long as the result or one of its blocks does.
    pub(crate) fn register(&self, raw: RawStream, owner: Option<StreamOwner>) -> Result<Stream> {
        require_parent()?;
        let (device, key) = (self.open_device(), StreamKey::here(raw));
        if key.is_default() {
            return Ok(self.open_default_stream(raw));
        }
        if !device.owns(device.call(|driver| driver.stream_context(raw))?) {
            return Err(Error::foreign_stream());
        }
        Ok(self.open_stream(key, owner))
    }

    pub(crate) fn open_default_stream(&self, raw: RawStream) -> Stream {
        let key = StreamKey::here(raw);
        self.open_stream(key, key.is_thread_bound().then(StreamOwner::of_this_thread))
    }

    fn open_stream(&self, key: StreamKey, owner: Option<StreamOwner>) -> Stream {
        Stream { id: stream_life::open(&mut self.lock(), key, owner), allocator: self.clone(), key }
    }
}

/// A stream that [`Allocator::stream`] takes: cudarc's `Arc<CudaStream>`, or a simulated one.
pub trait StreamSource: sealed::Register {}

pub(crate) mod sealed {
    use super::{Allocator, Result, Stream};

    pub trait Register {
        fn register(&self, allocator: &Allocator) -> Result<Stream>;
    }
}
