//! A CUDA device memory allocator that holds little more than the program has live.
//!
//! cuvmm reserves addresses and maps physical chunks into them on demand. When free memory is in
//! the wrong place, it maps those chunks again instead of creating more, with no copy and without
//! touching a live pointer. Where the driver has no virtual memory management, it falls back to
//! `cuMemAlloc`.
//!
//! ```no_run
//! // This comes first: with no driver it is an error, where cudarc would panic.
//! let allocator = cuvmm::Allocator::new(0)?;
//! let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
//! let zeros = allocator.on(&stream)?.alloc_zeros::<f32>(1 << 20)?;
//! assert_eq!(stream.clone_dtoh(&zeros)?[0], 0.0);
//! println!("{}", allocator.stats().breakdown);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Start at [`Allocator`], and at [`StreamAllocator`] for typed buffers that work with cudarc.
//! A [`Growable`] is one that grows in place. A [`Pool`]
//! keeps memory apart, to put it to sleep or share it with other processes. The
//! feature `cublas` adds a wrapper for cudarc's `CudaBlas`, `backtrace` puts backtraces into the
//! history, and `sim` adds a simulated driver for tests that have no GPU.
//!
//! What these docs show keeps working in later releases, with cudarc 0.19. What they hide serves
//! the project's own bindings and tests, and may change, as may the wording of errors.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("cuvmm needs a 64-bit target");

// The layers, lowest first. Each imports only from those before it.

#[cfg(feature = "sim")]
#[macro_use]
mod audit;
mod sync;
mod units;

mod backend;
mod block;
mod error;
mod observer;
mod stats;

mod interval_map;
mod range_set;
mod size_index;

mod types;

mod description;
mod settings;
mod snapshot;

mod driver;

mod streams;

mod tables;

mod backing;
mod placement;

mod heap;
#[cfg(feature = "sim")]
#[doc(hidden)]
pub mod models;

mod allocator;

mod adapters;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "cublas")]
pub use adapters::Blas;
#[doc(hidden)]
pub use adapters::host;
pub use adapters::{Buffer, Contents, Graph, Growable, StreamAllocator, View, ViewMut, Workspace};
pub use allocator::{
    Allocator, Builder, Export, Import, Pool, PoolBuilder, Registration, Remedy, Stream,
    StreamSource,
};
pub use backend::{Backend, FallbackReason};
pub use block::Block;
#[cfg(feature = "sim")]
pub use driver::sim;
pub use error::{DriverError, Error, LimitedPool, OutOfMemory, Result};
pub use observer::{MappedRange, Observer, ObserverResult};
pub use settings::Slack;
pub use snapshot::{Action, BlockState, Frame, HistoryEntry, Segment, SegmentBlock, Snapshot};
pub use stats::{Breakdown, ChunkCounts, Gauge, PoolStats, SplitGauge, Stats};
pub use types::Rdma;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/graphs.md")]
#[doc = include_str!("../docs/growables.md")]
#[doc = include_str!("../docs/inspecting.md")]
#[doc = include_str!("../docs/pools.md")]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
