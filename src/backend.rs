//! The two sources of physical memory, and why one is used.

use std::fmt;

/// Where physical memory comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// Reserved addresses, backed by chunks that can be mapped, moved and released one by one.
    Vmm,
    /// `cuMemAlloc` segments, which can't grow, merge or move.
    Fallback,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Vmm => "vmm",
            Self::Fallback => "fallback",
        })
    }
}

/// Why an allocator uses [`Backend::Fallback`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FallbackReason {
    /// The caller asked for it.
    Requested,
    /// The driver is older than 10.2. The number is its version, such as 10010 for 10.1.
    OldDriver(u32),
    /// The driver's library lacks this function.
    MissingSymbol(&'static str),
    /// The device's attribute says that it has no virtual memory management.
    DeviceUnsupported,
    /// This driver call answered `CUDA_ERROR_NOT_SUPPORTED`.
    CallUnsupported(&'static str),
}

impl fmt::Display for FallbackReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => write!(f, "the fallback was asked for"),
            Self::OldDriver(version) => {
                write!(f, "driver {} is older than 10.2", Version(*version))
            }
            Self::MissingSymbol(name) => write!(f, "the driver has no {name}"),
            Self::DeviceUnsupported => write!(f, "the device has no virtual memory management"),
            Self::CallUnsupported(call) => write!(f, "{call} is not supported on this device"),
        }
    }
}

/// Shows a driver's version as people write it: 10010 is 10.1.
pub(crate) struct Version(pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 1000, self.0 % 1000 / 10)
    }
}
