//! A test's handle to a simulated stream.

use std::any::Any;
use std::sync::Arc;

use super::captures::GLOBAL;
use super::queues::QueueId;
use super::work::Kernel;
use super::{Answer, Refusal, SimDriver, State, require};
use crate::driver::RawStream;
use crate::error::code::INVALID_HANDLE;

/// A stream whose work stays queued until the test advances it or the host waits for it.
///
/// Clones share the stream, which is destroyed with the last of them. In a capture its kernels go
/// into the graph, and are checked at each launch.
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
    /// It is a violation if the range is not mapped, or if another stream has work on the same
    /// physical bytes that this one has not waited for.
    pub fn write(&self, address: u64, len: usize, value: u64) {
        self.launch(Kernel { address, len, value, writes: true });
    }

    /// Queues a kernel that reads a range.
    ///
    /// It is a violation if the range doesn't hold `value` throughout, if it is not mapped, or if
    /// another stream has a write to the same physical bytes that this one has not waited for.
    pub fn check(&self, address: u64, len: usize, value: u64) {
        self.launch(Kernel { address, len, value, writes: false });
    }

    /// Makes later work wait for what `other` has now. If that is in a capture, this joins it.
    pub fn wait_for(&self, other: &Self) {
        self.act("a wait", |state, id| {
            let is_related = Arc::ptr_eq(&self.0.driver.0, &other.0.driver.0);
            require(is_related, INVALID_HANDLE, "the stream is another driver's")?;
            let end = state.end_of(state.queues.find(other.0.raw, other.0.device)?)?;
            state.make_wait(id, &end)
        });
    }

    /// How many kernels have not run yet.
    pub fn queued(&self) -> usize {
        self.with_queue(|state, id| state.queues.len(id))
    }

    /// Runs the next few kernels, and all that they wait for.
    pub fn advance(&self, kernels: usize) {
        self.with_queue(|state, id| state.queues.advance(id, kernels));
    }

    /// Runs all the queued kernels.
    pub fn finish(&self) {
        self.advance(usize::MAX);
    }

    /// Makes a thread that waits for this stream block, until another advances or resumes it.
    #[doc(hidden)]
    pub fn pause(&self) {
        self.with_queue(|state, id| state.queues.set_paused(id, true));
    }

    /// Ends a pause: a wait runs the kernels that it waits for.
    #[doc(hidden)]
    pub fn resume(&self) {
        self.with_queue(|state, id| state.queues.set_paused(id, false));
    }

    /// Begins a capture in global mode, of which no allocator is told.
    pub fn begin_capture(&self) {
        self.act("beginning a capture", |state, id| state.captures.begin(id, GLOBAL));
    }

    /// Ends the stream's capture and throws the graph away. Says whether there was one to be had.
    pub fn end_capture(&self) -> bool {
        let end = |State { captures, .. }: &mut State, id| {
            captures.end(id).and_then(|graph| captures.destroy_graph(graph))
        };
        self.act("ending a capture", end).is_some()
    }

    /// Breaks the capture that the stream is in, as synchronising it would. That is no violation.
    #[doc(hidden)]
    pub fn break_capture(&self) {
        self.with_queue(|state, id| drop(state.captures.require_outside(id)));
    }

    /// Its `CUstream`.
    #[doc(hidden)]
    pub fn handle(&self) -> usize {
        self.0.raw.0
    }

    /// The handle, if this is a stream of that driver's device.
    pub(crate) fn raw_on(&self, driver: &SimDriver, device: usize) -> Option<RawStream> {
        (Arc::ptr_eq(&self.0.driver.0, &driver.0) && self.0.device == device).then_some(self.0.raw)
    }

    /// What keeps the stream from being destroyed.
    pub(crate) fn owner(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    fn launch(&self, kernel: Kernel) {
        self.with_queue(|state, id| state.launch(id, kernel));
    }

    /// Notes any rule that `action` breaks.
    fn act<T>(
        &self,
        name: &str,
        action: impl FnOnce(&mut State, QueueId) -> Answer<T>,
    ) -> Option<T> {
        self.with_queue(|state, id| {
            let note = |Refusal { broken, .. }| broken.map(|rule| format!("{name}: {rule}"));
            action(state, id).map_err(|refusal| state.violations.extend(note(refusal))).ok()
        })
    }

    fn with_queue<T: Default>(&self, action: impl FnOnce(&mut State, QueueId) -> T) -> T {
        let Owned { driver, device, raw } = &*self.0;
        let state = &mut *driver.state();
        driver.0.progress.notify_all();
        state.queues.find(*raw, *device).map(|id| action(state, id)).unwrap_or_default()
    }
}

/// Clones are equal.
impl PartialEq for SimStream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Only the default streams refuse, and they are never destroyed.
        let _ = self.driver.state().queues.destroy_stream(self.raw);
        self.driver.0.progress.notify_all();
    }
}
