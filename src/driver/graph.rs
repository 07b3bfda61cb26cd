//! The two edges of a capture, and the graph that comes of it.

use std::sync::{Arc, PoisonError};

use super::{CaptureMode, Device, Outcome, RawExecutable, RawGraph, RawStream, with_second_try};
use crate::sync::RwLock;

/// Driver 580 crashes if a capture ends while another thread records or destroys an event in it.
/// Several allocators may know one stream, so the lock goes by the device's ordinal.
fn capture_edges(ordinal: usize) -> &'static RwLock<()> {
    static LOCKS: [RwLock<()>; 64] = [const { RwLock::new(()) }; 64];
    &LOCKS[ordinal % LOCKS.len()]
}

/// Runs `calls` while none of our captures on the device begins or ends. They must not wait for the GPU.
pub(super) fn between_capture_edges<T>(ordinal: usize, calls: impl FnOnce() -> T) -> T {
    let _no_edge = capture_edges(ordinal).read().unwrap_or_else(PoisonError::into_inner);
    calls()
}

pub(crate) struct Executable {
    device: Arc<Device>,
    pub graph: RawGraph,
    pub raw: RawExecutable,
}

impl Executable {
    /// Takes the graph over, even if this fails.
    pub fn new(device: &Arc<Device>, graph: RawGraph) -> Outcome<Self> {
        let raw = device.call(|driver| driver.instantiate(graph));
        let raw = raw.inspect_err(|_| device.destroy_graph(graph))?;
        Ok(Self { device: device.clone(), graph, raw })
    }

    pub fn launch(&self, stream: RawStream) -> Outcome {
        self.device.call(|driver| driver.launch(self.raw, stream))
    }
}

impl Drop for Executable {
    /// Launches that are queued still run.
    fn drop(&mut self) {
        let _ = with_second_try(|| self.device.call(|driver| driver.destroy_executable(self.raw)));
        self.device.destroy_graph(self.graph);
    }
}

impl Device {
    pub fn begin_capture(&self, stream: RawStream) -> Outcome {
        self.at_capture_edge(|| self.call(|it| it.begin_capture(stream, CaptureMode::THREAD_LOCAL)))
    }

    pub fn end_capture(&self, stream: RawStream) -> Outcome<RawGraph> {
        self.at_capture_edge(|| self.call(|driver| driver.end_capture(stream)))
    }

    /// Runs a call that begins or ends a capture, while we record no event on the device.
    pub fn at_capture_edge<T>(&self, call: impl FnOnce() -> T) -> T {
        let _edge = capture_edges(self.ordinal).write().unwrap_or_else(PoisonError::into_inner);
        call()
    }

    pub fn destroy_graph(&self, graph: RawGraph) {
        let _ = with_second_try(|| self.call(|driver| driver.destroy_graph(graph)));
    }
}
