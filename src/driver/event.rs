//! Events, recorded so that they can't break a capture or become part of one unnoticed.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::device::unless_absent;
use super::graph::between_capture_edges;
use super::{Device, Driver, Outcome, RawContext, RawEvent, RawStream, with_second_try};
use crate::error::code;

/// A point in a stream's real work, never one in a graph.
pub(crate) struct Event {
    device: Arc<Device>,
    raw: RawEvent,
    /// What destroys the handle, if that is not for us to do.
    owner: Option<Arc<dyn Any + Send + Sync>>,
    was_seen_passed: AtomicBool,
}

impl Event {
    /// An event behind the work that the stream has now. `None` if a capture is in the way.
    pub fn record(device: &Arc<Device>, stream: RawStream) -> Outcome<Option<Self>> {
        let raw = device.call(|driver| driver.create_event())?;
        Self::new(device, raw, None).record_again(stream)
    }

    /// Someone else's event, which will not be recorded again.
    pub fn adopt(device: &Arc<Device>, raw: RawEvent, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self::new(device, raw, Some(owner))
    }

    /// Like [`Self::record`], without making a new handle.
    ///
    /// Another thread may bring the stream into a capture at any moment. Recording is harmless
    /// then, and a query would not be, so the stream is asked again between the two.
    pub fn record_again(self, stream: RawStream) -> Outcome<Option<Self>> {
        between_capture_edges(self.device.ordinal, move || {
            let has_passed = self.device.call(|driver| {
                if is_taken_by_capture(driver, stream)? {
                    return Ok(None);
                }
                let recorded = driver.record_event(self.raw, stream);
                if is_taken_by_capture(driver, stream)? {
                    return Ok(None);
                }
                // This fails if a whole capture came and went around the recording.
                recorded.and_then(|()| driver.event_has_passed(self.raw)).map(Some)
            })?;
            self.was_seen_passed.store(has_passed == Some(true), Ordering::Release);
            Ok(has_passed.map(|_| self))
        })
    }

    /// Records it again on this thread's default stream, and says whether a capture allowed that. No other
    /// thread can bring that stream into one, so the stream is asked once, and the event not at all.
    pub fn record_on_own_stream(&mut self) -> Outcome<bool> {
        *self.was_seen_passed.get_mut() = false;
        self.device.call_in_any_mode(|driver| {
            if is_taken_by_capture(driver, RawStream::PER_THREAD)? {
                return Ok(false);
            }
            driver.record_event(self.raw, RawStream::PER_THREAD).map(|()| true)
        })
    }

    /// Calls no driver. After a recording, it says whether the stream was idle.
    pub fn was_seen_passed(&self) -> bool {
        self.was_seen_passed.load(Ordering::Acquire)
    }

    pub fn has_passed(&self) -> Outcome<bool> {
        if !self.was_seen_passed() && self.device.call(|it| it.event_has_passed(self.raw))? {
            self.was_seen_passed.store(true, Ordering::Release);
        }
        Ok(self.was_seen_passed())
    }

    pub fn wait(&self) -> Outcome {
        if !self.was_seen_passed() {
            self.device.call(|driver| driver.wait_for_event(self.raw))?;
            self.was_seen_passed.store(true, Ordering::Release);
        }
        Ok(())
    }

    /// Makes a stream of any live context wait for the event.
    pub fn hold_back(&self, stream: RawStream, context: RawContext) -> Outcome {
        if self.was_seen_passed() {
            return Ok(());
        }
        self.device.call_in(context, |driver| driver.make_stream_wait(stream, self.raw))
    }

    fn new(device: &Arc<Device>, raw: RawEvent, owner: Option<Arc<dyn Any + Send + Sync>>) -> Self {
        Self { device: device.clone(), raw, owner, was_seen_passed: false.into() }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            return self.device.discard(owner);
        }
        let _ = with_second_try(|| self.device.call(|driver| driver.destroy_event(self.raw)));
    }
}

/// The legacy stream is never captured, but is out of use while a blocking stream is.
pub(crate) fn is_taken_by_capture(driver: &dyn Driver, stream: RawStream) -> Outcome<bool> {
    match driver.is_capturing(stream) {
        Err(error) if error.code == code::CAPTURE_IMPLICIT => Ok(true),
        answer => unless_absent(answer),
    }
}
