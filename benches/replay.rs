//! Replays the job traces through cuvmm and through the driver's own pool, in one run.
//!
//! `cargo bench --features cli [-- PART_OF_A_NAME]`. With no GPU it times cuvmm alone, on the
//! simulated driver.

#![allow(unsafe_code)]

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use std::{env, fs, ptr};

use cudarc::driver::{CudaContext, CudaStream, result, sys};
use cuvmm::cli::{Operation, Trace};
use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Block, Stream};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WARM_PASSES: usize = 15;

trait Contender {
    type Block;
    fn allocate(&self, bytes: usize, stream: usize) -> Result<Self::Block>;
    fn free(&self, block: Self::Block) -> Result<()>;
}

struct Cuvmm(Allocator, Vec<Stream>);

impl Contender for Cuvmm {
    type Block = Block;

    fn allocate(&self, bytes: usize, stream: usize) -> Result<Block> {
        Ok(self.0.allocate(bytes, &self.1[stream])?)
    }

    fn free(&self, block: Block) -> Result<()> {
        Ok(self.0.free(block)?)
    }
}

/// `cuMemAllocAsync`, from a pool that keeps all its memory as PyTorch sets it to.
struct DriverPool<'a>(sys::CUmemoryPool, &'a [Arc<CudaStream>]);

impl<'a> DriverPool<'a> {
    fn new(context: &CudaContext, streams: &'a [Arc<CudaStream>]) -> Result<Self> {
        let (mut pool, mut keep) = (ptr::null_mut(), u64::MAX);
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        // SAFETY: both pointers are to locals, and the attribute is a 64-bit number.
        unsafe {
            sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result()?;
        }
        Ok(Self(pool, streams))
    }

    fn trim(self) -> Result<()> {
        self.1.iter().try_for_each(|stream| stream.synchronize())?;
        // SAFETY: the default pool lives as long as the device.
        Ok(unsafe { sys::cuMemPoolTrimTo(self.0, 0) }.result()?)
    }
}

impl Contender for DriverPool<'_> {
    type Block = (sys::CUdeviceptr, sys::CUstream);

    fn allocate(&self, bytes: usize, stream: usize) -> Result<Self::Block> {
        let stream = self.1[stream].cu_stream();
        // SAFETY: the stream is live, and the memory is never read.
        Ok((unsafe { result::malloc_async(stream, bytes) }?, stream))
    }

    fn free(&self, (address, stream): Self::Block) -> Result<()> {
        // SAFETY: a block is freed once, on its own stream.
        Ok(unsafe { result::free_async(address, stream) }?)
    }
}

struct Times {
    first_pass_ms: f64,
    /// The median of the later passes, driver calls included.
    warm_ns_per_op: f64,
}

/// `between` runs after each pass, off the clock.
fn time<C: Contender>(
    contender: &C,
    trace: &Trace,
    between: impl Fn() -> Result<()>,
) -> Result<Times> {
    let mut blocks: Vec<Option<C::Block>> = (0..trace.allocations).map(|_| None).collect();
    let free = |slot: &mut Option<C::Block>| slot.take().map_or(Ok(()), |it| contender.free(it));
    let mut seconds = Vec::new();
    for _ in 0..=WARM_PASSES {
        let start = Instant::now();
        for &operation in &trace.operations {
            match operation {
                Operation::Allocate { block, bytes, stream } => {
                    blocks[block] = Some(contender.allocate(bytes, stream)?);
                }
                Operation::Free { block } => free(&mut blocks[block])?,
            }
        }
        seconds.push(start.elapsed().as_secs_f64());
        blocks.iter_mut().try_for_each(free)?;
        between()?;
    }
    seconds[1..].sort_by(f64::total_cmp);
    Ok(Times {
        first_pass_ms: seconds[0] * 1e3,
        warm_ns_per_op: seconds[1 + WARM_PASSES / 2] * 1e9 / trace.operations.len() as f64,
    })
}

fn on_gpu(traces: &[(String, Trace)]) -> Result<()> {
    let context = CudaContext::new(0)?;
    println!("{}\n", context.name()?);
    println!(
        "| trace | warm ns: cuvmm | driver's pool | ratio | first pass ms: cuvmm | driver's pool |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    let settle = || Ok(context.synchronize()?);
    for (name, trace) in traces {
        let queues = (0..trace.streams).map(|_| Ok(context.new_stream()?));
        let queues: Vec<_> = queues.collect::<Result<_>>()?;
        let ours = {
            let allocator = Allocator::new(0)?;
            let streams = queues.iter().map(|queue| Ok(allocator.stream(queue)?));
            let streams = streams.collect::<Result<_>>()?;
            time(&Cuvmm(allocator, streams), trace, settle)?
        };
        let pool = DriverPool::new(&context, &queues)?;
        let theirs = time(&pool, trace, settle)?;
        pool.trim()?;
        println!(
            "| {name} | {:.0} | {:.0} | {:.1} | {:.0} | {:.0} |",
            ours.warm_ns_per_op,
            theirs.warm_ns_per_op,
            theirs.warm_ns_per_op / ours.warm_ns_per_op,
            ours.first_pass_ms,
            theirs.first_pass_ms,
        );
    }
    Ok(())
}

fn on_simulated_driver(traces: &[(String, Trace)]) -> Result<()> {
    println!("| trace | warm ns |\n|---|--:|");
    for (name, trace) in traces {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().simulated(&sim).build()?;
        let streams = (0..trace.streams).map(|_| Ok(allocator.stream(&sim.stream(0)?)?));
        let streams = streams.collect::<Result<_>>()?;
        let times = time(&Cuvmm(allocator, streams), trace, || Ok(()))?;
        println!("| {name} | {:.0} |", times.warm_ns_per_op);
    }
    Ok(())
}

/// Cargo runs a benchmark in the package's folder.
fn traces(wanted: &str) -> Result<Vec<(String, Trace)>> {
    let files = fs::read_dir("benches/traces")?.map(|entry| Ok(entry?.path()));
    let mut paths: Vec<PathBuf> = files.collect::<Result<_>>()?;
    paths.sort();
    let mut traces = Vec::new();
    for path in paths {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".pickle.gz"));
        if let Some(name) = name.filter(|name| name.contains(wanted)) {
            traces.push((name.to_owned(), Trace::read(&path, None)?));
        }
    }
    Ok(traces)
}

fn main() -> Result<()> {
    let wanted = env::args().skip(1).find(|argument| !argument.starts_with('-'));
    let traces = traces(&wanted.unwrap_or_default())?;
    match Allocator::new(0).map(drop) {
        Ok(()) => on_gpu(&traces),
        Err(error) => {
            println!("The simulated driver, because {error}\n");
            on_simulated_driver(&traces)
        }
    }
}
