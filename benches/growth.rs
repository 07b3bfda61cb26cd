//! The host's time for an operation as the number of live blocks grows, on the simulated driver.
//!
//! `cargo bench --features sim --bench growth [-- PART_OF_A_NAME]`

use std::env;
use std::ops::Range;
use std::time::Instant;

use cuvmm::sim::{SimConfig, SimDriver, SimStream};
use cuvmm::{Allocator, Backend, Block, Result, Slack, Stream};

const MIB: usize = 1 << 20;
const COUNTS: [usize; 3] = [10_000, 100_000, 1_000_000];

/// Live blocks, with a free one between each two.
struct Heap {
    allocator: Allocator,
    queues: [SimStream; 2],
    streams: [Stream; 2],
    live: Vec<Block>,
    sizes: Range<usize>,
    random: fastrand::Rng,
}

impl Heap {
    fn new(backend: Backend, count: usize, sizes: Range<usize>) -> Result<Self> {
        let device = SimConfig::default().device_bytes(8 << 40);
        let (sim, settings) = (SimDriver::new(device), Allocator::builder().backend(backend));
        let is_vmm = backend == Backend::Vmm;
        let settings = if is_vmm { settings.slack(Slack::Fraction(0.0)) } else { settings };
        let allocator = settings.simulated(&sim).build()?;
        let queues = [sim.stream(0)?, sim.stream(0)?];
        let streams = [allocator.stream(&queues[0])?, allocator.stream(&queues[1])?];
        let (live, random) = (Vec::new(), fastrand::Rng::with_seed(1));
        let mut heap = Self { allocator, queues, streams, live, sizes, random };
        let mut gaps = Vec::new();
        for _ in 0..count {
            let [block, gap] = [heap.block(0)?, heap.block(0)?];
            heap.live.push(block);
            gaps.push(gap);
        }
        // The stream stays busy, so the gaps stay in its cache.
        heap.keep_busy(0);
        gaps.into_iter().try_for_each(|gap| heap.allocator.free(gap))?;
        Ok(heap)
    }

    fn block(&mut self, stream: usize) -> Result<Block> {
        self.allocator.allocate(self.random.usize(self.sizes.clone()), &self.streams[stream])
    }

    fn keep_busy(&self, stream: usize) {
        self.queues[stream].write(self.live[stream].address(), 1, 0);
    }

    fn replace(&mut self) -> Result<()> {
        let (at, new) = (self.random.usize(2..self.live.len()), self.block(0)?);
        self.allocator.free(std::mem::replace(&mut self.live[at], new))
    }

    /// Two gaps, and a request that needs both.
    fn gather(&mut self) -> Result<()> {
        let take = |mib| self.allocator.allocate(mib * MIB, &self.streams[0]);
        let [low, wall, high] = [take(16)?, take(16)?, take(16)?];
        self.allocator.free(low).and_then(|()| self.allocator.free(high))?;
        self.allocator.free(take(32)?).and_then(|()| self.allocator.free(wall))
    }

    /// A request that no gap can hold. It stays live, so that the next one moves chunks too.
    fn glean(&mut self) -> Result<()> {
        self.live.push(self.allocator.allocate(8 * MIB, &self.streams[0])?);
        Ok(())
    }

    /// Another stream needs a block that the first has freed behind a fence.
    fn hand_over(&mut self) -> Result<()> {
        for stream in [0, 1] {
            self.allocator.free(self.allocator.allocate(64 * MIB, &self.streams[stream])?)?;
            self.queues[stream].finish();
            self.keep_busy(stream);
        }
        Ok(())
    }

    fn share(&mut self) -> Result<()> {
        let block = self.block(0)?;
        self.allocator.record_stream(&block, &self.streams[1])?;
        self.queues[0].finish();
        self.allocator.free(block)
    }

    fn trim(&mut self) -> Result<()> {
        self.allocator.free(self.allocator.allocate(64 * MIB, &self.streams[0])?)?;
        self.allocator.trim().map(drop)
    }

    fn capture(&mut self) -> Result<()> {
        let (allocator, stream) = (&self.allocator, &self.streams[0]);
        allocator.capture(stream, || allocator.free(allocator.allocate(MIB, stream)?)).map(drop)
    }
}

type Work = fn(&mut Heap) -> Result<()>;

/// The median of several batches, without the time in the driver's calls for memory.
#[inline(never)]
fn nanoseconds(heap: &mut Heap, batch: u32, work: Work) -> Result<u128> {
    let mut times = Vec::new();
    for _ in 0..9 {
        let (start, in_driver) = (Instant::now(), heap.allocator.stats().driver_time);
        (0..batch).try_for_each(|_| work(heap))?;
        let own = start.elapsed() - (heap.allocator.stats().driver_time - in_driver);
        times.push(own.as_nanos() / u128::from(batch));
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let (small, large) = (1..8192, 2 * MIB..3 * MIB);
    // Replacing blocks closes the gaps, so each heap has the same share of them replaced.
    let works: [(&str, &Range<usize>, [u32; 3], Work); 7] = [
        ("an allocation and a free", &small, [200, 2_000, 20_000], Heap::replace),
        ("the same with a recorded stream", &small, [2_000; 3], Heap::share),
        ("a request that gathers two gaps", &small, [20; 3], Heap::gather),
        ("a request among gaps of over a granule", &large, [20; 3], Heap::glean),
        ("a block that passes between streams", &small, [20; 3], Heap::hand_over),
        ("growth and a trim", &small, [20; 3], Heap::trim),
        ("a capture", &small, [20; 3], Heap::capture),
    ];
    let wanted = env::args().skip(1).find(|it| !it.starts_with('-')).unwrap_or_default();
    println!("| backend | ns for | 10,000 | 100,000 | 1,000,000 |\n|---|---|--:|--:|--:|");
    for backend in [Backend::Vmm, Backend::Fallback] {
        for &(name, sizes, batches, work) in works.iter().filter(|it| it.0.contains(&wanted)) {
            print!("| {backend} | {name} |");
            for (count, batch) in COUNTS.into_iter().zip(batches) {
                let mut heap = Heap::new(backend, count, sizes.clone())?;
                print!(" {} |", nanoseconds(&mut heap, batch, work)?);
            }
            println!();
        }
    }
    Ok(())
}
