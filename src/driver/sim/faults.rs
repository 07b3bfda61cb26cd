//! Making chosen calls fail.

bitflags::bitflags! {
    /// A set of driver calls.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Calls: u64 {
        /// `cuInit`.
        const INIT = 1;
        /// Asking for the driver's version, the number of devices, or a device's name, identity,
        /// attributes or peers.
        const DEVICE_INFO = 1 << 1;
        /// Retaining, releasing, pushing and popping a context, giving it peer access, and setting
        /// the thread's capture mode.
        const CONTEXT = 1 << 2;
        /// `cuMemGetInfo`.
        const MEMORY_INFO = 1 << 3;
        /// `cuMemGetAllocationGranularity`.
        const GRANULARITY = 1 << 4;
        /// `cuMemAddressReserve`.
        const RESERVE = 1 << 5;
        /// `cuMemAddressFree`.
        const ADDRESS_FREE = 1 << 6;
        /// `cuMemCreate`.
        const CREATE = 1 << 7;
        /// `cuMemRelease`.
        const RELEASE = 1 << 8;
        /// `cuMemMap`.
        const MAP = 1 << 9;
        /// `cuMemSetAccess`.
        const SET_ACCESS = 1 << 10;
        /// `cuMemUnmap`.
        const UNMAP = 1 << 11;
        /// `cuMemAlloc`.
        const ALLOC = 1 << 12;
        /// `cuMemFree`.
        const FREE = 1 << 13;
        /// Creating and destroying a stream, asking for its context, and making it wait.
        const STREAM = 1 << 14;
        /// Creating, recording and destroying an event.
        const EVENT = 1 << 15;
        /// `cuEventQuery`.
        const QUERY = 1 << 16;
        /// Waiting for an event, a stream or a context.
        const SYNCHRONIZE = 1 << 17;
        /// `cuStreamIsCapturing`.
        const CAPTURE_QUERY = 1 << 18;
        /// Beginning and ending a capture, and asking for its id.
        const CAPTURE = 1 << 19;
        /// Instantiating, launching and destroying a graph.
        const GRAPH = 1 << 20;
        /// `cuMemHostAlloc` and `cuMemFreeHost`.
        const HOST_MEMORY = 1 << 21;
        /// Copies.
        const COPY = 1 << 22;
        /// Exporting and importing a chunk.
        const SHARE = 1 << 23;
        /// The calls of `cuMemSetAccess` that are on an RDMA-capable chunk.
        #[doc(hidden)]
        const RDMA_ACCESS = 1 << 24;
        /// The calls of `cuMemCreate` that ask for a fabric handle.
        #[doc(hidden)]
        const FABRIC_CREATE = 1 << 25;

        /// The calls that came with driver 10.2.
        const VMM = Self::GRANULARITY.bits() | Self::RESERVE.bits() | Self::ADDRESS_FREE.bits()
            | Self::CREATE.bits() | Self::RELEASE.bits()
            | Self::MAP.bits() | Self::SET_ACCESS.bits() | Self::UNMAP.bits() | Self::SHARE.bits();
    }
}

/// A failure to [inject](super::SimDriver::inject). A call that fails has no effect.
///
/// ```
/// use cuvmm::sim::{Calls, Fault, SimDriver};
///
/// // The third `cuMemMap` from now, and only that one, says that memory is out.
/// SimDriver::default().inject(Fault::new(Calls::MAP, 2).after(2).once());
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fault {
    calls: Calls,
    code: u32,
    spared: u64,
    strikes: u64,
}

impl Fault {
    /// Each of `calls` returns the `CUresult` numbered `code`, from now on.
    pub fn new(calls: Calls, code: u32) -> Self {
        Self { calls, code, spared: 0, strikes: u64::MAX }
    }

    /// Lets this many of the calls through first.
    pub fn after(self, calls: u64) -> Self {
        Self { spared: calls, ..self }
    }

    /// Fails one call, and then no more.
    pub fn once(self) -> Self {
        Self { strikes: 1, ..self }
    }

    /// Counts a call, and gives the code if it is to fail.
    pub(super) fn strike(&mut self, call: Calls) -> Option<u32> {
        if !self.calls.intersects(call) {
            return None;
        }
        if self.spared > 0 {
            self.spared -= 1;
            return None;
        }
        self.strikes = self.strikes.checked_sub(1)?;
        Some(self.code)
    }
}
