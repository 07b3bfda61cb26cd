//! The settings, and the vocabulary of backends.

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
                let (major, minor) = (version / 1000, version % 1000 / 10);
                write!(f, "driver {major}.{minor} is older than 10.2")
            }
            Self::MissingSymbol(name) => write!(f, "the driver has no {name}"),
            Self::DeviceUnsupported => write!(f, "the device has no virtual memory management"),
            Self::CallUnsupported(call) => write!(f, "{call} is not supported on this device"),
        }
    }
}

/// How much idle memory the allocator may hold to spare itself moving chunks.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Slack {
    /// Up to this share of the peak of live bytes, from 0 to 1, plus 48 MiB. It is spent only as
    /// moves add up. At 0 there is no slack: the peak rises only when nothing can be moved.
    Fraction(f64),
    /// Any amount: chunks never move. Idle ones are still released when memory runs out.
    Unlimited,
}

impl Default for Slack {
    /// One per cent.
    fn default() -> Self {
        Self::Fraction(0.01)
    }
}

/// What the builder collects.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Config {
    pub device: usize,
    pub backend: Option<Backend>,
    pub limit: Option<usize>,
    pub slack: Slack,
    pub chunk_size: Option<usize>,
}

impl Config {
    /// The first setting that can't be used on a device of this size, and what is wrong with it.
    pub fn problem(&self, device_bytes: usize) -> Option<(&'static str, String)> {
        if let Slack::Fraction(share) = self.slack
            && !(0.0..=1.0).contains(&share)
        {
            return Some(("slack", format!("must be a fraction from 0 to 1, not {share}")));
        }
        if let Some(bytes) = self.chunk_size
            && !(1..=device_bytes).contains(&bytes)
        {
            let problem =
                format!("must be from 1 to the device's {device_bytes} bytes, not {bytes}");
            return Some(("chunk_size", problem));
        }
        None
    }
}
