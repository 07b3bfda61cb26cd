//! Keeps a pool's memory registered with NCCL as it grows, is trimmed and sleeps.
//!
//! `libnccl.so.2` must be on the library path. One rank stands for a real job's many.

#![allow(unsafe_code)]

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::ffi::c_int;
use std::sync::Arc;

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

/// NCCL uses a registration only for a buffer that lies wholly inside it. So there is one for each
/// run of chunks that touch.
struct Registrar {
    nccl: Arc<Nccl>,
    chunks: BTreeSet<(u64, u64)>,
    handles: BTreeMap<(u64, u64), usize>,
}

impl Registrar {
    fn update(&mut self) -> Fallible {
        let (nccl, chunks) = (&self.nccl, Vec::from_iter(self.chunks.iter().copied()));
        let runs = chunks.chunk_by(|low, high| low.1 == high.0);
        let runs = Vec::from_iter(runs.map(|run| (run[0].0, run[run.len() - 1].1)));
        for (_, handle) in self.handles.extract_if(.., |run, _| !runs.contains(run)) {
            nccl!(nccl, "ncclCommDeregister", nccl.communicator => usize, handle => usize);
        }
        for (start, end) in runs {
            if let Entry::Vacant(place) = self.handles.entry((start, end)) {
                let mut handle = 0;
                nccl!(nccl, "ncclCommRegister", nccl.communicator => usize, start => u64, end - start => u64, &mut handle => *mut usize);
                if handle == 0 {
                    return Err("NCCL has registration turned off".into());
                }
                place.insert(handle);
            }
        }
        let sizes = Vec::from_iter(self.handles.keys().map(|run| (run.1 - run.0) >> 20));
        println!("  registered now, in MiB: {sizes:?}");
        Ok(())
    }
}

impl Observer for Registrar {
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
        self.chunks.extend(range.chunks().map(|chunk| (chunk.start, chunk.end)));
        self.update()
    }

    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
        self.chunks.retain(|chunk| !range.addresses().contains(&chunk.0));
        self.update()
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

    let allocator = Allocator::new(0)?;
    let pool = allocator
        .pool("nccl")
        .exportable(true)
        .rdma(Rdma::Preferred)
        .keep_in_place(true)
        .build()?;
    let (memory, (chunks, handles)) = (pool.on(&stream)?, Default::default());
    let registration = pool.observe(Registrar { nccl: nccl.clone(), chunks, handles });

    println!("growing");
    let _sums = [all_reduce(&nccl, &memory, 64)?, all_reduce(&nccl, &memory, 256)?];
    println!("trimming");
    pool.trim()?;
    println!("sleeping and waking");
    // SAFETY: no other thread uses the pool, and the contents are saved.
    unsafe { pool.sleep(Contents::Save) }.and_then(|()| pool.wake())?;
    println!("growing again");
    all_reduce(&nccl, &memory, 128)?;
    registration.check()?;

    println!("leaving; the pool is RDMA-capable: {}", pool.is_rdma_capable());
    drop(registration);
    nccl!(nccl, "ncclCommDestroy", nccl.communicator => usize);
    // NCCL has threads, so its library must stay loaded.
    std::mem::forget(nccl);
    Ok(())
}
