//! Pinned host memory, and a stream of our own that copies to and from it.

use std::sync::Arc;

use super::{Device, Direction, Event, Outcome, RawHost, RawStream, with_second_try};
use crate::error::{DriverError, code};
use crate::units::{Address, Span};

/// It is non-blocking and waits for no other stream, so waiting for it can't deadlock.
pub(crate) struct CopyStream {
    device: Arc<Device>,
    raw: RawStream,
}

impl CopyStream {
    pub fn new(device: &Arc<Device>) -> Outcome<Arc<Self>> {
        let raw = device.call(|driver| driver.create_stream())?;
        Ok(Arc::new(Self { device: device.clone(), raw }))
    }

    /// An event behind the copies so far.
    pub fn event(&self) -> Outcome<Event> {
        let captured = DriverError { call: "cuEventRecord", code: code::CAPTURE_UNSUPPORTED };
        Event::record(&self.device, self.raw)?.ok_or(captured)
    }

    /// Queues a copy between mapped addresses.
    pub fn copy_within(&self, from: Span, to: Address) -> Outcome {
        self.device.call(|driver| driver.copy_within(from, to, self.raw))
    }

    pub fn finish(&self) -> Outcome {
        with_second_try(|| self.device.call(|driver| driver.wait_for_stream(self.raw)))
    }
}

impl Drop for CopyStream {
    fn drop(&mut self) {
        let _ = with_second_try(|| self.device.call(|driver| driver.destroy_stream(self.raw)));
    }
}

/// One allocation, which only its stream uses.
pub(crate) struct HostMemory {
    stream: Arc<CopyStream>,
    base: RawHost,
    len: usize,
}

impl HostMemory {
    pub fn new(stream: &Arc<CopyStream>, len: usize) -> Outcome<Self> {
        let base = stream.device.call(|driver| driver.allocate_host(len))?;
        Ok(Self { stream: stream.clone(), base, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Queues a copy between `span` and the bytes from `offset` on.
    pub fn copy(&self, way: Direction, span: Span, offset: usize) -> Outcome {
        if offset + span.len() > self.len {
            return Err(DriverError { call: "cuMemcpyAsync", code: code::INVALID_VALUE });
        }
        let (host, CopyStream { device, raw }) = (RawHost(self.base.0 + offset), &*self.stream);
        device.call(|driver| driver.copy(way, span, host, *raw))
    }
}

impl Drop for HostMemory {
    /// A leak is better than taking memory from under a copy.
    fn drop(&mut self) {
        if self.stream.finish().err().is_none_or(DriverError::is_fatal) {
            let free = || self.stream.device.call(|driver| driver.free_host(self.base));
            let _ = with_second_try(free);
        }
    }
}
