//! The allocators, behind one trait.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};
use cuvmm::{Allocator, Block, Stream};
use libloading::Library;

use crate::Result;

/// Streams are named by their place in a list. A failed request gives `None`.
pub trait Contender: Sync {
    type Block: Send;

    fn allocate(&self, bytes: usize, stream: usize) -> Option<Self::Block>;
    fn free(&self, block: Self::Block);
    fn address(block: &Self::Block) -> u64;
    /// Gives all memory back, and forgets the peak.
    fn start_afresh(&self) -> Result;
    /// The most that it has held, if it says.
    fn peak(&self) -> Result<Option<usize>>;

    /// How many chunks it has mapped, if it says.
    fn maps(&self) -> Option<u64> {
        None
    }
}

pub struct Rust(pub Allocator, pub Vec<Stream>);

impl Contender for Rust {
    type Block = Block;

    fn allocate(&self, bytes: usize, stream: usize) -> Option<Block> {
        self.0.allocate(bytes, &self.1[stream]).ok()
    }

    fn free(&self, block: Block) {
        self.0.free(block).expect("the block is this allocator's");
    }

    fn address(block: &Block) -> u64 {
        block.address()
    }

    fn start_afresh(&self) -> Result {
        self.0.trim()?;
        self.0.reset_peak_stats();
        Ok(())
    }

    fn peak(&self) -> Result<Option<usize>> {
        Ok(Some(self.0.stats().reserved_bytes.all.peak))
    }

    fn maps(&self) -> Option<u64> {
        Some(self.0.stats().chunks.mapped)
    }
}

/// A library that frees by pointer: `libcuvmm.so`, or `torch.cpp`.
pub struct Loaded {
    library: Library,
    is_cuvmm: bool,
    allocate: unsafe extern "C" fn(c_int, usize, *mut c_void) -> u64,
    free: unsafe extern "C" fn(u64) -> c_int,
    queues: Vec<Arc<CudaStream>>,
}

impl Loaded {
    pub fn new(path: &str, is_cuvmm: bool, queues: Vec<Arc<CudaStream>>) -> Result<Self> {
        let name = |function| format!("{}_{function}", if is_cuvmm { "cuvmm" } else { "peer" });
        // SAFETY: the library is one of the two, and these are its signatures.
        unsafe {
            let library = Library::new(path)?;
            if !is_cuvmm {
                library.get::<extern "C" fn()>("peer_start")?();
            }
            let (allocate, free) = (*library.get(name("allocate"))?, *library.get(name("free"))?);
            Ok(Self { library, is_cuvmm, allocate, free, queues })
        }
    }
}

impl Contender for Loaded {
    type Block = u64;

    fn allocate(&self, bytes: usize, stream: usize) -> Option<u64> {
        // SAFETY: the stream outlives the library's use of it.
        let address = unsafe { (self.allocate)(0, bytes, self.queues[stream].cu_stream().cast()) };
        (address != 0).then_some(address)
    }

    fn free(&self, address: u64) {
        // SAFETY: each block is freed once.
        assert_eq!(unsafe { (self.free)(address) }, 0);
    }

    fn address(&address: &u64) -> u64 {
        address
    }

    fn start_afresh(&self) -> Result {
        type Trim = unsafe extern "C" fn(c_int, usize, *mut usize) -> c_int;
        // SAFETY: as in `new`.
        unsafe {
            if self.is_cuvmm {
                assert_eq!(self.library.get::<Trim>("cuvmm_trim")?(0, 0, &mut 0), 0);
                self.library.get::<extern "C" fn(c_int) -> c_int>("cuvmm_reset_peak_stats")?(0);
            } else {
                self.library.get::<extern "C" fn()>("peer_start_afresh")?();
            }
        }
        Ok(())
    }

    fn peak(&self) -> Result<Option<usize>> {
        type Stat = unsafe extern "C" fn(c_int, *const c_char, *mut usize) -> c_int;
        let (name, mut peak) = (c"reserved_bytes.all.peak".as_ptr(), 0);
        // SAFETY: as in `new`.
        unsafe {
            if self.is_cuvmm {
                assert_eq!(self.library.get::<Stat>("cuvmm_stat")?(0, name, &mut peak), 0);
            } else {
                peak = self.library.get::<extern "C" fn() -> usize>("peer_peak")?();
            }
        }
        Ok(Some(peak))
    }
}

/// `cuMemAllocAsync`, from a pool that keeps all its memory as PyTorch sets it to.
pub struct DriverPool(Vec<Arc<CudaStream>>);

impl DriverPool {
    pub fn new(queues: Vec<Arc<CudaStream>>) -> Result<Self> {
        Self::set(sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)?;
        Ok(Self(queues))
    }

    fn handle() -> Result<sys::CUmemoryPool> {
        let mut pool = ptr::null_mut();
        // SAFETY: writes to a local.
        unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, result::device::get(0)?) }.result()?;
        Ok(pool)
    }

    fn set(name: sys::CUmemPool_attribute, mut value: u64) -> Result {
        let value = (&raw mut value).cast();
        // SAFETY: the attribute is a 64-bit number.
        Ok(unsafe { sys::cuMemPoolSetAttribute(Self::handle()?, name, value) }.result()?)
    }
}

const POOL_PEAK: sys::CUmemPool_attribute =
    sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH;

impl Contender for DriverPool {
    type Block = (u64, usize);

    fn allocate(&self, bytes: usize, stream: usize) -> Option<Self::Block> {
        // SAFETY: the stream is live.
        Some((unsafe { result::malloc_async(self.0[stream].cu_stream(), bytes) }.ok()?, stream))
    }

    fn free(&self, (address, stream): Self::Block) {
        // SAFETY: each block is freed once, on its own stream.
        unsafe { result::free_async(address, self.0[stream].cu_stream()) }.expect("it is live");
    }

    fn address(&(address, _): &Self::Block) -> u64 {
        address
    }

    fn start_afresh(&self) -> Result {
        // SAFETY: the default pool lives as long as the device.
        unsafe { sys::cuMemPoolTrimTo(Self::handle()?, 0) }.result()?;
        Self::set(POOL_PEAK, 0)
    }

    fn peak(&self) -> Result<Option<usize>> {
        let mut peak = 0usize;
        // SAFETY: the attribute is a 64-bit number.
        unsafe { sys::cuMemPoolGetAttribute(Self::handle()?, POOL_PEAK, (&raw mut peak).cast()) }
            .result()?;
        Ok(Some(peak))
    }
}

/// `cuMemAlloc`.
pub struct Plain;

impl Contender for Plain {
    type Block = u64;

    fn allocate(&self, bytes: usize, _: usize) -> Option<u64> {
        // SAFETY: the memory is written before it is read.
        unsafe { result::malloc_sync(bytes) }.ok()
    }

    fn free(&self, address: u64) {
        // SAFETY: each block is freed once.
        unsafe { result::free_sync(address) }.expect("it is live");
    }

    fn address(&address: &u64) -> u64 {
        address
    }

    fn start_afresh(&self) -> Result {
        Ok(())
    }

    fn peak(&self) -> Result<Option<usize>> {
        Ok(None)
    }
}
