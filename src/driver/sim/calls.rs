//! The simulated driver's side of the [`Driver`] trait.

use std::sync::PoisonError;

use super::queues::{Position, QueueId};
use super::{Answer, Calls, Refusal, SimDriver, State, require};
use crate::driver::{
    Attribute, BorrowedDescriptor, CaptureId, CaptureMode, ChunkFlags, Descriptor, Direction,
    Driver, Granularity, Outcome, RawChunk, RawContext, RawEvent, RawExecutable, RawGraph, RawHost,
    RawStream,
};
use crate::error::DriverError;
use crate::error::code::{
    CAPTURE_UNSUPPORTED, INVALID_CONTEXT, INVALID_VALUE, NOT_FOUND, NOT_SUPPORTED,
};
use crate::units::{Address, Span};

impl SimDriver {
    /// Counts a call, lets the faults at it, runs it, and notes any rule that it broke.
    fn call<T>(
        &self,
        kind: Calls,
        call: &'static str,
        body: impl FnOnce(&mut State) -> Answer<T>,
    ) -> Outcome<T> {
        let mut state = self.state();
        if let Some((_, action)) = state.interruption.take_if(|(name, _)| *name == call) {
            drop(state);
            action();
            state = self.state();
        }
        let state = &mut *state;
        *(if kind == Calls::CAPTURE_QUERY {
            &mut state.capture_queries
        } else {
            &mut state.calls
        }) += 1;
        state.names_called.insert(call);
        let struck = state.faults.iter_mut().filter_map(|fault| fault.strike(kind)).min();
        let answer = match struck {
            Some(code) => Err(Refusal::blameless(code)),
            None => self.require_support(kind).and_then(|()| body(state)),
        };
        answer.map_err(|Refusal { code, broken }| {
            state.violations.extend(broken.map(|rule| format!("{call}: {rule}")));
            DriverError { call, code }
        })
    }

    /// Like [`Self::call`], for a call that needs a current context. `body` gets its device.
    fn call_in_context<T>(
        &self,
        kind: Calls,
        call: &'static str,
        body: impl FnOnce(&mut State, usize) -> Answer<T>,
    ) -> Outcome<T> {
        self.call(kind, call, |state| {
            let device = state.current_device();
            body(state, device.ok_or_else(|| Refusal::rule(INVALID_CONTEXT, "no current context"))?)
        })
    }

    /// Like [`Self::call`], for a call on a stream. Only a default stream needs a context.
    fn call_on<T>(
        &self,
        kind: Calls,
        call: &'static str,
        stream: RawStream,
        body: impl FnOnce(&mut State, QueueId) -> Answer<T>,
    ) -> Outcome<T> {
        if stream.0 > RawStream::PER_THREAD.0 {
            return self.call(kind, call, |state| body(state, state.queues.find_created(stream)?));
        }
        self.call_in_context(kind, call, |state, at| body(state, state.queues.find(stream, at)?))
    }

    fn require_captures(&self) -> Answer {
        if self.0.config.driver_version < 10010 {
            Err(Refusal::blameless(NOT_FOUND))
        } else {
            Ok(())
        }
    }

    fn require_support(&self, kind: Calls) -> Answer {
        if (Calls::CAPTURE_QUERY | Calls::CAPTURE | Calls::GRAPH).contains(kind) {
            self.require_captures()?;
        }
        if Calls::VMM.intersects(kind) {
            require(self.0.config.has_vmm_symbols(), NOT_FOUND, "the library lacks this symbol")?;
            require(self.0.config.vmm_attribute, NOT_SUPPORTED, "the device lacks support")?;
        }
        Ok(())
    }

    /// Runs the streams up to `position`, and blocks while one of them is paused.
    fn wait_for(&self, position: &Position) {
        let mut state = self.state();
        state.waits += u64::from(!state.queues.has_reached(position));
        while !state.queues.try_run_to(position) {
            state = self.0.progress.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        self.0.progress.notify_all();
    }
}

impl State {
    /// The real driver allows this, and the kernels then fault or write to someone else's memory.
    fn note_use_after(&mut self, call: &str, span: Span) {
        if self.queues.is_in_use(span) {
            self.violations.push(format!("{call}: queued work still uses {span:?}"));
        }
    }
}

impl Driver for SimDriver {
    fn init(&self) -> Outcome {
        self.call(Calls::INIT, "cuInit", |_| Ok(()))
    }

    fn version(&self) -> Outcome<u32> {
        self.call(Calls::DEVICE_INFO, "cuDriverGetVersion", |_| Ok(self.0.config.driver_version))
    }

    fn missing_vmm_symbol(&self) -> Option<&'static str> {
        (!self.0.config.has_vmm_symbols()).then_some("cuMemGetAllocationGranularity")
    }

    fn device_count(&self) -> Outcome<usize> {
        self.call(Calls::DEVICE_INFO, "cuDeviceGetCount", |_| Ok(self.0.config.devices))
    }

    #[cfg(feature = "cli")]
    fn device_name(&self, _device: usize) -> Outcome<String> {
        self.call(Calls::DEVICE_INFO, "cuDeviceGetName", |_| Ok("a simulated device".into()))
    }

    fn device_uuid(&self, device: usize) -> Outcome<u128> {
        self.call(Calls::DEVICE_INFO, "cuDeviceGetUuid", |_| Ok(device as u128))
    }

    fn has(&self, _device: usize, attribute: Attribute) -> Outcome<bool> {
        self.call(Calls::DEVICE_INFO, "cuDeviceGetAttribute", |_| match attribute {
            Attribute::Vmm => Ok(self.0.config.vmm_attribute),
            Attribute::Integrated => Ok(self.0.config.integrated),
            Attribute::Descriptors => Ok(self.0.config.descriptors),
            Attribute::Fabric => Ok(self.0.config.fabric),
            Attribute::Rdma => Ok(self.0.config.rdma),
        })
    }

    fn compute_major(&self, _device: usize) -> Outcome<u32> {
        self.call(Calls::DEVICE_INFO, "cuDeviceGetAttribute", |_| Ok(self.0.config.compute_major))
    }

    fn retain_primary_context(&self, device: usize) -> Outcome<RawContext> {
        self.call(Calls::CONTEXT, "cuDevicePrimaryCtxRetain", |state| {
            require(device < self.0.config.devices, INVALID_VALUE, "no such device")?;
            state.retained.push(device);
            Ok(RawContext(device))
        })
    }

    fn release_primary_context(&self, device: usize) -> Outcome {
        self.call(Calls::CONTEXT, "cuDevicePrimaryCtxRelease", |state| {
            let at = state.retained.iter().position(|&retained| retained == device);
            state
                .retained
                .remove(at.ok_or_else(|| Refusal::rule(INVALID_CONTEXT, "not retained"))?);
            Ok(())
        })
    }

    fn push_context(&self, RawContext(device): RawContext) -> Outcome {
        self.call(Calls::CONTEXT, "cuCtxPushCurrent", |state| {
            require(state.retained.contains(&device), INVALID_CONTEXT, "not retained")?;
            state.push_device(device);
            Ok(())
        })
    }

    fn pop_context(&self) -> Outcome {
        self.call_in_context(Calls::CONTEXT, "cuCtxPopCurrent", |state, _| {
            state.pop_device();
            Ok(())
        })
    }

    fn current_context(&self) -> Outcome<Option<RawContext>> {
        self.call(Calls::CONTEXT, "cuCtxGetCurrent", |it| Ok(it.current_device().map(RawContext)))
    }

    fn current_device(&self) -> Outcome<Option<usize>> {
        self.call(Calls::CONTEXT, "cuCtxGetDevice", |state| Ok(state.current_device()))
    }

    fn can_access_peer(&self, device: usize, owner: usize) -> Outcome<bool> {
        self.call(Calls::DEVICE_INFO, "cuDeviceCanAccessPeer", |_| {
            Ok(self.0.config.peer_access && device != owner)
        })
    }

    fn enable_peer_access(&self, RawContext(owner): RawContext) -> Outcome {
        self.call_in_context(Calls::CONTEXT, "cuCtxEnablePeerAccess", |state, device| {
            state.memory.enable_peer(&self.0.config, device, owner)
        })
    }

    fn wait_for_context(&self) -> Outcome {
        self.call_in_context(Calls::SYNCHRONIZE, "cuCtxSynchronize", |state, device| {
            state.captures.require_none_on(device)?;
            Ok(state.queues.end_of_all(|stream| stream.device() == device))
        })
        .map(|end| self.wait_for(&end))
    }

    fn memory_info(&self) -> Outcome<(usize, usize)> {
        self.call_in_context(Calls::MEMORY_INFO, "cuMemGetInfo", |state, device| {
            let config = &self.0.config;
            let free = state.memory.free_bytes(config, device);
            Ok((if config.integrated { free / 2 } else { free }, config.device_bytes))
        })
    }

    fn host_bytes_available(&self) -> usize {
        self.state().memory.free_host_bytes(&self.0.config)
    }

    fn granularity(&self, _device: usize, kind: Granularity) -> Outcome<usize> {
        self.call(Calls::GRANULARITY, "cuMemGetAllocationGranularity", |_| match kind {
            Granularity::Minimum => Ok(self.0.config.minimum_granularity),
            Granularity::Recommended => Ok(self.0.config.recommended_granularity),
        })
    }

    fn reserve(&self, len: usize, align: usize) -> Outcome<Address> {
        self.call(Calls::RESERVE, "cuMemAddressReserve", |state| {
            state.memory.reserve(&self.0.config, len, align)
        })
    }

    fn free_reservation(&self, span: Span) -> Outcome {
        self.call(Calls::ADDRESS_FREE, "cuMemAddressFree", |state| {
            state.memory.free_reservation(span)
        })
    }

    fn create_chunk(&self, device: usize, len: usize, flags: ChunkFlags) -> Outcome<RawChunk> {
        let mut kind = Calls::CREATE;
        kind.set(Calls::FABRIC_CREATE, flags.fabric);
        self.call(kind, "cuMemCreate", |state| {
            state.memory.create(&self.0.config, device, len, flags)
        })
    }

    fn export_chunk(&self, chunk: RawChunk) -> Outcome<Descriptor> {
        self.call(Calls::SHARE, "cuMemExportToShareableHandle", |state| state.export(chunk))
    }

    fn import_chunk(&self, descriptor: BorrowedDescriptor<'_>) -> Outcome<RawChunk> {
        self.call(Calls::SHARE, "cuMemImportFromShareableHandle", |state| state.import(descriptor))
    }

    fn release_chunk(&self, chunk: RawChunk) -> Outcome {
        self.call(Calls::RELEASE, "cuMemRelease", |state| state.memory.release(chunk))
    }

    fn map(&self, span: Span, chunk: RawChunk) -> Outcome {
        self.call(Calls::MAP, "cuMemMap", |state| state.memory.map(&self.0.config, span, chunk))
    }

    fn set_access(&self, span: Span, device: usize) -> Outcome {
        let mut kind = Calls::SET_ACCESS;
        kind.set(Calls::RDMA_ACCESS, self.state().memory.has_rdma_in(span));
        self.call(kind, "cuMemSetAccess", |state| {
            state.memory.set_access(&self.0.config, span, device)
        })
    }

    fn unmap(&self, span: Span) -> Outcome {
        self.call(Calls::UNMAP, "cuMemUnmap", |state| {
            state.memory.unmap(span).map(|()| state.note_use_after("cuMemUnmap", span))
        })
    }

    fn allocate_segment(&self, len: usize) -> Outcome<Address> {
        self.call_in_context(Calls::ALLOC, "cuMemAlloc", |state, device| {
            state.captures.require_relaxed()?;
            state.memory.allocate_segment(&self.0.config, device, len)
        })
    }

    /// Waits for the whole device, as the real call does.
    fn free_segment(&self, base: Address) -> Outcome {
        self.call_in_context(Calls::FREE, "cuMemFree", |state, device| {
            state.captures.require_relaxed()?;
            let span = state.memory.free_segment(base)?;
            state.note_use_after("cuMemFree", span);
            Ok(state.queues.end_of_all(|stream| stream.device() == device))
        })
        .map(|end| self.wait_for(&end))
    }

    fn allocate_host(&self, len: usize) -> Outcome<RawHost> {
        self.call_in_context(Calls::HOST_MEMORY, "cuMemHostAlloc", |it, _| it.allocate_host(len))
    }

    fn free_host(&self, base: RawHost) -> Outcome {
        self.call_in_context(Calls::HOST_MEMORY, "cuMemFreeHost", |state, _| state.free_host(base))
    }

    fn copy(&self, way: Direction, span: Span, host: RawHost, stream: RawStream) -> Outcome {
        self.call_on(Calls::COPY, "cuMemcpyAsync", stream, |it, id| it.copy(way, span, host, id))
    }

    fn copy_within(&self, from: Span, to: Address, stream: RawStream) -> Outcome {
        self.call_on(Calls::COPY, "cuMemcpyDtoDAsync", stream, |it, id| {
            it.copy_within(from, to, id)
        })
    }

    fn create_stream(&self) -> Outcome<RawStream> {
        self.call_in_context(Calls::STREAM, "cuStreamCreate", |state, device| {
            Ok(state.queues.create_stream(device))
        })
    }

    fn destroy_stream(&self, stream: RawStream) -> Outcome {
        self.call(Calls::STREAM, "cuStreamDestroy", |state| state.queues.destroy_stream(stream))
    }

    fn wait_for_stream(&self, stream: RawStream) -> Outcome {
        self.call_on(Calls::SYNCHRONIZE, "cuStreamSynchronize", stream, |state, id| {
            state.captures.require_relaxed()?;
            state.captures.require_outside(id).map(|()| state.queues.end(id))
        })
        .map(|end| self.wait_for(&end))
    }

    fn stream_context(&self, stream: RawStream) -> Outcome<RawContext> {
        self.call_on(Calls::STREAM, "cuStreamGetCtx", stream, |_, id| Ok(RawContext(id.device())))
    }

    fn make_stream_wait(&self, stream: RawStream, event: RawEvent) -> Outcome {
        self.call_on(Calls::STREAM, "cuStreamWaitEvent", stream, |state, id| {
            state.make_wait(id, &state.place(event)?)
        })
    }

    fn create_event(&self) -> Outcome<RawEvent> {
        self.call_in_context(Calls::EVENT, "cuEventCreate", |state, at| Ok(state.create_event(at)))
    }

    fn destroy_event(&self, event: RawEvent) -> Outcome {
        self.call(Calls::EVENT, "cuEventDestroy", |state| state.destroy_event(event))
    }

    fn record_event(&self, event: RawEvent, stream: RawStream) -> Outcome {
        self.call_on(Calls::EVENT, "cuEventRecord", stream, |state, id| state.record(event, id))
    }

    fn event_has_passed(&self, event: RawEvent) -> Outcome<bool> {
        self.call(Calls::QUERY, "cuEventQuery", |state| {
            state.position(event).map(|position| state.queues.has_reached(&position))
        })
    }

    fn wait_for_event(&self, event: RawEvent) -> Outcome {
        self.call(Calls::SYNCHRONIZE, "cuEventSynchronize", |state| state.position(event))
            .map(|position| self.wait_for(&position))
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> Outcome<CaptureMode> {
        self.call(Calls::CONTEXT, "cuThreadExchangeStreamCaptureMode", |state| {
            self.require_captures().map(|()| state.captures.exchange_mode(mode))
        })
    }

    fn is_capturing(&self, stream: RawStream) -> Outcome<bool> {
        self.call_on(Calls::CAPTURE_QUERY, "cuStreamIsCapturing", stream, |state, id| {
            state.captures.is_capturing(id)
        })
    }

    fn capture_id(&self, stream: RawStream) -> Outcome<Option<CaptureId>> {
        self.call_on(Calls::CAPTURE, "cuStreamGetCaptureInfo", stream, |state, id| {
            Ok(state.captures.id(id))
        })
    }

    fn begin_capture(&self, stream: RawStream, mode: CaptureMode) -> Outcome {
        self.call_on(Calls::CAPTURE, "cuStreamBeginCapture", stream, |state, id| {
            state.captures.begin(id, mode)
        })
    }

    fn end_capture(&self, stream: RawStream) -> Outcome<RawGraph> {
        self.call_on(Calls::CAPTURE, "cuStreamEndCapture", stream, |state, id| {
            state.captures.end(id)
        })
    }

    fn destroy_graph(&self, graph: RawGraph) -> Outcome {
        self.call(Calls::GRAPH, "cuGraphDestroy", |state| state.captures.destroy_graph(graph))
    }

    fn instantiate(&self, graph: RawGraph) -> Outcome<RawExecutable> {
        self.call_in_context(Calls::GRAPH, "cuGraphInstantiate", |state, _| {
            state.captures.instantiate(graph)
        })
    }

    fn destroy_executable(&self, executable: RawExecutable) -> Outcome {
        self.call(Calls::GRAPH, "cuGraphExecDestroy", |state| {
            state.captures.destroy_executable(executable)
        })
    }

    fn launch(&self, executable: RawExecutable, stream: RawStream) -> Outcome {
        self.call_on(Calls::GRAPH, "cuGraphLaunch", stream, |state, id| {
            require(!state.captures.is_capturing(id)?, CAPTURE_UNSUPPORTED, "it is in a capture")?;
            state.captures.kernels(executable)?.into_iter().for_each(|it| state.launch(id, it));
            Ok(())
        })
    }
}
