//! What can be said of a device without creating its context.

use crate::allocator::Builder;
use crate::backing;
use crate::driver::{Device, cuda};
use crate::error::{Error, Result};
use crate::snapshot::Snapshot;

/// How many devices there are.
pub fn device_count() -> Result<usize> {
    Device::count(&*cuda::load()?)
}

/// Fails unless there is such a device.
pub fn require_device(ordinal: usize) -> Result<()> {
    let count = device_count()?;
    if ordinal < count { Ok(()) } else { Err(Error::NoSuchDevice { ordinal, count }) }
}

/// The device whose context is current on this thread, if one is.
pub fn current_device() -> Result<Option<usize>> {
    Ok(cuda::load()?.current_device()?)
}

/// It names the backend that the driver says it supports.
pub(super) fn empty_snapshot(device: usize, settings: Builder) -> Result<Snapshot> {
    require_device(device)?;
    let mut settings = settings.settings()?;
    let declared = backing::declared_backend(&*cuda::load()?, device)?;
    let (backend, settings) = (*settings.backend.get_or_insert(declared), settings.to_string());
    Ok(Snapshot { device, backend, settings, segments: Vec::new(), history: Vec::new() })
}
