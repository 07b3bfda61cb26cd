//! Telling the allocator about a stream.

use std::sync::{Arc, Weak};

use super::{Allocator, Shared};
use crate::driver::RawStream;
use crate::error::{Error, Result};
use crate::streams::{StreamId, StreamOwner};

/// A stream that an allocator knows, from [`Allocator::stream`] or [`Allocator::default_stream`].
///
/// Keep it for as long as you use the stream. When the last `Stream` for a stream and the last of
/// its blocks have gone, the allocator forgets the stream, and what it had freed is not reused
/// until its work has run.
#[derive(Debug)]
pub struct Stream {
    shared: Weak<Shared>,
    allocator: u64,
    id: StreamId,
}

impl Stream {
    #[inline]
    pub(super) fn id_in(&self, allocator: u64) -> Result<StreamId> {
        if self.allocator != allocator {
            return Err(Error::InvalidStream("it was made for another allocator"));
        }
        Ok(self.id)
    }
}

impl Clone for Stream {
    fn clone(&self) -> Self {
        if let Some(shared) = self.shared.upgrade() {
            shared.lock().join_stream(self.id);
        }
        Self { shared: self.shared.clone(), ..*self }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.lock().leave_stream(self.id);
        }
    }
}

impl Allocator {
    /// Lets blocks be allocated on a stream of the device's primary context.
    ///
    /// The allocator keeps the stream alive for as long as it needs it. The per-thread default
    /// stream is refused.
    pub fn stream(&self, source: &impl StreamSource) -> Result<Stream> {
        source.register(self)
    }

    /// The device's legacy default stream.
    pub fn default_stream(&self) -> Stream {
        self.open_stream(RawStream::LEGACY, None)
    }

    /// `raw` must be a live stream of this allocator's driver, for as long as `owner` lives or, with
    /// no owner, for as long as the result or one of its blocks does.
    pub(crate) fn register(&self, raw: RawStream, owner: Option<StreamOwner>) -> Result<Stream> {
        let device = self.open_device();
        match raw {
            RawStream::NULL | RawStream::LEGACY => Ok(self.default_stream()),
            // A fence may be recorded from any thread, where this handle names another stream.
            RawStream::PER_THREAD => {
                Err(Error::InvalidStream("it is the per-thread default stream"))
            }
            _ if device.owns(device.call(|driver| driver.stream_context(raw))?) => {
                Ok(self.open_stream(raw, owner))
            }
            _ => Err(Error::foreign_stream()),
        }
    }

    fn open_stream(&self, raw: RawStream, owner: Option<StreamOwner>) -> Stream {
        let id = self.0.lock().open_stream(raw, owner);
        Stream { shared: Arc::downgrade(&self.0), allocator: self.0.id, id }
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
