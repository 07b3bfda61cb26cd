//! One device of a driver, used through its primary context.

use std::sync::Arc;

use super::{Attribute, CaptureId, CaptureMode, Driver, Outcome, RawContext, RawStream};
use crate::error::{Error, Result, code};
use crate::units::MAX_BYTES;

pub(crate) struct Device {
    driver: Arc<dyn Driver>,
    pub context: RawContext,
    pub ordinal: usize,
    pub total_bytes: usize,
}

impl Device {
    /// Starts the driver, and says how many devices it has. None is an error.
    pub fn count(driver: &dyn Driver) -> Result<usize> {
        driver.init().map_err(|error| match error.code {
            code::STUB_LIBRARY => Error::StubDriver,
            code::NO_DEVICE => Error::NoDevice,
            _ => error.into(),
        })?;
        Some(driver.device_count()?).filter(|&count| count > 0).ok_or(Error::NoDevice)
    }

    pub fn open(driver: Arc<dyn Driver>, ordinal: usize) -> Result<Arc<Self>> {
        let count = Self::count(&*driver)?;
        if ordinal >= count {
            return Err(Error::NoSuchDevice { ordinal, count });
        }
        let context = driver.retain_primary_context(ordinal)?;
        let mut device = Self { driver, context, ordinal, total_bytes: 0 };
        device.total_bytes = device.call(|driver| driver.memory_info())?.1.min(MAX_BYTES);
        Ok(Arc::new(device))
    }

    /// Another device of the same driver.
    pub fn open_other(&self, ordinal: usize) -> Result<Arc<Self>> {
        Self::open(self.driver.clone(), ordinal)
    }

    /// Runs `calls` with this device's context current, and in the capture mode that lets them run
    /// beside a capture. Puts the thread's own context and mode back.
    pub fn call<T>(&self, calls: impl FnOnce(&dyn Driver) -> Outcome<T>) -> Outcome<T> {
        self.call_in(self.context, calls)
    }

    pub(super) fn call_in<T>(
        &self,
        context: RawContext,
        calls: impl FnOnce(&dyn Driver) -> Outcome<T>,
    ) -> Outcome<T> {
        let driver = &*self.driver;
        driver.push_context(context)?;
        // A failure to put things back must not hide the outcome, which may hold a new handle.
        let outcome = unless_absent(driver.exchange_capture_mode(CaptureMode::RELAXED).map(Some))
            .and_then(|own_mode| {
                let outcome = calls(driver);
                own_mode.map(|mode| with_second_try(|| driver.exchange_capture_mode(mode)));
                outcome
            });
        let _ = with_second_try(|| driver.pop_context());
        outcome
    }

    /// [`Self::call`] for calls that every capture mode allows. It saves four calls if the context is
    /// current already.
    #[inline]
    pub(super) fn call_in_any_mode<T>(
        &self,
        calls: impl FnOnce(&dyn Driver) -> Outcome<T>,
    ) -> Outcome<T> {
        if self.driver.current_context() == Ok(Some(self.context)) {
            return calls(&*self.driver);
        }
        self.call(calls)
    }

    /// Runs someone else's code as [`Self::call`] would, or as it is if the driver won't have that.
    pub fn lend_context(&self, work: impl FnOnce()) {
        let mut work = Some(work);
        let _ = self.call(|_| Ok(work.take().map(|work| work())));
        work.into_iter().for_each(|work| work());
    }

    /// Drops something of cudarc's. That changes the current context, so it gets ours to change.
    pub fn discard<T>(&self, value: T) {
        self.lend_context(|| drop(value));
    }

    /// Whether work for the stream goes into a graph. Every allocation asks, so the context is
    /// left alone where the handle can do without it.
    #[inline]
    pub fn is_capturing(&self, stream: RawStream) -> Outcome<bool> {
        let ask_in_context = || unless_absent(self.call_in_any_mode(|it| it.is_capturing(stream)));
        match stream {
            RawStream::LEGACY => Ok(false),
            RawStream::PER_THREAD => ask_in_context(),
            _ => match self.driver.is_capturing(stream) {
                Err(error) if error.code == code::INVALID_CONTEXT => ask_in_context(),
                answer => unless_absent(answer),
            },
        }
    }

    /// The capture that the stream is in, unless that has failed.
    pub fn capture_id(&self, stream: RawStream) -> Outcome<Option<CaptureId>> {
        if !self.is_capturing(stream)? {
            return Ok(None);
        }
        self.call(|driver| driver.capture_id(stream))
    }

    pub fn free_bytes(&self) -> Outcome<usize> {
        Ok(self.call(|driver| driver.memory_info())?.0.min(MAX_BYTES))
    }

    pub fn host_bytes_available(&self) -> usize {
        self.driver.host_bytes_available()
    }

    /// A driver that is older than the attribute doesn't have the feature.
    pub fn has(&self, attribute: Attribute) -> Outcome<bool> {
        match self.driver.has(self.ordinal, attribute) {
            Err(error) if error.code == code::INVALID_VALUE => Ok(false),
            other => other,
        }
    }

    pub fn uuid(&self) -> Outcome<u128> {
        self.driver.device_uuid(self.ordinal)
    }

    pub fn compute_major(&self) -> Outcome<u32> {
        self.driver.compute_major(self.ordinal)
    }

    pub fn can_reach(&self, owner: &Self) -> Outcome<bool> {
        self.call(|driver| driver.can_access_peer(self.ordinal, owner.ordinal))
    }

    /// Lets this device use all the `cuMemAlloc` memory of another.
    pub fn reach_segments_of(&self, owner: &Self) -> Outcome {
        match self.call(|driver| driver.enable_peer_access(owner.context)) {
            Err(error) if error.code == code::PEER_ALREADY_ENABLED => Ok(()),
            other => other,
        }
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

/// A driver that lacks a function for captures has no captures.
#[inline]
pub(super) fn unless_absent<T: Default>(answer: Outcome<T>) -> Outcome<T> {
    answer
        .or_else(|error| if error.code == code::NOT_FOUND { Ok(T::default()) } else { Err(error) })
}
