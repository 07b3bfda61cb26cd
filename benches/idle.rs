//! The host's time for a miss beside idle pools and streams, on the simulated driver.
//!
//! `cargo bench --features sim --bench idle`

use std::any::Any;
use std::cell::RefCell;
use std::time::Instant;

use cuvmm::host::Hosted;
use cuvmm::sim::{SimConfig, SimDriver, SimStream};
use cuvmm::{Allocator, Block, Result, Stream};

const MIB: usize = 1 << 20;
const MISSES: u32 = 250;

struct Job {
    sim: SimDriver,
    allocator: Allocator,
    queue: SimStream,
    stream: Stream,
    /// Freed once all the pools have their memory, so that none takes another's.
    to_free: RefCell<Vec<Block>>,
}

/// Adds one pool or stream, which lasts as long as the result.
type Idler = fn(&Job) -> Result<Box<dyn Any>>;

fn pool_with_blocks(job: &Job) -> Result<Box<dyn Any>> {
    let pool = job.allocator.pool("idle").build()?;
    for bytes in [4096, 3 * MIB] {
        let _live = pool.allocate(bytes, &job.stream)?;
        job.allocator.free(pool.allocate(4096, &job.stream)?)?;
    }
    Ok(Box::new(pool))
}

fn pool_with_free_chunks(job: &Job) -> Result<Box<dyn Any>> {
    let pool = job.allocator.pool("idle").build()?;
    let block = pool.allocate(64 * MIB, &job.stream)?;
    job.queue.write(block.address(), 1, 0);
    job.to_free.borrow_mut().push(block);
    Ok(Box::new(pool))
}

fn kept_pool(job: &Job) -> Result<Box<dyn Any>> {
    let pool = job.allocator.pool("idle").keep_in_place(true).build()?;
    job.allocator.free(pool.allocate(4 * MIB, &job.stream)?)?;
    Ok(Box::new(pool))
}

fn graph(job: &Job) -> Result<Box<dyn Any>> {
    let Job { allocator, stream, .. } = job;
    Ok(Box::new(allocator.capture(stream, || allocator.free(allocator.allocate(MIB, stream)?))?))
}

fn stream(job: &Job) -> Result<Box<dyn Any>> {
    let stream = job.allocator.stream(&job.sim.stream(0)?)?;
    let _live = job.allocator.allocate(4096, &stream)?;
    job.allocator.free(job.allocator.allocate(4096, &stream)?)?;
    Ok(Box::new(stream))
}

/// The median of several batches of growths with a free before each, without the driver's calls for memory.
fn nanoseconds(idler: Idler, count: usize, has_c_rule: bool) -> Result<u128> {
    let sim = SimDriver::new(SimConfig::default().device_bytes(1 << 40));
    let settings = Allocator::builder().simulated(&sim);
    let allocator = if has_c_rule { Hosted::new(settings)?.clone() } else { settings.build()? };
    let (queue, to_free) = (sim.stream(0)?, RefCell::default());
    let job = Job { stream: allocator.stream(&queue)?, queue, sim, allocator, to_free };
    let _idle = (0..count).map(|_| idler(&job)).collect::<Result<Vec<_>>>()?;
    job.to_free.take().into_iter().try_for_each(|block| job.allocator.free(block))?;

    let (Job { allocator, stream, .. }, mut times) = (&job, Vec::new());
    for _ in 0..9 {
        let (start, in_driver) = (Instant::now(), allocator.stats().driver_time);
        for _ in 0..MISSES {
            allocator.free(allocator.allocate(512, stream)?)?;
            let _live = allocator.allocate(8 * MIB, stream)?;
        }
        let own = start.elapsed() - (allocator.stats().driver_time - in_driver);
        times.push(own.as_nanos() / u128::from(MISSES));
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let rows: [(&str, Idler, usize, bool); 6] = [
        ("pools with live blocks and scraps", pool_with_blocks, 1_000, false),
        ("pools with free chunks", pool_with_free_chunks, 1_000, false),
        ("pools that keep free chunks", kept_pool, 1_000, false),
        ("graphs", graph, 1_000, false),
        ("streams", stream, 2_000, false),
        ("streams under the rule of C", stream, 2_000, true),
    ];
    println!("| ns for a miss beside | ten | many | how many |\n|---|--:|--:|--:|");
    for (name, idler, count, has_c_rule) in rows {
        let [few, many] = [10, count].map(|count| nanoseconds(idler, count, has_c_rule));
        println!("| {name} | {} | {} | {count} |", few?, many?);
    }
    Ok(())
}
