//! What can go wrong, with the figures that explain it.

mod out_of_memory;

use std::io::{self, Write};

pub(crate) use self::out_of_memory::{Account, Advice, Group, Use};
pub use self::out_of_memory::{LimitedPool, OutOfMemory};
use crate::backend::FallbackReason;
use crate::block::Block;

/// The result of the allocator's operations.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. After any of these but [`Unmapped`](Self::Unmapped), the allocator is as usable as before.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The driver's library could not be loaded. The text is the loader's.
    #[error("no CUDA driver is installed, or it can't be loaded: {0}")]
    NoDriver(String),
    /// The library that was found is the CUDA toolkit's stand-in for linking.
    #[error(
        "the CUDA library that was found is the toolkit's stub, not a driver: \
         take its `stubs` folder off the library path"
    )]
    StubDriver,
    /// The driver works, and sees no device.
    #[error("the CUDA driver sees no device (is CUDA_VISIBLE_DEVICES set?)")]
    NoDevice,
    /// The driver sees devices, and this ordinal is not one of them.
    #[error("there is no CUDA device {ordinal}: the driver sees {count}")]
    #[non_exhaustive]
    NoSuchDevice {
        /// The ordinal that was asked for.
        ordinal: usize,
        /// How many devices there are.
        count: usize,
    },
    /// This process is the child of a fork, and the driver was started before that.
    #[error(
        "this process was forked after CUDA had started, so it can't use CUDA: \
         start it with `spawn` or `exec` instead"
    )]
    Forked,
    /// The two devices have no path between them.
    #[error("device {peer} can't reach the memory of device {device}")]
    #[non_exhaustive]
    UnreachablePeer {
        /// The allocator's device.
        device: usize,
        /// The one that was to use its memory.
        peer: usize,
    },
    /// [`Backend::Vmm`](crate::Backend::Vmm) was demanded where only the fallback can work.
    #[error("virtual memory management is not available: {0}")]
    VmmUnavailable(FallbackReason),
    /// A setting is not known, or has a value that can't be used.
    #[error("the setting `{}` {problem}", .name.escape_debug())]
    #[non_exhaustive]
    InvalidSetting {
        /// The setting.
        name: String,
        /// What is wrong with it.
        problem: String,
    },
    /// An alignment is not a power of two, or is larger than the device's memory.
    #[error("alignment {0} is not a power of two within the device's size")]
    InvalidAlignment(usize),
    /// The allocator can't order memory on this stream. The text says why.
    #[error("the stream can't be used: {0}")]
    InvalidStream(&'static str),
    /// A capture, or the lack of one, stands in the way. The text says how.
    #[error("graph capture: {0}")]
    Capture(&'static str),
    /// The memory is in a pool that is asleep. The text is the pool's name.
    #[error("the pool {0:?} is asleep: wake it first")]
    Asleep(String),
    /// A pool's state or its terms stand in the way.
    #[error("the pool {name:?} {problem}")]
    #[non_exhaustive]
    Pool {
        /// The pool's name.
        name: String,
        /// What stands in the way.
        problem: String,
    },
    /// The backend or the device can't do it. The text says what, and why.
    #[error("{0}")]
    Unsupported(String),
    /// The block can't be exported. The text says why.
    #[error("the block can't be exported: {0}")]
    NotExportable(&'static str),
    /// What was given to import is not a whole export of this device. The text says how.
    #[error("the export can't be imported: {0}")]
    InvalidExport(String),
    /// A range does not lie within a buffer.
    #[error("the range {start}..{end} is not within a buffer of {len} elements")]
    #[non_exhaustive]
    OutOfRange {
        /// The first element that was asked for.
        start: usize,
        /// The one after the last.
        end: usize,
        /// The buffer's length.
        len: usize,
    },
    /// A cuBLAS call failed.
    #[error("{call} failed with cuBLAS status {status}")]
    #[non_exhaustive]
    Cublas {
        /// The function's name.
        call: &'static str,
        /// The `cublasStatus_t`, as a number.
        status: u32,
    },
    /// An [`Observer`](crate::Observer) returned an error or panicked. The text says where and how.
    #[error("an observer failed {0}")]
    Observer(String),
    /// The block came from another allocator. It is handed back, still live.
    #[error("the block at {:#x} belongs to another allocator", .0.address())]
    ForeignBlock(Block),
    /// The request does not fit on the device or under the limit.
    #[error(transparent)]
    OutOfMemory(#[from] OutOfMemory),
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// The allocator can't do that with the block. The text says why.
    #[error("the block can't be used: {0}")]
    InvalidBlock(&'static str),
    /// A length or a range is past a [`Growable`](crate::Growable)'s maximum, or the range is backwards.
    #[error("the range {start}..{end} is not within the growable's maximum length of {max_len}")]
    #[non_exhaustive]
    PastMaximum {
        /// The first element that was asked for.
        start: usize,
        /// The one after the last.
        end: usize,
        /// The maximum.
        max_len: usize,
    },
    /// A [`Growable`](crate::Growable)'s state stands in the way. The text says how.
    #[error("the growable can't do that: {0}")]
    Growable(&'static str),
    /// The driver has failed halfway through a [rebalance](crate::Allocator::rebalance), and again when
    /// it was to mend that. No contents are lost, but the rebalance must be repeated.
    #[error("some live blocks have no memory until a later rebalance succeeds, because {0}")]
    Unmapped(DriverError),
}

impl Error {
    pub(crate) fn setting(name: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::InvalidSetting { name: name.into(), problem: problem.into() }
    }

    pub(crate) fn pool(name: &str, problem: impl Into<String>) -> Self {
        Self::Pool { name: name.into(), problem: problem.into() }
    }

    pub(crate) fn foreign_stream() -> Self {
        Self::InvalidStream("it is not in the primary context of the allocator's device")
    }

    pub(crate) fn sleep_in_capture() -> Self {
        Self::Capture("no pool can fall asleep during one: the wait for the device would break it")
    }

    pub(crate) fn rebalance_in_capture() -> Self {
        Self::Capture("a rebalance can't come during one: the wait for the device would break it")
    }

    pub(crate) fn growable_in_capture() -> Self {
        Self::Capture("a growable's memory can't change in one: reserve before it")
    }

    pub(crate) fn unknown_capture() -> Self {
        Self::Capture(
            "the stream is in a capture that the allocator was not told of, so the graph could not \
             keep the memory: use `Allocator::capture`, or a pool in C and Python",
        )
    }
}

/// A driver call and the code that it returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with CUDA error {code}{}", meaning(*.code))]
#[non_exhaustive]
pub struct DriverError {
    /// The function's name, such as `cuMemMap`.
    pub call: &'static str,
    /// The `CUresult` as a number: a new driver may return one that the bindings don't know.
    pub code: u32,
}

impl DriverError {
    /// Whether the context is lost, and its work with it: the driver is shutting down, the memory
    /// is faulty, a kernel has failed, or the MPS server has ended this client.
    ///
    /// 911 is final only when it reports earlier work, and none of our calls can cause it itself.
    pub(crate) fn is_fatal(self) -> bool {
        matches!(self.code, 4 | 214 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
    }
}

/// For what is not worth an error. A closed standard error doesn't make it panic.
pub(crate) fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "cuvmm: warning: {message}");
}

/// The `CUresult` values that the allocator tells apart.
pub(crate) mod code {
    pub const INVALID_VALUE: u32 = 1;
    pub const OUT_OF_MEMORY: u32 = 2;
    pub const NOT_INITIALIZED: u32 = 3;
    pub const STUB_LIBRARY: u32 = 34;
    pub const NO_DEVICE: u32 = 100;
    pub const INVALID_CONTEXT: u32 = 201;
    pub const OPERATING_SYSTEM: u32 = 304;
    pub const INVALID_HANDLE: u32 = 400;
    pub const NOT_FOUND: u32 = 500;
    pub const NOT_READY: u32 = 600;
    pub const PEER_ALREADY_ENABLED: u32 = 704;
    pub const NOT_SUPPORTED: u32 = 801;
    pub const CAPTURE_UNSUPPORTED: u32 = 900;
    pub const CAPTURE_INVALIDATED: u32 = 901;
    pub const CAPTURE_UNJOINED: u32 = 904;
    pub const CAPTURE_ISOLATION: u32 = 905;
    pub const CAPTURE_IMPLICIT: u32 = 906;
}

fn meaning(code: u32) -> &'static str {
    match code {
        code::INVALID_VALUE => " (invalid value)",
        code::OUT_OF_MEMORY => " (out of memory)",
        code::NOT_INITIALIZED => " (not initialised)",
        4 => " (the driver is shutting down)",
        46 => " (the device is busy or unavailable)",
        code::INVALID_CONTEXT => " (invalid context)",
        code::OPERATING_SYSTEM => " (a system call failed, perhaps for lack of file descriptors)",
        code::INVALID_HANDLE => " (invalid handle)",
        code::NOT_FOUND => " (the driver lacks this function)",
        700 => " (an earlier kernel used an illegal address)",
        719 => " (an earlier kernel failed)",
        code::NOT_SUPPORTED => " (not supported)",
        803 => " (the driver's library and kernel module don't match)",
        code::CAPTURE_UNSUPPORTED => " (not allowed during a capture)",
        code::CAPTURE_INVALIDATED => " (an earlier call broke the capture)",
        code::CAPTURE_UNJOINED => " (a stream was forked into the capture and not joined)",
        code::CAPTURE_ISOLATION => " (it would cross the edge of a capture)",
        code::CAPTURE_IMPLICIT => " (a blocking stream is being captured)",
        _ => "",
    }
}
