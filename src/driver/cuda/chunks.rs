//! What the driver is told of a chunk, and chunks as descriptors.

use std::ffi::{c_int, c_uint};
use std::mem;

use cudarc::driver::sys;

use super::symbols::Symbols;
use crate::driver::{BorrowedDescriptor, ChunkFlags, Descriptor, Outcome, RawChunk};
use crate::error::{DriverError, code};

/// Bits of `CUmemAllocationHandleType`.
const POSIX_DESCRIPTOR: c_uint = 1;
const FABRIC_HANDLE: c_uint = 8;

/// Values of `CUmemLocationType`. Bindings before 12.2 lack the second.
const DEVICE: c_uint = 1;
const HOST_NUMA: c_uint = 3;

/// `CUmemLocation`.
#[repr(C)]
struct Location {
    kind: c_uint,
    id: c_int,
}

/// `CUmemAllocationProp`. cudarc's has an enum for the handle types, which can't hold two.
#[repr(C)]
pub(super) struct ChunkProperties {
    kind: sys::CUmemAllocationType,
    handle_types: c_uint,
    location: Location,
    windows_attributes: usize,
    compression: u8,
    is_rdma_capable: u8,
    reserved: [u8; 6],
}

const _: () = assert!(size_of::<ChunkProperties>() == size_of::<sys::CUmemAllocationProp>());

impl ChunkProperties {
    /// `place` is a device's ordinal or, for a chunk on the host, a NUMA node.
    pub fn new(place: usize, flags: ChunkFlags) -> Self {
        let ChunkFlags { descriptors, fabric, rdma, on_host } = flags;
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        Self {
            kind: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handle_types: bit(descriptors, POSIX_DESCRIPTOR) | bit(fabric, FABRIC_HANDLE),
            location: Location {
                kind: if on_host { HOST_NUMA } else { DEVICE },
                id: place as c_int,
            },
            windows_attributes: 0,
            compression: 0,
            is_rdma_capable: rdma.into(),
            reserved: [0; 6],
        }
    }
}

pub(super) fn location(device: usize) -> sys::CUmemLocation {
    // SAFETY: in every version the struct is the type and then an `int`, which newer bindings wrap
    // in a union under another name. `transmute` checks the size.
    unsafe { mem::transmute(Location { kind: DEVICE, id: device as c_int }) }
}

#[cfg(not(windows))]
pub(super) fn export(symbols: &Symbols, RawChunk(chunk): RawChunk) -> Outcome<Descriptor> {
    let mut number: c_int = -1;
    let place = (&raw mut number).cast();
    // SAFETY: the handle is live; writes an `int` to a local.
    unsafe { symbols.cuMemExportToShareableHandle(place, chunk, POSIX_DESCRIPTOR, 0) }?;
    let failure = |code| DriverError { call: "cuMemExportToShareableHandle", code };
    if number < 0 {
        return Err(failure(code::INVALID_HANDLE));
    }
    // SAFETY: the driver has opened it for us to close.
    let opened: Descriptor = unsafe { std::os::fd::FromRawFd::from_raw_fd(number) };
    // The copy is closed on `exec`, which the driver doesn't promise of its own.
    opened.try_clone().map_err(|_| failure(code::OPERATING_SYSTEM))
}

#[cfg(not(windows))]
pub(super) fn import(symbols: &Symbols, descriptor: BorrowedDescriptor<'_>) -> Outcome<RawChunk> {
    let (number, mut chunk) = (std::os::fd::AsRawFd::as_raw_fd(&descriptor) as usize, 0);
    // SAFETY: writes to a local. The descriptor is open, and goes by value in place of a pointer.
    unsafe { symbols.cuMemImportFromShareableHandle(&mut chunk, number as _, POSIX_DESCRIPTOR) }?;
    Ok(RawChunk(chunk))
}

#[cfg(windows)]
pub(super) fn export(_: &Symbols, _: RawChunk) -> Outcome<Descriptor> {
    Err(DriverError { call: "cuMemExportToShareableHandle", code: code::NOT_SUPPORTED })
}

#[cfg(windows)]
pub(super) fn import(_: &Symbols, _: BorrowedDescriptor<'_>) -> Outcome<RawChunk> {
    Err(DriverError { call: "cuMemImportFromShareableHandle", code: code::NOT_SUPPORTED })
}
