//! The GPU, with kernels that write and check a pattern.

#![allow(unsafe_code)]

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result, sys,
};
use cudarc::nvrtc::Ptx;
use cuvmm::{Allocator, Backend, Block, Stream};

pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

pub const WIDE: LaunchConfig =
    LaunchConfig { grid_dim: (256, 1, 1), block_dim: (256, 1, 1), shared_mem_bytes: 0 };

pub type Fallible<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The tests read the device's free memory, so they take turns.
static TURN: Mutex<()> = Mutex::new(());

pub struct Card {
    pub context: Arc<CudaContext>,
    pub pattern: CudaFunction,
    stall: CudaFunction,
    /// The device's count of wrong words.
    pub wrong: u64,
    last_seed: AtomicU64,
    _turn: MutexGuard<'static, ()>,
}

/// A stream, and the allocator's handle to it.
pub struct Lane<'a> {
    card: &'a Card,
    allocator: &'a Allocator,
    pub queue: Arc<CudaStream>,
    pub stream: Stream,
}

/// A block with a pattern that no other has had.
pub struct Filled {
    pub block: Block,
    pub seed: u64,
}

impl Card {
    pub fn take() -> Self {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let context = CudaContext::new(0).unwrap();
        // SAFETY: the counter is set before it is read.
        let wrong = unsafe {
            let wrong = result::malloc_sync(8).unwrap();
            result::memset_d8_sync(wrong, 0, 8).unwrap();
            wrong
        };
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx"))).unwrap();
        let [pattern, stall] = ["pattern", "stall"].map(|it| module.load_function(it).unwrap());
        let card = Self { context, pattern, stall, wrong, last_seed: 0.into(), _turn };
        // A kernel's first launch may take memory and wait for the device.
        launch(&card.context.default_stream(), &card.pattern, WIDE, &[0; 4]);
        card.stall(&card.context.default_stream(), 0);
        card.context.synchronize().unwrap();
        card
    }

    pub fn queue(&self) -> Arc<CudaStream> {
        self.context.new_stream().unwrap()
    }

    pub fn lane<'a>(&'a self, allocator: &'a Allocator) -> Lane<'a> {
        self.lane_on(allocator, self.queue())
    }

    pub fn lane_on<'a>(&'a self, allocator: &'a Allocator, queue: Arc<CudaStream>) -> Lane<'a> {
        Lane { card: self, allocator, stream: allocator.stream(&queue).unwrap(), queue }
    }

    pub fn free_bytes(&self) -> usize {
        self.context.mem_get_info().unwrap().0
    }

    pub fn stall(&self, queue: &CudaStream, milliseconds: u64) {
        let one_thread = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), ..WIDE };
        launch(queue, &self.stall, one_thread, &[milliseconds * 1_000_000]);
    }

    /// Queues the writing of a new pattern.
    pub fn write(&self, queue: &CudaStream, block: Block) -> Filled {
        Filled { seed: self.write_at(queue, block.address(), block.len()), block }
    }

    /// Gives the pattern's seed.
    pub fn write_at(&self, queue: &CudaStream, address: u64, bytes: usize) -> u64 {
        let seed = (self.last_seed.fetch_add(1, Ordering::Relaxed) + 1) << 40;
        launch(queue, &self.pattern, WIDE, &[address, bytes as u64 / 8, seed, 0]);
        seed
    }

    /// Queues the checking of a block's pattern.
    pub fn check(&self, queue: &CudaStream, Filled { block, seed }: &Filled) {
        self.check_at(queue, block.address(), block.len(), *seed);
    }

    pub fn check_at(&self, queue: &CudaStream, address: u64, bytes: usize, seed: u64) {
        launch(queue, &self.pattern, WIDE, &[address, bytes as u64 / 8, seed, self.wrong]);
    }

    /// Waits for all work, and says how many words the checks have found wrong.
    pub fn wrong_words(&self) -> u64 {
        self.context.synchronize().unwrap();
        let mut count = [0u64];
        // SAFETY: the counter is one word, and no kernel is running.
        unsafe { result::memcpy_dtoh_sync(&mut count, self.wrong) }.unwrap();
        count[0]
    }
}

fn launch(queue: &CudaStream, kernel: &CudaFunction, shape: LaunchConfig, arguments: &[u64]) {
    let mut launch = queue.launch_builder(kernel);
    for argument in arguments {
        launch.arg(argument);
    }
    // SAFETY: each kernel takes that many 64-bit arguments, and touches only what they name.
    unsafe { launch.launch(shape) }.unwrap();
}

impl Lane<'_> {
    /// Allocates a block, and queues the writing of its pattern.
    pub fn fill(&self, bytes: usize) -> cuvmm::Result<Filled> {
        Ok(self.card.write(&self.queue, self.allocator.allocate(bytes, &self.stream)?))
    }

    pub fn check(&self, filled: &Filled) {
        self.card.check(&self.queue, filled);
    }

    pub fn check_and_free(&self, filled: Filled) {
        self.check(&filled);
        self.allocator.free(filled.block).unwrap();
    }

    /// Leaves a cached block with work queued on it, and gives its address.
    pub fn cycle(&self, bytes: usize) -> u64 {
        let filled = self.fill(bytes).unwrap();
        let address = filled.block.address();
        self.check_and_free(filled);
        address
    }

    pub fn stall(&self, milliseconds: u64) {
        self.card.stall(&self.queue, milliseconds);
    }

    pub fn is_busy(&self) -> bool {
        is_busy(&self.queue)
    }
}

pub fn allocator(backend: Backend) -> Allocator {
    Allocator::builder().backend(backend).build().unwrap()
}

pub fn is_busy(queue: &CudaStream) -> bool {
    // SAFETY: the stream is live.
    unsafe { sys::cuStreamQuery(queue.cu_stream()) == sys::CUresult::CUDA_ERROR_NOT_READY }
}

/// compute-sanitizer makes a kernel wait for the earlier work of every stream, so under it a stalled
/// stream holds up the others.
pub fn streams_overlap() -> bool {
    std::env::var_os("UNDER_SANITIZER").is_none()
}

pub fn current_context() -> Option<sys::CUcontext> {
    result::ctx::get_current().unwrap()
}

/// A context that is not the primary one, made current.
pub fn private_context() -> Arc<CudaContext> {
    // cudarc has no way to create one that all its versions of the bindings share.
    type Create = unsafe extern "system" fn(*mut sys::CUcontext, u32, sys::CUdevice) -> u32;
    let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    let (device, mut context) = (result::device::get(0).unwrap(), ptr::null_mut());
    // SAFETY: the signature is the one in `cuda.h`, and the new context has no other owner.
    unsafe {
        let driver = libloading::Library::new(name).unwrap();
        assert_eq!(driver.get::<Create>("cuCtxCreate_v2").unwrap()(&mut context, 0, device), 0);
        CudaContext::from_raw_context(0, device, context).unwrap()
    }
}
