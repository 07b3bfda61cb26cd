//! One device of a driver, used through its primary context.

use std::sync::Arc;

use super::{Attribute, Driver, Outcome, RawContext, RawEvent, RawStream};
use crate::error::{DriverError, Error, Result, code};
use crate::units::MAX_BYTES;

pub(crate) struct Device {
    driver: Arc<dyn Driver>,
    context: RawContext,
    pub ordinal: usize,
    pub total_bytes: usize,
}

impl Device {
    pub fn open(driver: Arc<dyn Driver>, ordinal: usize) -> Result<Arc<Self>> {
        driver.init().map_err(|error| match error.code {
            code::STUB_LIBRARY => Error::StubDriver,
            code::NO_DEVICE => Error::NoDevice,
            _ => error.into(),
        })?;
        match driver.device_count()? {
            0 => return Err(Error::NoDevice),
            count if ordinal >= count => return Err(Error::NoSuchDevice { ordinal, count }),
            _ => {}
        }
        let context = driver.retain_primary_context(ordinal)?;
        let mut device = Self { driver, context, ordinal, total_bytes: 0 };
        device.total_bytes = device.call(|driver| driver.memory_info())?.1.min(MAX_BYTES);
        Ok(Arc::new(device))
    }

    /// Runs `calls` with this device's context current, and puts the thread's own back.
    pub fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Outcome<T>) -> Outcome<T> {
        self.driver.push_context(self.context)?;
        let outcome = calls(&*self.driver);
        // A failed pop must not hide the outcome, which may hold a new handle.
        let _ = with_second_try(|| self.driver.pop_context());
        outcome
    }

    pub fn free_bytes(&self) -> Outcome<usize> {
        Ok(self.call(|driver| driver.memory_info())?.0.min(MAX_BYTES))
    }

    /// Waits for all the work in the context. Says whether none of it can still be running.
    pub fn drain(&self) -> bool {
        let outcome = with_second_try(|| self.call(|driver| driver.synchronize_context()));
        outcome.err().is_none_or(DriverError::is_fatal)
    }

    /// Whether the device shares the host's memory.
    pub fn is_integrated(&self) -> Outcome<bool> {
        self.driver.has(self.ordinal, Attribute::Integrated)
    }

    pub fn owns(&self, context: RawContext) -> bool {
        context == self.context
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let _ = with_second_try(|| self.driver.release_primary_context(self.ordinal));
    }
}

/// For a call whose failure nobody would hear of: a second try outlasts a passing fault.
///
/// A kernel's fault gets none. A call may report one and still have had its effect.
pub(crate) fn with_second_try<T>(mut call: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    call().or_else(|error| if error.is_fatal() { Err(error) } else { call() })
}

/// An event that has been recorded once.
pub(crate) struct Event {
    device: Arc<Device>,
    raw: RawEvent,
}

impl Event {
    pub fn record(device: &Arc<Device>, stream: RawStream) -> Outcome<Self> {
        let raw = device.call(|driver| driver.create_event())?;
        let event = Self { device: device.clone(), raw };
        device.call(|driver| driver.record_event(raw, stream))?;
        Ok(event)
    }

    pub fn has_passed(&self) -> Outcome<bool> {
        self.device.call(|driver| driver.event_has_passed(self.raw))
    }

    pub fn wait(&self) -> Outcome {
        self.device.call(|driver| driver.wait_for_event(self.raw))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = with_second_try(|| self.device.call(|driver| driver.destroy_event(self.raw)));
    }
}
