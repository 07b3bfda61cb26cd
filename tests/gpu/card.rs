//! The GPU, with kernels that write and check a pattern.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use cuvmm::{Allocator, Block, Stream};

const KERNELS: &str = concat!(include_str!("kernels.ptx"), "\0");

/// The tests read the device's free memory, so they take turns.
static TURN: Mutex<()> = Mutex::new(());

pub struct Card {
    pub context: Arc<CudaContext>,
    /// `CUfunction`s, as numbers so that threads can share them.
    pattern: usize,
    stall: usize,
    /// The device's count of wrong words.
    wrong: u64,
    last_seed: AtomicU64,
    _turn: MutexGuard<'static, ()>,
}

/// A stream, and the allocator's handle to it.
pub struct Lane<'a> {
    card: &'a Card,
    allocator: &'a Allocator,
    pub queue: Arc<CudaStream>,
    stream: Stream,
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
        // SAFETY: the image ends in a zero byte, and the counter is set before it is read.
        let (module, wrong) = unsafe {
            let wrong = result::malloc_sync(8).unwrap();
            result::memset_d8_sync(wrong, 0, 8).unwrap();
            (result::module::load_data(KERNELS.as_ptr().cast()).unwrap(), wrong)
        };
        // SAFETY: the module stays loaded for as long as the context lives.
        let find = |name: &CStr| unsafe { result::module::get_function(module, name.into()) };
        let [pattern, stall] = [c"pattern", c"stall"].map(|name| find(name).unwrap() as usize);
        let card = Self { context, pattern, stall, wrong, last_seed: 0.into(), _turn };
        // A kernel's first launch may take memory and wait for the device.
        card.launch(&card.context.default_stream(), pattern, 1, [0; 4]);
        card.launch(&card.context.default_stream(), stall, 1, [0]);
        card.context.synchronize().unwrap();
        card
    }

    pub fn lane<'a>(&'a self, allocator: &'a Allocator) -> Lane<'a> {
        let queue = self.context.new_stream().unwrap();
        Lane { card: self, allocator, stream: allocator.stream(&queue).unwrap(), queue }
    }

    pub fn free_bytes(&self) -> usize {
        self.context.mem_get_info().unwrap().0
    }

    /// Waits for all work, and says how many words the checks have found wrong.
    pub fn wrong_words(&self) -> u64 {
        self.context.synchronize().unwrap();
        let mut count = [0u64];
        // SAFETY: the counter is one word, and no kernel is running.
        unsafe { result::memcpy_dtoh_sync(&mut count, self.wrong) }.unwrap();
        count[0]
    }

    fn launch<const N: usize>(
        &self,
        queue: &CudaStream,
        kernel: usize,
        grid: u32,
        arguments: [u64; N],
    ) {
        self.context.bind_to_thread().unwrap();
        let mut pointers = arguments.each_ref().map(|it| ptr::from_ref(it).cast_mut().cast());
        let (grid, width, stream) = ((grid, 1, 1), (256, 1, 1), queue.cu_stream());
        // SAFETY: each kernel takes that many 64-bit arguments, and touches only what they name.
        unsafe { result::launch_kernel(kernel as _, grid, width, 0, stream, &mut pointers) }
            .unwrap();
    }
}

impl Lane<'_> {
    /// Allocates a block, and queues the writing of its pattern.
    pub fn fill(&self, bytes: usize) -> cuvmm::Result<Filled> {
        let block = self.allocator.allocate(bytes, &self.stream)?;
        let seed = (self.card.last_seed.fetch_add(1, Ordering::Relaxed) + 1) << 40;
        self.pattern(&block, seed, 0);
        Ok(Filled { block, seed })
    }

    /// Queues the checking of a block's pattern, and frees it.
    pub fn check_and_free(&self, Filled { block, seed }: Filled) {
        self.pattern(&block, seed, self.card.wrong);
        self.allocator.free(block).unwrap();
    }

    /// Leaves a cached block with work queued on it, and gives its address.
    pub fn cycle(&self, bytes: usize) -> u64 {
        let filled = self.fill(bytes).unwrap();
        let address = filled.block.address();
        self.check_and_free(filled);
        address
    }

    pub fn stall(&self, milliseconds: u64) {
        self.card.launch(&self.queue, self.card.stall, 1, [milliseconds * 1_000_000]);
    }

    pub fn is_busy(&self) -> bool {
        // SAFETY: the stream is live.
        unsafe { sys::cuStreamQuery(self.queue.cu_stream()) == sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    fn pattern(&self, block: &Block, seed: u64, wrong: u64) {
        let arguments = [block.address(), block.len() as u64 / 8, seed, wrong];
        self.card.launch(&self.queue, self.card.pattern, 256, arguments);
    }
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
