//! A program's own captures, whose memory the driver gives. We only keep out of their way.

use super::hosted::Hosted;

/// While it lives, no barrier is recorded, the legacy stream gets no event, and the device is not
/// waited for.
pub struct OutsideCapture<'a>(&'a Hosted);

impl<'a> OutsideCapture<'a> {
    /// Comes before the capture begins.
    pub fn new(host: &'a Hosted) -> Self {
        let _no_wait = host.between_device_waits();
        host.lock().count_outside_capture(true);
        Self(host)
    }

    /// Runs the call that begins or ends the capture, while no event of ours is being recorded.
    pub fn at_edge<T>(&self, call: impl FnOnce() -> T) -> T {
        self.0.open_device().at_capture_edge(call)
    }

    /// The ordinal of its device.
    pub fn device(&self) -> usize {
        self.0.device()
    }
}

impl Drop for OutsideCapture<'_> {
    fn drop(&mut self) {
        self.0.lock().count_outside_capture(false);
        self.0.retry_deferred_frees();
    }
}
