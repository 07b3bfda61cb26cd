//! The binding to the real driver.
//!
//! Host memory reaches the driver only as references to locals, or as its own pinned memory.
//! Handles are valid by the terms of
//! [`Driver`], and the driver checks device addresses itself.

#![allow(unsafe_code)]

mod chunks;
mod fork;
mod host_memory;
mod symbols;

use std::ffi::{c_int, c_uint};
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys;

use self::chunks::{ChunkProperties, location};
#[cfg(all(feature = "_ipc", target_os = "linux"))]
pub(crate) use self::fork::call_in_children;
pub use self::fork::is_forked;
use self::symbols::{LIBRARY_NAMES, Symbols};
use super::{
    Attribute, BorrowedDescriptor, CaptureId, CaptureMode, ChunkFlags, Descriptor, Direction,
    Driver, Granularity, Outcome, RawChunk, RawContext, RawEvent, RawExecutable, RawGraph, RawHost,
    RawStream,
};
use crate::error::{Error, Result, code};
use crate::units::{Address, Span};

struct Cuda(Symbols);

#[inline]
pub(crate) fn require_parent() -> Result<()> {
    if is_forked() { Err(Error::Forked) } else { Ok(()) }
}

/// The process's driver, loaded on first use.
pub(crate) fn load() -> Result<Arc<dyn Driver>> {
    require_parent()?;
    static LOADED: OnceLock<Arc<Cuda>> = OnceLock::new();
    if let Some(cuda) = LOADED.get() {
        return Ok(cuda.clone());
    }
    let symbols = Symbols::load(LIBRARY_NAMES)?;
    Ok(LOADED.get_or_init(|| Arc::new(Cuda(symbols))).clone())
}

impl Cuda {
    fn device(&self, ordinal: usize) -> Outcome<sys::CUdevice> {
        let mut device = 0;
        // SAFETY: writes to a local.
        unsafe { self.0.cuDeviceGet(&mut device, ordinal as c_int) }.map(|()| device)
    }

    fn attribute(&self, device: usize, name: c_uint) -> Outcome<c_int> {
        let (device, mut value) = (self.device(device)?, 0);
        // SAFETY: writes to a local.
        unsafe { self.0.cuDeviceGetAttribute(&mut value, name, device) }.map(|()| value)
    }
}

impl Driver for Cuda {
    fn init(&self) -> Outcome {
        fork::watch_for_forks();
        // SAFETY: takes no pointer.
        unsafe { self.0.cuInit(0) }
    }

    fn version(&self) -> Outcome<u32> {
        let mut version = 0;
        // SAFETY: writes to a local.
        unsafe { self.0.cuDriverGetVersion(&mut version) }.map(|()| version.max(0) as u32)
    }

    fn missing_vmm_symbol(&self) -> Option<&'static str> {
        let needed = [
            "cuMemGetAllocationGranularity",
            "cuMemAddressReserve",
            "cuMemAddressFree",
            "cuMemCreate",
            "cuMemRelease",
            "cuMemMap",
            "cuMemSetAccess",
            "cuMemUnmap",
        ];
        needed.into_iter().find(|name| !self.0.has(name))
    }

    fn device_count(&self) -> Outcome<usize> {
        let mut count = 0;
        // SAFETY: writes to a local.
        unsafe { self.0.cuDeviceGetCount(&mut count) }.map(|()| count.max(0) as usize)
    }

    #[cfg(feature = "cli")]
    fn device_name(&self, device: usize) -> Outcome<String> {
        let (device, mut name) = (self.device(device)?, [0u8; 256]);
        // SAFETY: writes to a local, of at least the size given.
        unsafe { self.0.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device) }?;
        Ok(String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or(&[])).into())
    }

    fn device_uuid(&self, device: usize) -> Outcome<u128> {
        let (device, mut uuid) = (self.device(device)?, [0; 16]);
        // SAFETY: writes to a local. `_v2`, from driver 11.4, tells a card's partitions apart.
        unsafe {
            if self.0.has("cuDeviceGetUuid_v2") {
                self.0.cuDeviceGetUuid_v2(&mut uuid, device)
            } else {
                self.0.cuDeviceGetUuid(&mut uuid, device)
            }
        }?;
        Ok(u128::from_be_bytes(uuid))
    }

    fn has(&self, device: usize, attribute: Attribute) -> Outcome<bool> {
        // By number, since older bindings lack some of the names.
        let name = match attribute {
            Attribute::Vmm => 102,
            Attribute::Integrated => 18,
            Attribute::Descriptors => 103,
            Attribute::Rdma => 110,
            Attribute::Fabric => 128,
        };
        Ok(self.attribute(device, name)? != 0)
    }

    fn compute_major(&self, device: usize) -> Outcome<u32> {
        let name = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
        Ok(self.attribute(device, name as _)?.max(0) as u32)
    }

    fn retain_primary_context(&self, device: usize) -> Outcome<RawContext> {
        let (device, mut context) = (self.device(device)?, ptr::null_mut());
        // SAFETY: writes to a local.
        unsafe { self.0.cuDevicePrimaryCtxRetain(&mut context, device) }?;
        Ok(RawContext(context as usize))
    }

    fn release_primary_context(&self, device: usize) -> Outcome {
        let device = self.device(device)?;
        // SAFETY: gives up a reference that the caller retained. `_v2` came with driver 11.0.
        unsafe {
            if self.0.has("cuDevicePrimaryCtxRelease_v2") {
                self.0.cuDevicePrimaryCtxRelease_v2(device)
            } else {
                self.0.cuDevicePrimaryCtxRelease(device)
            }
        }
    }

    fn push_context(&self, context: RawContext) -> Outcome {
        // SAFETY: the context is retained.
        unsafe { self.0.cuCtxPushCurrent(context.0 as _) }
    }

    fn pop_context(&self) -> Outcome {
        // SAFETY: writes to a temporary.
        unsafe { self.0.cuCtxPopCurrent(&mut ptr::null_mut()) }
    }

    fn current_context(&self) -> Outcome<Option<RawContext>> {
        let mut context = ptr::null_mut();
        // SAFETY: writes to a local.
        unsafe { self.0.cuCtxGetCurrent(&mut context) }?;
        Ok((!context.is_null()).then_some(RawContext(context as usize)))
    }

    fn current_device(&self) -> Outcome<Option<usize>> {
        let mut device = 0;
        // SAFETY: writes to a local.
        match unsafe { self.0.cuCtxGetDevice(&mut device) } {
            Err(error) if matches!(error.code, code::NOT_INITIALIZED | code::INVALID_CONTEXT) => {
                Ok(None)
            }
            other => other.map(|()| usize::try_from(device).ok()),
        }
    }

    fn can_access_peer(&self, device: usize, owner: usize) -> Outcome<bool> {
        let (device, owner, mut can) = (self.device(device)?, self.device(owner)?, 0);
        // SAFETY: writes to a local.
        unsafe { self.0.cuDeviceCanAccessPeer(&mut can, device, owner) }.map(|()| can != 0)
    }

    fn enable_peer_access(&self, owner: RawContext) -> Outcome {
        // SAFETY: the context is retained.
        unsafe { self.0.cuCtxEnablePeerAccess(owner.0 as _, 0) }
    }

    fn wait_for_context(&self) -> Outcome {
        // SAFETY: takes no pointer.
        unsafe { self.0.cuCtxSynchronize() }
    }

    fn memory_info(&self) -> Outcome<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: writes to locals.
        unsafe { self.0.cuMemGetInfo(&mut free, &mut total) }.map(|()| (free, total))
    }

    fn host_bytes_available(&self) -> usize {
        host_memory::available("/".as_ref())
    }

    fn granularity(&self, device: usize, kind: Granularity) -> Outcome<usize> {
        use sys::CUmemAllocationGranularity_flags as Flags;
        let kind = match kind {
            Granularity::Minimum => Flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM,
            Granularity::Recommended => Flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
        };
        let (properties, mut bytes) = (ChunkProperties::new(device, ChunkFlags::default()), 0);
        // SAFETY: reads one local and writes to another.
        unsafe { self.0.cuMemGetAllocationGranularity(&mut bytes, &properties, kind as _) }?;
        Ok(bytes)
    }

    fn reserve(&self, len: usize, align: usize) -> Outcome<Address> {
        let mut start = 0;
        // SAFETY: writes to a local.
        unsafe { self.0.cuMemAddressReserve(&mut start, len, align, 0, 0) }.map(|()| Address(start))
    }

    fn free_reservation(&self, span: Span) -> Outcome {
        // SAFETY: the span is a whole reservation.
        unsafe { self.0.cuMemAddressFree(span.start.0, span.len()) }
    }

    fn create_chunk(&self, device: usize, len: usize, flags: ChunkFlags) -> Outcome<RawChunk> {
        // The node that is nearest to the device, which is -1 on a host without NUMA.
        const HOST_NUMA_ID: c_uint = 134;
        let place = if flags.on_host {
            self.attribute(device, HOST_NUMA_ID)?.max(0) as usize
        } else {
            device
        };
        let (properties, mut chunk) = (ChunkProperties::new(place, flags), 0);
        // SAFETY: reads one local and writes to another.
        unsafe { self.0.cuMemCreate(&mut chunk, len, &properties, 0) }.map(|()| RawChunk(chunk))
    }

    fn export_chunk(&self, chunk: RawChunk) -> Outcome<Descriptor> {
        chunks::export(&self.0, chunk)
    }

    fn import_chunk(&self, descriptor: BorrowedDescriptor<'_>) -> Outcome<RawChunk> {
        chunks::import(&self.0, descriptor)
    }

    fn release_chunk(&self, chunk: RawChunk) -> Outcome {
        // SAFETY: the handle is live, and this is its last use.
        unsafe { self.0.cuMemRelease(chunk.0) }
    }

    fn map(&self, span: Span, chunk: RawChunk) -> Outcome {
        // SAFETY: the handle is live, and the span lies in one of the caller's reservations.
        unsafe { self.0.cuMemMap(span.start.0, span.len(), 0, chunk.0, 0) }
    }

    fn set_access(&self, span: Span, device: usize) -> Outcome {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(device), flags };
        // SAFETY: reads one descriptor, which is a local.
        unsafe { self.0.cuMemSetAccess(span.start.0, span.len(), &access, 1) }
    }

    fn unmap(&self, span: Span) -> Outcome {
        // SAFETY: the span is one of the caller's mappings.
        unsafe { self.0.cuMemUnmap(span.start.0, span.len()) }
    }

    fn allocate_segment(&self, len: usize) -> Outcome<Address> {
        let mut base = 0;
        // SAFETY: writes to a local.
        unsafe { self.0.cuMemAlloc(&mut base, len) }.map(|()| Address(base))
    }

    fn free_segment(&self, base: Address) -> Outcome {
        // SAFETY: the address came from `allocate_segment`, and this is its last use.
        unsafe { self.0.cuMemFree(base.0) }
    }

    fn allocate_host(&self, len: usize) -> Outcome<RawHost> {
        let mut base = ptr::null_mut();
        // SAFETY: writes to a local.
        unsafe { self.0.cuMemHostAlloc(&mut base, len, 0) }.map(|()| RawHost(base as usize))
    }

    fn free_host(&self, base: RawHost) -> Outcome {
        // SAFETY: the address came from `allocate_host`, and this is its last use.
        unsafe { self.0.cuMemFreeHost(base.0 as _) }
    }

    fn copy(&self, way: Direction, span: Span, host: RawHost, stream: RawStream) -> Outcome {
        let (device, len, stream) = (span.start.0, span.len(), stream.0 as _);
        // SAFETY: the stream is live, and so are the host's bytes, to which nobody has a reference.
        unsafe {
            match way {
                Direction::ToHost => self.0.cuMemcpyDtoHAsync(host.0 as _, device, len, stream),
                Direction::ToDevice => self.0.cuMemcpyHtoDAsync(device, host.0 as _, len, stream),
            }
        }
    }

    fn copy_within(&self, from: Span, to: Address, stream: RawStream) -> Outcome {
        // SAFETY: the stream is live, and the driver checks both ranges.
        unsafe { self.0.cuMemcpyDtoDAsync(to.0, from.start.0, from.len(), stream.0 as _) }
    }

    fn create_stream(&self) -> Outcome<RawStream> {
        let (flags, mut stream) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING, ptr::null_mut());
        // SAFETY: writes to a local.
        unsafe { self.0.cuStreamCreate(&mut stream, flags as _) }?;
        Ok(RawStream(stream as usize))
    }

    fn destroy_stream(&self, stream: RawStream) -> Outcome {
        // SAFETY: the stream is live, and this is its last use.
        unsafe { self.0.cuStreamDestroy(stream.0 as _) }
    }

    fn wait_for_stream(&self, stream: RawStream) -> Outcome {
        // SAFETY: the stream is live.
        unsafe { self.0.cuStreamSynchronize(stream.0 as _) }
    }

    fn stream_context(&self, stream: RawStream) -> Outcome<RawContext> {
        let mut context = ptr::null_mut();
        // SAFETY: the stream is live; writes to a local.
        unsafe { self.0.cuStreamGetCtx(stream.0 as _, &mut context) }?;
        Ok(RawContext(context as usize))
    }

    fn make_stream_wait(&self, stream: RawStream, event: RawEvent) -> Outcome {
        // SAFETY: the stream and the event are live.
        unsafe { self.0.cuStreamWaitEvent(stream.0 as _, event.0 as _, 0) }
    }

    fn create_event(&self) -> Outcome<RawEvent> {
        let (flags, mut event) = (sys::CUevent_flags::CU_EVENT_DISABLE_TIMING, ptr::null_mut());
        // SAFETY: writes to a local.
        unsafe { self.0.cuEventCreate(&mut event, flags as _) }.map(|()| RawEvent(event as usize))
    }

    fn destroy_event(&self, event: RawEvent) -> Outcome {
        // SAFETY: the event is live, and this is its last use.
        unsafe { self.0.cuEventDestroy(event.0 as _) }
    }

    fn record_event(&self, event: RawEvent, stream: RawStream) -> Outcome {
        // SAFETY: the event and the stream are live.
        unsafe { self.0.cuEventRecord(event.0 as _, stream.0 as _) }
    }

    fn event_has_passed(&self, event: RawEvent) -> Outcome<bool> {
        // SAFETY: the event is live.
        match unsafe { self.0.cuEventQuery(event.0 as _) } {
            Err(error) if error.code == code::NOT_READY => Ok(false),
            other => other.map(|()| true),
        }
    }

    fn wait_for_event(&self, event: RawEvent) -> Outcome {
        // SAFETY: the event is live.
        unsafe { self.0.cuEventSynchronize(event.0 as _) }
    }

    fn exchange_capture_mode(&self, mut mode: CaptureMode) -> Outcome<CaptureMode> {
        // SAFETY: reads and writes a local.
        unsafe { self.0.cuThreadExchangeStreamCaptureMode(&mut mode.0) }.map(|()| mode)
    }

    fn is_capturing(&self, stream: RawStream) -> Outcome<bool> {
        let mut status = 0;
        // SAFETY: the stream is live; writes to a local.
        unsafe { self.0.cuStreamIsCapturing(stream.0 as _, &mut status) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE as u32)
    }

    fn capture_id(&self, stream: RawStream) -> Outcome<Option<CaptureId>> {
        let (mut status, mut id) = (0, 0);
        // SAFETY: the stream is live; writes to locals.
        unsafe { self.0.cuStreamGetCaptureInfo(stream.0 as _, &mut status, &mut id) }?;
        let active = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
        Ok((status == active as u32).then_some(CaptureId(id)))
    }

    fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Outcome {
        // SAFETY: the stream is live.
        unsafe { self.0.cuStreamBeginCapture(stream.0 as _, mode.0) }
    }

    fn end_capture(&self, stream: RawStream) -> Outcome<RawGraph> {
        let mut graph = ptr::null_mut();
        // SAFETY: the stream is live; writes to a local.
        unsafe { self.0.cuStreamEndCapture(stream.0 as _, &mut graph) }?;
        Ok(RawGraph(graph as usize))
    }

    fn destroy_graph(&self, graph: RawGraph) -> Outcome {
        // SAFETY: the graph is live, and this is its last use.
        unsafe { self.0.cuGraphDestroy(graph.0 as _) }
    }

    fn instantiate(&self, RawGraph(graph): RawGraph) -> Outcome<RawExecutable> {
        let mut made = ptr::null_mut();
        // SAFETY: the graph is live; writes to a local, and to no log. Flags came with driver 11.4.
        unsafe {
            if self.0.has("cuGraphInstantiateWithFlags") {
                self.0.cuGraphInstantiateWithFlags(&mut made, graph as _, 0)
            } else {
                self.0.cuGraphInstantiate(
                    &mut made,
                    graph as _,
                    ptr::null_mut(),
                    ptr::null_mut(),
                    0,
                )
            }
        }?;
        Ok(RawExecutable(made as usize))
    }

    fn destroy_executable(&self, executable: RawExecutable) -> Outcome {
        // SAFETY: the handle is live, and this is its last use.
        unsafe { self.0.cuGraphExecDestroy(executable.0 as _) }
    }

    fn launch(&self, executable: RawExecutable, stream: RawStream) -> Outcome {
        // SAFETY: both handles are live. `Graph::launch`'s caller answers for what the graph uses.
        unsafe { self.0.cuGraphLaunch(executable.0 as _, stream.0 as _) }
    }
}
