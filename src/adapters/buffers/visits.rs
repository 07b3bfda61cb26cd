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
pub(super) struct Visitor {
    pub context: RawContext,
    pub key: StreamKey,
}

impl Visitor {
    pub fn of(stream: &CudaStream) -> Self {
        let context = RawContext(stream.context().cu_ctx() as usize);
        Self { context, key: StreamKey::here(RawStream(stream.cu_stream() as usize)) }
    }
}

struct Visit {
    visitor: Visitor,
    event: Arc<CudaEvent>,
    later: Visits,
}

#[derive(Default)]
pub(super) struct Visits(OnceLock<Box<Visit>>);

impl Visits {
    pub fn event_of(&self, visitor: Visitor) -> Option<&Arc<CudaEvent>> {
        self.iter().find(|visit| visit.visitor == visitor).map(|visit| &visit.event)
    }

    /// The event to record after a use on `stream`. Only one thread at a time may call this.
    pub fn event_for(&self, stream: &CudaStream) -> Result<&CudaEvent, DriverError> {
        let visitor = Visitor::of(stream);
        if let Some(event) = self.event_of(visitor) {
            // The handle may have passed to a new stream, while the old one's work goes on.
            stream.wait(event)?;
            return Ok(event);
        }
        let event = Arc::new(stream.context().new_event(None)?);
        let end = self.iter().last().map_or(self, |visit| &visit.later);
        Ok(&end.0.get_or_init(|| Box::new(Visit { visitor, event, later: Self::default() })).event)
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = Arc<CudaEvent>> {
        std::iter::from_fn(|| {
            let Visit { event, later, .. } = *self.0.take()?;
            *self = later;
            Some(event)
        })
    }

    fn iter(&self) -> impl Iterator<Item = &Visit> {
        std::iter::successors(self.0.get(), |visit| visit.later.0.get()).map(|visit| &**visit)
    }
}
