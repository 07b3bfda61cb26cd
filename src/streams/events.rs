//! Recording events without breaking a capture.

use std::sync::Arc;

use crate::driver::{Device, Event, Outcome, RawStream};

pub(super) struct EventSource {
    pub device: Arc<Device>,
    pub has_own_capture: bool,
    /// The open captures that get no memory from us.
    pub outside_captures: usize,
    /// Recorded again and again, to see whether a stream is idle.
    pub probe: Option<Event>,
}

impl EventSource {
    /// If so, the legacy stream is left alone: a blocking stream may join the capture at any moment,
    /// and an event on the legacy stream would then break it.
    pub fn is_capture_open(&self) -> bool {
        self.has_own_capture || self.outside_captures > 0
    }

    /// Records `spare` again, or else a new event. `None` if a capture is in the way.
    pub fn record(&self, spare: Option<Event>, raw: RawStream) -> Outcome<Option<Event>> {
        if raw == RawStream::LEGACY && self.is_capture_open() {
            return Ok(None);
        }
        spare.map_or_else(|| Event::record(&self.device, raw), |event| event.record_again(raw))
    }

    /// The same with the probe, which the caller may put back.
    pub fn record_probe(&mut self, raw: RawStream) -> Outcome<Option<Event>> {
        let probe = self.probe.take();
        self.record(probe, raw)
    }
}
