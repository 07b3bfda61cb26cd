//! The shape of a simulated machine.

use crate::units::{MAX_BYTES, MIB};

/// What a [`SimDriver`](super::SimDriver) pretends to be.
///
/// The default is driver 13.0 with one device of 80 GiB, compute capability 9.0 and a granularity
/// of 2 MiB.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SimConfig {
    pub(super) devices: usize,
    pub(super) device_bytes: usize,
    pub(super) host_bytes: usize,
    pub(super) minimum_granularity: usize,
    pub(super) recommended_granularity: usize,
    pub(super) driver_version: u32,
    pub(super) compute_major: u32,
    pub(super) vmm_symbols: bool,
    pub(super) vmm_attribute: bool,
    pub(super) integrated: bool,
    pub(super) peer_access: bool,
    pub(super) descriptors: bool,
    pub(super) fabric: bool,
    pub(super) rdma: bool,
    pub(super) max_reservation: usize,
    pub(super) misaligns_segments: bool,
}

impl Default for SimConfig {
    fn default() -> Self {
        Self {
            devices: 1,
            device_bytes: 80 << 30,
            host_bytes: MAX_BYTES,
            minimum_granularity: 2 * MIB,
            recommended_granularity: 2 * MIB,
            driver_version: 13000,
            compute_major: 9,
            vmm_symbols: true,
            vmm_attribute: true,
            integrated: false,
            peer_access: true,
            descriptors: true,
            fabric: false,
            rdma: true,
            max_reservation: MAX_BYTES,
            misaligns_segments: false,
        }
    }
}

impl SimConfig {
    /// How many devices there are.
    pub fn devices(self, devices: usize) -> Self {
        Self { devices, ..self }
    }

    /// Each device's memory.
    pub fn device_bytes(self, device_bytes: usize) -> Self {
        Self { device_bytes, ..self }
    }

    /// What the host has for chunks. To take more is a violation, as a real process would be killed.
    pub fn host_bytes(self, host_bytes: usize) -> Self {
        Self { host_bytes, ..self }
    }

    /// What `cuMemGetAllocationGranularity` reports. Calls must keep to the minimum.
    pub fn granularity(self, minimum: usize, recommended: usize) -> Self {
        Self { minimum_granularity: minimum, recommended_granularity: recommended, ..self }
    }

    /// The version as CUDA writes it: 10010 is 10.1. Below 12020 there are no chunks on the host.
    /// Below 10020 the virtual memory functions are absent, and below 10010 those for captures.
    pub fn driver_version(self, driver_version: u32) -> Self {
        Self { driver_version, ..self }
    }

    /// The 9 of compute capability 9.0.
    #[doc(hidden)]
    pub fn compute_major(self, compute_major: u32) -> Self {
        Self { compute_major, ..self }
    }

    /// Whether the library has the virtual memory functions that its version promises.
    pub fn vmm_symbols(self, vmm_symbols: bool) -> Self {
        Self { vmm_symbols, ..self }
    }

    /// Whether the devices support virtual memory management.
    pub fn vmm_attribute(self, vmm_attribute: bool) -> Self {
        Self { vmm_attribute, ..self }
    }

    /// Whether the devices share the host's memory. `cuMemGetInfo` then reports only half of what
    /// can be had, as a real one leaves out what the host would give up.
    pub fn integrated(self, integrated: bool) -> Self {
        Self { integrated, ..self }
    }

    /// Whether the devices can be given access to one another's memory.
    pub fn peer_access(self, peer_access: bool) -> Self {
        Self { peer_access, ..self }
    }

    /// Whether chunks can be made exportable, as descriptors and as fabric handles. The default is
    /// the first alone.
    #[doc(hidden)]
    pub fn handle_types(self, descriptors: bool, fabric: bool) -> Self {
        Self { descriptors, fabric, ..self }
    }

    /// Whether chunks can be made RDMA-capable.
    pub fn rdma(self, rdma: bool) -> Self {
        Self { rdma, ..self }
    }

    /// The largest address range that one call can reserve.
    #[doc(hidden)]
    pub fn max_reservation(self, max_reservation: usize) -> Self {
        Self { max_reservation, ..self }
    }

    /// Whether `cuMemAlloc` aligns to no more than it promises.
    #[doc(hidden)]
    pub fn misaligns_segments(self, misaligns_segments: bool) -> Self {
        Self { misaligns_segments, ..self }
    }

    pub(super) fn has_vmm_symbols(&self) -> bool {
        self.vmm_symbols && self.driver_version >= 10020
    }
}
