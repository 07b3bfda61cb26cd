//! The events behind a buffer's uses on streams that may be gone before it is.
//!
//! cudarc lends such a stream only for the length of one call, and then records an event of ours
//! that it has borrowed. So the list only grows. It stays short because the driver gives the
//! handles of destroyed streams to new ones.

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaEvent, CudaStream, DriverError};

use crate::driver::{RawContext, RawStream};
use crate::streams::StreamKey;

/// A stream of any context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct UsingStream {
    pub context: RawContext,
    pub key: StreamKey,
}

impl UsingStream {
    pub fn of(stream: &CudaStream) -> Self {
        let context = RawContext(stream.context().cu_ctx() as usize);
        Self { context, key: StreamKey::here(RawStream(stream.cu_stream() as usize)) }
    }
}

struct UseEvent {
    using: UsingStream,
    event: Arc<CudaEvent>,
    later: UseEvents,
}

#[derive(Default)]
pub(super) struct UseEvents(OnceLock<Box<UseEvent>>);

impl UseEvents {
    pub fn event_of(&self, using: UsingStream) -> Option<&Arc<CudaEvent>> {
        self.iter().find(|entry| entry.using == using).map(|entry| &entry.event)
    }

    /// The event to record after a use on `stream`. Only one thread at a time may call this.
    pub fn event_for(&self, stream: &CudaStream) -> Result<&CudaEvent, DriverError> {
        let using = UsingStream::of(stream);
        if let Some(event) = self.event_of(using) {
            // The handle may have passed to a new stream, while the old one's work goes on.
            stream.wait(event)?;
            return Ok(event);
        }
        let event = Arc::new(stream.context().new_event(None)?);
        let end = self.iter().last().map_or(self, |entry| &entry.later);
        Ok(&end.0.get_or_init(|| Box::new(UseEvent { using, event, later: Self::default() })).event)
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = Arc<CudaEvent>> {
        std::iter::from_fn(|| {
            let UseEvent { event, later, .. } = *self.0.take()?;
            *self = later;
            Some(event)
        })
    }

    fn iter(&self) -> impl Iterator<Item = &UseEvent> {
        std::iter::successors(self.0.get(), |entry| entry.later.0.get()).map(|entry| &**entry)
    }
}
