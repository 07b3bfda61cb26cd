//! A simulated driver, for tests that have no GPU (feature `sim`).
//!
//! It is stricter than the real one. It keeps its own [`Ledger`], its streams advance only when
//! told to or waited for, and it notes a [violation](SimDriver::violations) for each call that
//! breaks the driver's rules and each use of memory that would corrupt data on a real device.
//!
//! ```
//! use cuvmm::Allocator;
//! use cuvmm::sim::SimDriver;
//!
//! let sim = SimDriver::default();
//! let allocator = Allocator::builder().simulated(&sim).build()?;
//! let (queue, other_queue) = (sim.stream(0)?, sim.stream(0)?);
//!
//! let block = allocator.allocate(4096, &allocator.stream(&queue)?)?;
//! queue.write(block.address(), block.len(), 1);
//! assert!(sim.violations().is_empty());
//!
//! // The first write is still queued, so this one races with it.
//! other_queue.write(block.address(), block.len(), 2);
//! assert_eq!(sim.violations().len(), 1);
//! # Ok::<(), cuvmm::Error>(())
//! ```

mod calls;
mod captures;
mod config;
mod contents;
mod descriptors;
mod faults;
mod host;
mod memory;
mod queues;
mod stream;
mod work;

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use self::captures::Captures;
pub use self::config::SimConfig;
use self::descriptors::Descriptors;
pub use self::faults::{Calls, Fault};
use self::host::Host;
use self::memory::Memory;
use self::queues::Queues;
pub use self::stream::SimStream;
use self::work::SimEvent;
use super::{RawEvent, RawStream};
use crate::error::{Error, Result};
use crate::stats::{ChunkCounts, Gauge};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Condvar, Mutex, MutexGuard};
use crate::units::Span;

/// A simulated CUDA driver and its devices. Clones share them.
#[derive(Clone)]
pub struct SimDriver(Arc<Shared>);

struct Shared {
    config: SimConfig,
    state: Mutex<State>,
    /// Signalled when a stream advances or is resumed.
    progress: Condvar,
}

/// A function's name, and what happens before its next call.
type Interruption = (&'static str, Box<dyn FnOnce() + Send>);

#[derive(Default)]
struct State {
    interruption: Option<Interruption>,
    memory: Memory,
    host: Host,
    descriptors: Descriptors,
    queues: Queues,
    captures: Captures,
    events: HashMap<RawEvent, SimEvent>,
    last_event: usize,
    faults: Vec<Fault>,
    violations: Vec<String>,
    /// The device of each retain of a primary context.
    retained: Vec<usize>,
    /// Each thread's stack of contexts, by device. Never empty.
    current: HashMap<ThreadId, Vec<usize>>,
    names_called: BTreeSet<&'static str>,
    calls: u64,
    capture_queries: u64,
    waits: u64,
}

/// The simulated driver's own count of what exists, over all its devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Ledger {
    /// Bytes in the devices' chunks and `cuMemAlloc` segments.
    pub physical: Gauge,
    /// Bytes in chunks on the host.
    pub on_host: Gauge,
    /// The bytes of chunks that are RDMA-capable now.
    #[doc(hidden)]
    pub rdma_bytes: usize,
    /// The bytes of chunks that can have fabric handles now.
    #[doc(hidden)]
    pub fabric_bytes: usize,
    /// Bytes of pinned host memory.
    pub pinned: Gauge,
    /// Bytes copied to and from the host so far.
    #[doc(hidden)]
    pub copied_bytes: usize,
    /// Calls on chunks and segments that succeeded. The driver can't tell a move.
    pub chunks: ChunkCounts,
    /// Address ranges reserved now.
    pub reservations: usize,
    /// Their bytes.
    pub address_bytes: usize,
    /// Mappings now. A chunk at two addresses has two.
    pub mappings: usize,
    /// Events now.
    pub events: usize,
    /// References to primary contexts now.
    #[doc(hidden)]
    pub contexts: usize,
    /// Created streams now.
    pub streams: usize,
    /// Open captures, graphs and executables now.
    pub graphs: usize,
    /// Threads whose capture mode is not the default now.
    #[doc(hidden)]
    pub changed_modes: usize,
    /// Driver calls so far, failed ones too, apart from `cuStreamIsCapturing`.
    #[doc(hidden)]
    pub calls: u64,
    /// Calls of `cuStreamIsCapturing` so far, which cost next to nothing on a real driver.
    #[doc(hidden)]
    pub capture_queries: u64,
    /// Calls so far that made the host wait for queued work.
    #[doc(hidden)]
    pub waits: u64,
}

impl Ledger {
    /// Whether nothing but streams is held. If not, once every allocator has gone, something
    /// leaked.
    pub fn is_empty(&self) -> bool {
        let memory =
            self.physical.current + self.on_host.current + self.pinned.current + self.mappings;
        memory + self.reservations + self.events + self.contexts + self.graphs + self.changed_modes
            == 0
    }
}

impl SimDriver {
    /// A driver with nothing allocated.
    pub fn new(config: SimConfig) -> Self {
        Self(Arc::new(Shared { config, state: Mutex::default(), progress: Condvar::new() }))
    }

    /// Runs `action` once, on the thread that next calls the function with this name, just before it.
    #[doc(hidden)]
    pub fn before_next(&self, function: &'static str, action: impl FnOnce() + Send + 'static) {
        self.state().interruption = Some((function, Box::new(action)));
    }

    /// Creates a non-blocking stream on a device.
    pub fn stream(&self, device: usize) -> Result<SimStream> {
        self.check_device(device)?;
        let raw = self.state().queues.create_stream(device);
        Ok(SimStream::new(self.clone(), device, raw))
    }

    /// A device's legacy stream, which [`Allocator::default_stream`] names too.
    ///
    /// [`Allocator::default_stream`]: crate::Allocator::default_stream
    pub fn default_stream(&self, device: usize) -> Result<SimStream> {
        self.check_device(device)?;
        Ok(SimStream::new(self.clone(), device, RawStream::LEGACY))
    }

    /// A device's per-thread default stream: another stream on each thread that uses the result.
    pub fn per_thread_stream(&self, device: usize) -> Result<SimStream> {
        self.check_device(device)?;
        Ok(SimStream::new(self.clone(), device, RawStream::PER_THREAD))
    }

    /// Runs all queued work, on destroyed streams too.
    pub fn finish_all(&self) {
        self.state().queues.finish_all();
        self.0.progress.notify_all();
    }

    /// Makes calls fail, beside any earlier faults.
    pub fn inject(&self, fault: Fault) {
        self.state().faults.push(fault);
    }

    /// Ends every injected fault.
    pub fn clear_faults(&self) {
        self.state().faults.clear();
    }

    /// What exists now, and what has been done so far.
    pub fn ledger(&self) -> Ledger {
        let state = self.state();
        Ledger {
            pinned: state.host.pinned,
            copied_bytes: state.host.copied_bytes,
            events: state.events.len(),
            streams: state.queues.stream_count(),
            graphs: state.captures.graph_count(),
            changed_modes: state.captures.changed_modes(),
            capture_queries: state.capture_queries,
            contexts: state.retained.len(),
            calls: state.calls,
            waits: state.waits,
            ..state.memory.ledger()
        }
    }

    /// The addresses of each mapping and each `cuMemAlloc` segment, lowest first.
    pub fn mappings(&self) -> Vec<Range<u64>> {
        self.state().memory.mappings()
    }

    /// For each of the [mappings](Self::mappings), where its bytes start in a space that has each
    /// chunk once.
    #[doc(hidden)]
    pub fn physical_starts(&self) -> Vec<u64> {
        self.state().memory.physical_starts()
    }

    /// How many of these bytes are on the host.
    #[doc(hidden)]
    pub fn host_bytes_in(&self, address: u64, len: usize) -> usize {
        Span::checked(address, len).map_or(0, |span| self.state().memory.host_bytes_in(span))
    }

    /// The names of the functions that have been called so far.
    #[doc(hidden)]
    pub fn functions_called(&self) -> Vec<&'static str> {
        self.state().names_called.iter().copied().collect()
    }

    /// Every broken rule so far, in words. Injected faults and lack of memory break none.
    pub fn violations(&self) -> Vec<String> {
        self.state().violations.clone()
    }

    /// The device whose context is current on this thread.
    #[doc(hidden)]
    pub fn current_context(&self) -> Option<usize> {
        self.state().current_device()
    }

    /// Runs `work` with a device's context current on this thread.
    #[doc(hidden)]
    pub fn with_context<T>(&self, device: usize, work: impl FnOnce() -> T) -> Result<T> {
        self.check_device(device)?;
        self.state().push_device(device);
        let result = work();
        self.state().pop_device();
        Ok(result)
    }

    fn check_device(&self, ordinal: usize) -> Result<()> {
        let count = self.0.config.devices;
        if ordinal < count { Ok(()) } else { Err(Error::NoSuchDevice { ordinal, count }) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn current_device(&self) -> Option<usize> {
        self.current.get(&thread::current().id())?.last().copied()
    }

    fn push_device(&mut self, device: usize) {
        self.current.entry(thread::current().id()).or_default().push(device);
    }

    fn pop_device(&mut self) {
        self.current.get_mut(&thread::current().id()).map(Vec::pop);
        self.current.retain(|_, stack| !stack.is_empty());
    }
}

impl Default for SimDriver {
    fn default() -> Self {
        Self::new(SimConfig::default())
    }
}

impl fmt::Debug for SimDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SimDriver").field(&self.0.config).finish()
    }
}

/// Why a simulated call fails.
struct Refusal {
    code: u32,
    /// The rule that the caller broke, if it broke one.
    broken: Option<String>,
}

type Answer<T = ()> = std::result::Result<T, Refusal>;

impl Refusal {
    fn blameless(code: u32) -> Self {
        Self { code, broken: None }
    }

    fn rule(code: u32, broken: impl Into<String>) -> Self {
        Self { code, broken: Some(broken.into()) }
    }
}

fn require(holds: bool, code: u32, otherwise: &str) -> Answer {
    if holds { Ok(()) } else { Err(Refusal::rule(code, otherwise)) }
}

#[cfg(test)]
mod tests;
