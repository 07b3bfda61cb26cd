//! Keeps a pool's memory registered with NCCL as it grows, is trimmed and sleeps.
//!
//! `libnccl.so.2` must be on the library path. One rank stands for a real job's many.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::error::Error;
use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use cuvmm::{Allocator, Contents, MappedRange, Observer, ObserverResult, Rdma, StreamAllocator};
use libloading::Library;

type Fallible<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const MIB: usize = 1 << 20;

/// A communicator. Pointers go as words.
struct Nccl {
    library: Library,
    communicator: usize,
}

/// Calls a function of `nccl.h` with arguments of its types.
macro_rules! nccl {
    ($nccl:expr, $name:literal, $($argument:expr => $type:ty),*) => {{
        // SAFETY: each use below has the signature of `nccl.h`, and live handles and memory.
        let status = unsafe { $nccl.library.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)?($($argument),*) };
        if status != 0 {
            return Err(format!("{} failed with {status}", $name).into());
        }
    }};
}

/// Keeps one registration for each chunk. One that spans chunks is not safe: a peer maps only the
/// chunks under the first buffer that it meets there, and takes later buffers to be in those.
///
/// NCCL uses a registration only for a buffer that lies wholly inside it, and copies any other.
struct Registrar {
    nccl: Arc<Nccl>,
    /// By the start of their chunks.
    handles: Arc<Mutex<HashMap<u64, usize>>>,
}

impl Observer for Registrar {
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
        for Range { start, end } in range.chunks() {
            let mut handle = 0;
            nccl!(self.nccl, "ncclCommRegister", self.nccl.communicator => usize, start => u64,
                end - start => u64, &mut handle => *mut usize);
            if handle == 0 {
                return Err("NCCL has registration turned off".into());
            }
            self.handles.lock().unwrap().insert(start, handle);
        }
        Ok(())
    }

    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
        let mut handles = self.handles.lock().unwrap();
        for handle in range.chunks().filter_map(|chunk| handles.remove(&chunk.start)) {
            nccl!(self.nccl, "ncclCommDeregister", self.nccl.communicator => usize, handle => usize);
        }
        Ok(())
    }
}

/// Sums `mib` of numbers over the ranks, and gives the buffer with the sums.
fn all_reduce(nccl: &Nccl, memory: &StreamAllocator, mib: usize) -> Fallible<cuvmm::Buffer<u32>> {
    const UINT32: c_int = 3;
    const SUM: c_int = 0;
    let numbers = Vec::from_iter(0..(mib * MIB / 4) as u32);
    let (input, output) = (memory.clone_htod(&numbers)?, memory.alloc_zeros(numbers.len())?);
    let stream = memory.cuda_stream();
    nccl!(nccl, "ncclAllReduce", input.address() => u64, output.address() => u64, numbers.len() => usize,
        UINT32 => c_int, SUM => c_int, nccl.communicator => usize, stream.cu_stream() as usize => usize);
    assert!(stream.clone_dtoh(&output)? == numbers);
    Ok(output)
}

fn main() -> Fallible {
    let stream = CudaContext::new(0)?.new_stream()?;
    // SAFETY: loading runs NCCL's initialisers, as in any program that links to it.
    let mut nccl = Nccl { library: unsafe { Library::new("libnccl.so.2") }?, communicator: 0 };
    nccl!(nccl, "ncclCommInitAll", &mut nccl.communicator => *mut usize, 1 => c_int, &0 => *const c_int);
    let nccl = Arc::new(nccl);

    // Large chunks let more buffers lie inside one.
    let allocator = Allocator::builder().chunk_size(128 * MIB).build()?;
    let pool = allocator
        .pool("nccl")
        .exportable(true)
        .rdma(Rdma::Preferred)
        .keep_in_place(true)
        .build()?;
    let (memory, handles) = (pool.on(&stream)?, Arc::default());
    let registration =
        pool.observe(Registrar { nccl: nccl.clone(), handles: Arc::clone(&handles) });
    let report = |step| {
        let (count, chunks) = (handles.lock().unwrap().len() as u64, allocator.stats().chunks);
        assert_eq!(count, chunks.mapped - chunks.unmapped, "each chunk has a registration");
        println!("{step}: {count} chunks are registered");
    };

    let _sums = [all_reduce(&nccl, &memory, 64)?, all_reduce(&nccl, &memory, 256)?];
    report("grown");
    pool.trim()?;
    report("trimmed");
    // SAFETY: no other thread uses the pool, and the contents are saved.
    unsafe { pool.sleep(Contents::Save) }?;
    report("asleep");
    pool.wake()?;
    all_reduce(&nccl, &memory, 128)?;
    report("woken, and grown again");
    registration.check()?;

    println!("leaving; the pool is RDMA-capable: {}", pool.is_rdma_capable());
    drop(registration);
    nccl!(nccl, "ncclCommDestroy", nccl.communicator => usize);
    // NCCL has threads, so its library must stay loaded.
    std::mem::forget(nccl);
    Ok(())
}
