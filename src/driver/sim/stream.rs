//! A test's handle to a simulated stream.

use std::sync::Arc;

use super::SimDriver;
use super::queues::{Queue, Work};
use crate::driver::RawStream;
use crate::units::Span;

/// A stream whose work stays queued until the test advances it or the host waits for it.
///
/// Clones share the stream, which is destroyed with the last of them.
#[derive(Clone, Debug)]
pub struct SimStream(Arc<Owned>);

#[derive(Debug)]
struct Owned {
    driver: SimDriver,
    device: usize,
    raw: RawStream,
}

impl SimStream {
    pub(super) fn new(driver: SimDriver, device: usize, raw: RawStream) -> Self {
        Self(Arc::new(Owned { driver, device, raw }))
    }

    /// Queues a kernel that fills a range with `value`.
    ///
    /// It is a violation if the range is not mapped, or if work that is queued on another stream
    /// uses the same physical bytes.
    pub fn write(&self, address: u64, len: usize, value: u64) {
        self.launch(address, len, value, true);
    }

    /// Queues a kernel that reads a range.
    ///
    /// It is a violation if the range doesn't hold `value` throughout, if it is not mapped, or if
    /// work that is queued on another stream writes the same physical bytes.
    pub fn check(&self, address: u64, len: usize, value: u64) {
        self.launch(address, len, value, false);
    }

    /// How many kernels have not run yet.
    pub fn queued(&self) -> usize {
        self.with_queue(|queue| queue.work.len())
    }

    /// Runs the next few kernels.
    pub fn advance(&self, kernels: usize) {
        self.with_queue(|queue| queue.advance(kernels));
    }

    /// Runs all the queued kernels.
    pub fn finish(&self) {
        self.advance(usize::MAX);
    }

    /// Makes a thread that waits for this stream block, until another advances or resumes it.
    pub fn pause(&self) {
        self.with_queue(|queue| queue.is_paused = true);
    }

    /// Ends a pause: a wait runs the kernels that it waits for.
    pub fn resume(&self) {
        self.with_queue(|queue| queue.is_paused = false);
    }

    /// The handle, if this is a stream of that driver's device.
    pub(crate) fn raw_on(&self, driver: &SimDriver, device: usize) -> Option<RawStream> {
        (Arc::ptr_eq(&self.0.driver.0, &driver.0) && self.0.device == device).then_some(self.0.raw)
    }

    /// Contents change at the launch. That is the order they would change in, barring a race.
    fn launch(&self, address: u64, len: usize, value: u64, writes: bool) {
        let Owned { driver, device, raw } = &*self.0;
        let state = &mut *driver.state();
        let Ok(stream) = state.queues.find(*raw, *device) else { return };
        let mut complain = |problem: &str| {
            let verb = if writes { "write" } else { "read" };
            state.violations.push(format!("a {verb} of {len} bytes at {address:#x}: {problem}"));
        };
        let Some(addresses) = Span::checked(address, len) else {
            return complain("it is not mapped");
        };
        let work = match state.memory.resolve(addresses, *device) {
            Ok(physical) => Work { addresses, physical, writes },
            Err(problem) => return complain(problem),
        };
        if state.queues.would_race(stream, &work) {
            complain("work on another stream still uses that memory");
        }
        let contents = &mut state.memory.contents;
        if writes {
            work.physical.iter().for_each(|&piece| contents.write(piece, value));
        } else if !work.physical.iter().all(|&piece| contents.holds(piece, value)) {
            complain("it holds another value");
        }
        state.queues.queue(stream).work.push_back(work);
    }

    fn with_queue<T: Default>(&self, action: impl FnOnce(&mut Queue) -> T) -> T {
        let Owned { driver, device, raw } = &*self.0;
        let queues = &mut driver.state().queues;
        driver.0.progress.notify_all();
        queues.find(*raw, *device).map(|id| action(queues.queue(id))).unwrap_or_default()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Only the legacy stream refuses, and it is never destroyed.
        let _ = self.driver.state().queues.destroy_stream(self.raw);
        self.driver.0.progress.notify_all();
    }
}
