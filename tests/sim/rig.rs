//! An allocator on a simulated device, checked for violations and leaks when it is dropped.

use std::ops::Deref;
use std::{ptr, thread};

use cuvmm::host::Hosted;
use cuvmm::sim::{Calls, SimConfig, SimDriver, SimStream};
use cuvmm::{
    Allocator, Backend, Block, Builder, Contents, Error, Graph, OutOfMemory, Pool, Result, Stream,
};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub const BACKENDS: [Backend; 2] = [Backend::Vmm, Backend::Fallback];

/// `CUresult` values.
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_SUPPORTED: u32 = 801;
pub const UNKNOWN: u32 = 999;

/// The event that an allocator keeps for asking whether a stream is idle.
pub const PROBE: usize = 1;

/// Stands for a `cublasHandle_t`.
pub const HANDLE: *mut u8 = ptr::without_provenance_mut(1);

pub struct Rig {
    allocator: Option<Allocator>,
    pub sim: SimDriver,
}

/// A simulated stream, and the allocator's handle to it.
#[derive(Clone)]
pub struct Lane {
    pub queue: SimStream,
    pub stream: Stream,
}

impl Rig {
    pub fn new(device: SimConfig, settings: Builder) -> Self {
        let sim = SimDriver::new(device);
        Self::around(sim.clone(), settings.simulated(&sim).build().unwrap())
    }

    pub fn around(sim: SimDriver, allocator: Allocator) -> Self {
        Self { allocator: Some(allocator), sim }
    }

    pub fn with(settings: Builder) -> Self {
        Self::new(SimConfig::default(), settings)
    }

    pub fn on(backend: Backend) -> Self {
        Self::with(Allocator::builder().backend(backend))
    }

    /// Gives up the checks at the end.
    pub fn into_allocator(mut self) -> Option<Allocator> {
        self.allocator.take()
    }

    pub fn lane(&self) -> Lane {
        let queue = self.sim.stream(self.device()).unwrap();
        Lane { stream: self.stream(&queue).unwrap(), queue }
    }

    pub fn legacy_lane(&self) -> Lane {
        let queue = self.sim.default_stream(self.device()).unwrap();
        Lane { stream: self.default_stream(), queue }
    }

    /// This thread's per-thread default stream.
    pub fn thread_lane(&self) -> Lane {
        let queue = self.sim.per_thread_stream(self.device()).unwrap();
        Lane { stream: self.stream(&queue).unwrap(), queue }
    }

    /// Allocates a block, and queues a kernel that fills it with its own address.
    pub fn try_take(&self, bytes: usize, lane: &Lane) -> Result<Block> {
        let block = self.allocate(bytes, &lane.stream)?;
        lane.queue.write(block.address(), bytes, block.address());
        Ok(block)
    }

    #[track_caller]
    pub fn take(&self, bytes: usize, lane: &Lane) -> Block {
        self.try_take(bytes, lane).unwrap()
    }

    /// Like [`Self::take`], from a pool.
    #[track_caller]
    pub fn take_in(&self, pool: &Pool, bytes: usize, lane: &Lane) -> Block {
        let block = pool.allocate(bytes, &lane.stream).unwrap();
        lane.queue.write(block.address(), bytes, block.address());
        block
    }

    /// Queues a kernel that checks the block, and frees it.
    pub fn give(&self, block: Block, lane: &Lane) {
        lane.queue.check(block.address(), block.len(), block.address());
        self.free(block).unwrap();
    }

    /// Records `user` for a block of `home`, and queues a kernel there that checks it.
    pub fn share(&self, block: &Block, home: &Lane, user: &Lane) {
        self.record_stream(block, &user.stream).unwrap();
        user.queue.wait_for(&home.queue);
        user.queue.check(block.address(), block.len(), block.address());
    }

    /// Captures work that can't fail.
    #[track_caller]
    pub fn graph_of<T>(&self, lane: &Lane, work: impl FnOnce() -> T) -> (Graph, T) {
        self.capture(&lane.stream, || Ok::<_, Error>(work())).unwrap()
    }

    /// Leaves a cached block of this size, with work queued on it. Gives its address.
    #[track_caller]
    pub fn cycle(&self, bytes: usize, lane: &Lane) -> u64 {
        let block = self.take(bytes, lane);
        let address = block.address();
        self.give(block, lane);
        address
    }

    #[track_caller]
    pub fn refused(&self, bytes: usize, lane: &Lane) -> OutOfMemory {
        match self.try_take(bytes, lane) {
            Err(Error::OutOfMemory(figures)) => figures,
            other => panic!("expected to run out of memory, got {other:?}"),
        }
    }

    /// By the driver's count, like the next.
    pub fn held(&self) -> usize {
        self.sim.ledger().physical.current
    }

    pub fn on_host(&self) -> usize {
        self.sim.ledger().on_host.current
    }

    pub fn host_part(&self, block: &Block) -> usize {
        self.sim.host_bytes_in(block.address(), block.len())
    }

    pub fn held_anywhere(&self) -> usize {
        self.held() + self.on_host()
    }

    pub fn peak(&self) -> usize {
        self.sim.ledger().physical.peak
    }

    pub fn all_calls(&self) -> u64 {
        self.sim.ledger().calls + self.sim.ledger().capture_queries
    }

    /// An allocation may still ask whether its stream is in a capture.
    #[track_caller]
    pub fn without_driver_calls<T>(&self, action: impl FnOnce() -> T) -> T {
        let before = self.sim.ledger().calls;
        let result = action();
        assert_eq!(self.sim.ledger().calls, before, "the driver was called");
        result
    }

    #[track_caller]
    pub fn assert_sound(&self) {
        assert_eq!(self.audit(), Ok(()));
        assert_eq!(self.sim.violations(), [""; 0]);
        assert_eq!(self.stats().reserved_bytes.all.current, self.held_anywhere());
        assert_eq!(self.stats().overflow_bytes.current, self.on_host());
        assert_eq!(self.sim.current_context(), None);
    }
}

impl Deref for Rig {
    type Target = Allocator;

    fn deref(&self) -> &Allocator {
        self.allocator.as_ref().unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !thread::panicking() && self.allocator.is_some() {
            self.assert_sound();
            self.allocator = None;
            assert_eq!(self.sim.violations(), [""; 0]);
            assert!(self.sim.ledger().is_empty(), "leaked: {:?}", self.sim.ledger());
        }
    }
}

/// The calls that may fail for good. If the driver will never pop a context, end a capture, or
/// destroy an event, a graph or pinned memory, those stay behind whatever we do.
pub fn lasting_faults() -> Calls {
    Calls::all()
        - Calls::CONTEXT
        - Calls::EVENT
        - Calls::CAPTURE
        - Calls::GRAPH
        - Calls::HOST_MEMORY
}

/// Runs `work` on a thread that then exits.
pub fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[allow(unsafe_code)]
pub fn try_launch(graph: &Graph) -> Result<()> {
    // SAFETY: the simulated driver touches no memory.
    unsafe { graph.launch() }
}

#[track_caller]
pub fn launch(graph: &Graph) {
    try_launch(graph).unwrap();
}

#[allow(unsafe_code)]
pub fn sleep(pool: &Pool, contents: Contents) -> Result<()> {
    // SAFETY: the simulated driver touches no memory.
    unsafe { pool.sleep(contents) }
}

#[allow(unsafe_code)]
pub fn rebalance(allocator: &Allocator) -> Result<()> {
    // SAFETY: the simulated driver touches no memory.
    unsafe { allocator.rebalance() }
}

/// A stream as a host names it: the allocator doesn't keep it alive, so it must be forgotten.
#[allow(unsafe_code)]
pub fn introduce(host: &Hosted, queue: SimStream) -> Result<Lane> {
    // SAFETY: the simulated driver reports the use of a stream that has gone.
    let stream = unsafe { host.stream_of(queue.handle()) }?;
    Ok(Lane { stream: Stream::clone(&stream), queue })
}

#[allow(unsafe_code)]
pub fn forget(host: &Hosted, lane: &Lane) -> Result<()> {
    // SAFETY: the simulated driver touches no memory.
    unsafe { host.forget(lane.queue.handle()) }
}
