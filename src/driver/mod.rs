//! The driver: one narrow trait, its two implementations, and a device opened on either.

#[cfg(all(test, unix, feature = "sim"))]
mod conformance;
mod copies;
pub(crate) mod cuda;
mod device;
mod event;
mod graph;
#[cfg(feature = "sim")]
pub mod sim;

pub(crate) use copies::{CopyStream, HostMemory};
pub(crate) use device::{Device, with_second_try};
pub(crate) use event::{Event, is_taken_by_capture};
pub(crate) use graph::Executable;

#[cfg(not(windows))]
pub(crate) use std::os::fd::{BorrowedFd as BorrowedDescriptor, OwnedFd as Descriptor};
#[cfg(windows)]
pub(crate) use std::os::windows::io::{
    BorrowedHandle as BorrowedDescriptor, OwnedHandle as Descriptor,
};

use crate::error::DriverError;
use crate::units::{Address, Span};

pub(crate) type Outcome<T = ()> = Result<T, DriverError>;

/// A `CUcontext`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawContext(pub usize);

/// A `CUmemGenericAllocationHandle`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawChunk(pub u64);

/// The address of pinned host memory. Only the driver reads and writes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawHost(pub usize);

/// A `CUevent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawEvent(pub usize);

/// A `CUgraph`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawGraph(pub usize);

/// A `CUgraphExec`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawExecutable(pub usize);

/// Names a capture, and no other in the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CaptureId(pub u64);

/// A `CUstreamCaptureMode`. It stays a number because a thread's own is handed back to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub u32);

impl CaptureMode {
    pub const THREAD_LOCAL: Self = Self(1);
    pub const RELAXED: Self = Self(2);
}

/// A `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RawStream(pub usize);

impl RawStream {
    /// Another name for the legacy stream.
    pub const NULL: Self = Self(0);
    pub const LEGACY: Self = Self(1);
    /// Names a different stream on each thread.
    pub const PER_THREAD: Self = Self(2);
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Granularity {
    Minimum,
    Recommended,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Attribute {
    Vmm,
    Integrated,
    Descriptors,
    Fabric,
    Rdma,
}

/// What a chunk can do beyond the usual. That is settled when it is created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ChunkFlags {
    pub descriptors: bool,
    pub fabric: bool,
    pub rdma: bool,
    pub on_host: bool,
}

impl ChunkFlags {
    /// A chunk of the host's memory can do nothing else.
    pub const HOST: Self = Self { descriptors: false, fabric: false, rdma: false, on_host: true };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

/// One method for each CUDA call that the crate makes, with no logic of its own.
///
/// A handle passed in must have come from the same driver and must not have been destroyed. The
/// trait is private to the crate because the real binding's soundness rests on that.
pub(crate) trait Driver: Send + Sync {
    fn init(&self) -> Outcome;
    fn version(&self) -> Outcome<u32>;
    /// A virtual memory function that the library lacks, if there is one.
    fn missing_vmm_symbol(&self) -> Option<&'static str>;
    fn device_count(&self) -> Outcome<usize>;
    #[cfg(feature = "cli")]
    fn device_name(&self, device: usize) -> Outcome<String>;
    /// The same in every process, unlike the ordinal.
    fn device_uuid(&self, device: usize) -> Outcome<u128>;
    fn has(&self, device: usize, attribute: Attribute) -> Outcome<bool>;
    /// The 9 of compute capability 9.0.
    fn compute_major(&self, device: usize) -> Outcome<u32>;

    fn retain_primary_context(&self, device: usize) -> Outcome<RawContext>;
    fn release_primary_context(&self, device: usize) -> Outcome;
    fn push_context(&self, context: RawContext) -> Outcome;
    fn pop_context(&self) -> Outcome;
    /// `None` if the thread has no context.
    fn current_context(&self) -> Outcome<Option<RawContext>>;
    /// The device of that context.
    fn current_device(&self) -> Outcome<Option<usize>>;
    /// Whether `device` has a path to the memory of `owner`.
    fn can_access_peer(&self, device: usize, owner: usize) -> Outcome<bool>;
    /// Lets the current context use the `cuMemAlloc` memory of `owner`.
    fn enable_peer_access(&self, owner: RawContext) -> Outcome;
    /// Waits for all the work of the current context, and breaks every capture in it.
    fn wait_for_context(&self) -> Outcome;
    /// Free and total bytes on the current context's device.
    fn memory_info(&self) -> Outcome<(usize, usize)>;
    /// What chunks may still take of the host's memory. The driver itself would take it all.
    fn host_bytes_available(&self) -> usize;

    fn granularity(&self, device: usize, kind: Granularity) -> Outcome<usize>;
    fn reserve(&self, len: usize, align: usize) -> Outcome<Address>;
    fn free_reservation(&self, span: Span) -> Outcome;
    fn create_chunk(&self, device: usize, len: usize, flags: ChunkFlags) -> Outcome<RawChunk>;
    fn export_chunk(&self, chunk: RawChunk) -> Outcome<Descriptor>;
    /// Any descriptor may be passed: the driver refuses one that is no chunk's.
    fn import_chunk(&self, descriptor: BorrowedDescriptor<'_>) -> Outcome<RawChunk>;
    fn release_chunk(&self, chunk: RawChunk) -> Outcome;
    fn map(&self, span: Span, chunk: RawChunk) -> Outcome;
    fn set_access(&self, span: Span, device: usize) -> Outcome;
    fn unmap(&self, span: Span) -> Outcome;

    fn allocate_segment(&self, len: usize) -> Outcome<Address>;
    fn free_segment(&self, base: Address) -> Outcome;

    fn allocate_host(&self, len: usize) -> Outcome<RawHost>;
    fn free_host(&self, base: RawHost) -> Outcome;
    /// Queues a copy. The host's bytes must lie in one allocation, which outlasts the copy.
    fn copy(&self, way: Direction, span: Span, host: RawHost, stream: RawStream) -> Outcome;
    /// Queues a copy between mapped addresses that don't overlap.
    fn copy_within(&self, from: Span, to: Address, stream: RawStream) -> Outcome;

    fn create_stream(&self) -> Outcome<RawStream>;
    fn destroy_stream(&self, stream: RawStream) -> Outcome;
    fn wait_for_stream(&self, stream: RawStream) -> Outcome;
    fn stream_context(&self, stream: RawStream) -> Outcome<RawContext>;
    fn make_stream_wait(&self, stream: RawStream, event: RawEvent) -> Outcome;

    fn create_event(&self) -> Outcome<RawEvent>;
    fn destroy_event(&self, event: RawEvent) -> Outcome;
    fn record_event(&self, event: RawEvent, stream: RawStream) -> Outcome;
    fn event_has_passed(&self, event: RawEvent) -> Outcome<bool>;
    fn wait_for_event(&self, event: RawEvent) -> Outcome;

    /// Sets the thread's mode, and gives the one that it had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> Outcome<CaptureMode>;
    /// Also true in a capture that has failed and not been ended.
    fn is_capturing(&self, stream: RawStream) -> Outcome<bool>;
    /// `None` outside a capture, and in one that has failed.
    fn capture_id(&self, stream: RawStream) -> Outcome<Option<CaptureId>>;
    fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Outcome;
    fn end_capture(&self, stream: RawStream) -> Outcome<RawGraph>;
    fn destroy_graph(&self, graph: RawGraph) -> Outcome;
    fn instantiate(&self, graph: RawGraph) -> Outcome<RawExecutable>;
    fn destroy_executable(&self, executable: RawExecutable) -> Outcome;
    fn launch(&self, executable: RawExecutable, stream: RawStream) -> Outcome;
}
