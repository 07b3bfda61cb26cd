//! A key-value cache that grows in place, beside the usual ways. It needs NVRTC, and 12 GiB.
//!
//! First one buffer grows until it has 99% of a 4 GiB limit. Then a decoding loop appends a row to each of 64
//! buffers for every token, and reads all their rows, in a graph that is captured again only if an address
//! has changed.

#![allow(unsafe_code)]

use std::error::Error;
use std::sync::Arc;
use std::time::Instant;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DevicePtrMut, LaunchConfig,
    PushKernelArg, sys,
};
use cuvmm::{Allocator, Buffer, Growable, StreamAllocator};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const LIMIT: usize = 4096 * MIB;
const BUFFERS: usize = 64;
const TOKENS: usize = 1024;
/// The words that a token adds to each buffer.
const ROW: usize = 8192;
/// Every way starts with room for this many words, and takes as many at a time.
const STEP: usize = 2 * MIB / 4;

const KERNELS: &str = r#"
extern "C" __global__ void attend(unsigned* cache, unsigned* state, unsigned row) {
  unsigned sum = 0, end = (state[0] + 1) * row;
  for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < end; at += gridDim.x * blockDim.x)
    sum += at < end - row ? cache[at] : cache[at] = at * 2654435761u >> 7;
  for (int lanes = 16; lanes > 0; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(state + 1, sum);
}
extern "C" __global__ void advance(unsigned* state) { state[0]++; }
"#;

/// Words on the device, of which there can come to be more.
trait Cache: DevicePtr<u32> + DevicePtrMut<u32> + Sized {
    fn new(memory: &StreamAllocator, most: usize) -> Result<Self>;
    fn grow(&mut self, memory: &StreamAllocator, len: usize) -> Result;
}

impl Cache for Growable<u32> {
    fn new(memory: &StreamAllocator, most: usize) -> Result<Self> {
        let mut cache = memory.growable_with_step(most, 4 * STEP)?;
        cache.reserve(STEP)?;
        Ok(cache)
    }

    fn grow(&mut self, _: &StreamAllocator, len: usize) -> Result {
        Ok(self.resize(len)?)
    }
}

impl Cache for Buffer<u32> {
    fn new(memory: &StreamAllocator, _: usize) -> Result<Self> {
        Ok(memory.alloc_zeros(STEP)?)
    }

    fn grow(&mut self, memory: &StreamAllocator, len: usize) -> Result {
        if len > self.len() {
            let mut longer = memory.alloc_zeros(len.next_multiple_of(STEP))?;
            memory.cuda_stream().memcpy_dtod(self, &mut longer)?;
            *self = longer;
        }
        Ok(())
    }
}

/// On the driver's pool.
impl Cache for CudaSlice<u32> {
    fn new(memory: &StreamAllocator, _: usize) -> Result<Self> {
        Ok(memory.cuda_stream().alloc_zeros(STEP)?)
    }

    fn grow(&mut self, memory: &StreamAllocator, len: usize) -> Result {
        if len > self.len() {
            let mut longer = memory.cuda_stream().alloc_zeros(len.next_multiple_of(STEP))?;
            memory.cuda_stream().memcpy_dtod(self, &mut longer)?;
            *self = longer;
        }
        Ok(())
    }
}

/// Grows one buffer by 1% of the limit at a time, and gives the share that it reaches.
fn fill<C: Cache>(stream: &Arc<CudaStream>) -> Result<usize> {
    let memory = Allocator::builder().limit(LIMIT).build()?.on(stream)?;
    let mut cache = C::new(&memory, LIMIT / 4)?;
    pool_peak(stream)?;
    // The driver's pool has no limit, so what it has held stands for one.
    let mut reaches = |&percent: &usize| {
        cache.grow(&memory, LIMIT / 400 * percent).is_ok()
            && pool_peak(stream).is_ok_and(|it| it <= LIMIT)
    };
    Ok((1..=99).take_while(&mut reaches).count())
}

/// Gives the seconds, and the rest of a row of the table. `ahead` is the length that each starts with.
fn decode<C: Cache>(
    stream: &Arc<CudaStream>,
    kernels: &[CudaFunction; 2],
    ahead: usize,
) -> Result<(f64, String)> {
    let memory = Allocator::new(0)?.on(stream)?;
    let mut caches: Vec<C> =
        (0..BUFFERS).map(|_| C::new(&memory, TOKENS * ROW)).collect::<Result<_>>()?;
    caches.iter_mut().try_for_each(|cache| cache.grow(&memory, ahead))?;
    let (mut state, mut graph, mut captured_at) = (memory.alloc_zeros::<u32>(2)?, None, Vec::new());
    let (mut captures, mut most_over) = (0, 0);
    pool_peak(stream)?;
    let start = Instant::now();
    for token in 1..=TOKENS {
        caches.iter_mut().try_for_each(|cache| cache.grow(&memory, token * ROW))?;
        let addresses = Vec::from_iter(caches.iter().map(|cache| cache.device_ptr(stream).0));
        if addresses != captured_at {
            drop(graph.take());
            let (new, ()) =
                memory.capture(|| queue_token(stream, kernels, &mut caches, &mut state))?;
            (graph, captured_at, captures) = (Some(new), addresses, captures + 1);
        }
        // SAFETY: the caches are where they were at the capture, and have room for the token.
        graph.iter().try_for_each(|graph| unsafe { graph.launch() })?;
        let held = memory.allocator().stats().reserved_bytes.all.current;
        most_over = most_over.max(held.saturating_sub(BUFFERS * token * ROW * 4));
    }
    let result = stream.clone_dtoh(&state)?[1];
    stream.synchronize()?;
    let (seconds, on_pool) = (start.elapsed().as_secs_f64(), pool_peak(stream)?);
    let peak = memory.allocator().stats().reserved_bytes.all.peak + on_pool;
    let over = if on_pool > 0 { String::new() } else { (most_over / MIB).to_string() };
    Ok((seconds, format!("{captures} | {} | {over} | {result:08x}", peak / MIB)))
}

fn queue_token(
    stream: &CudaStream,
    [attend, advance]: &[CudaFunction; 2],
    caches: &mut [impl Cache],
    state: &mut Buffer<u32>,
) -> Result {
    let one = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
    let wide = LaunchConfig { grid_dim: (1024, 1, 1), block_dim: (256, 1, 1), ..one };
    for cache in caches {
        let (address, _use) = cache.device_ptr_mut(stream);
        // SAFETY: the arguments are the kernel's.
        unsafe {
            stream
                .launch_builder(attend)
                .arg(&address)
                .arg(&mut *state)
                .arg(&(ROW as u32))
                .launch(wide)
        }?;
    }
    // SAFETY: as above.
    unsafe { stream.launch_builder(advance).arg(state).launch(one) }?;
    Ok(())
}

/// The most that the driver's pool has held since the last call. The pool is then trimmed.
fn pool_peak(stream: &CudaStream) -> Result<usize> {
    use sys::CUmemPool_attribute::*;
    let (mut pool, mut peak, mut zero, mut all) = (std::ptr::null_mut(), 0u64, 0u64, u64::MAX);
    stream.synchronize()?;
    // SAFETY: each call reads or writes a local of the right type.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, 0).result()?;
        sys::cuMemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, (&raw mut peak).cast())
            .result()?;
        sys::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut all).cast())
            .result()?;
        sys::cuMemPoolTrimTo(pool, 0).result()?;
        sys::cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, (&raw mut zero).cast())
            .result()?;
    }
    Ok(peak as usize)
}

fn main() -> Result {
    // With no driver this is an error, where cudarc would panic.
    Allocator::new(0)?;
    let context = CudaContext::new(0)?;
    // SAFETY: there is only one stream. cudarc's events would break the captures of its own slices.
    unsafe { context.disable_event_tracking() };
    let (stream, module) =
        (&context.new_stream()?, context.load_module(cudarc::nvrtc::compile_ptx(KERNELS)?)?);
    let kernels = &[module.load_function("attend")?, module.load_function("advance")?];

    let reached =
        [fill::<Growable<_>>(stream)?, fill::<Buffer<_>>(stream)?, fill::<CudaSlice<_>>(stream)?];
    println!(
        "Of 4 GiB, a growable reaches {}%. Copying reaches {}% on cuvmm, and {}% on the driver's pool.",
        reached[0], reached[1], reached[2]
    );

    type Decode = fn(&Arc<CudaStream>, &[CudaFunction; 2], usize) -> Result<(f64, String)>;
    let ways: [(&str, Decode, usize); 4] = [
        ("allocated in full", decode::<Buffer<_>>, TOKENS * ROW),
        ("growable", decode::<Growable<_>>, 0),
        ("copied, on cuvmm", decode::<Buffer<_>>, 0),
        ("copied, on the driver's pool", decode::<CudaSlice<_>>, 0),
    ];
    let mut runs = ways.map(|_| Vec::new());
    for _ in 0..5 {
        for ((_, decode, ahead), runs) in ways.iter().zip(&mut runs) {
            runs.push(decode(stream, kernels, *ahead)?);
        }
    }
    println!("\n| cache | median ms | captures | peak MiB | most MiB over live | result |");
    for ((name, ..), mut runs) in ways.into_iter().zip(runs) {
        runs.sort_by(|one, other| one.0.total_cmp(&other.0));
        println!("| {name} | {:.1} | {} |", runs[2].0 * 1000.0, runs[2].1);
    }
    Ok(())
}
