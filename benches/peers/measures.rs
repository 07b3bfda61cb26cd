//! What each allocator is put through. A measure gives a few figures, with NaN for those it lacks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaStream, LaunchConfig, PushKernelArg, result};
use cudarc::nvrtc::Ptx;
use cuvmm::cli::{Operation, Trace};

use crate::contenders::{Contender, Plain};
use crate::{MIB, Result, median};

const WARM_PASSES: usize = 9;
/// A replay's pass is given up after this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// An allocator, and a stream of the GPU unless that is simulated.
pub struct Bench<C>(pub C, pub Option<Arc<CudaStream>>);

enum Pass {
    Whole(f64),
    /// After this many seconds for each operation.
    GivenUp(f64),
    OutOfMemory,
}

impl<C: Contender> Bench<C> {
    /// The first pass in ms, its waste in MiB, a warm operation in ns, and a warm pass's maps.
    pub fn replay(&self, trace: &Trace) -> Result<Vec<f64>> {
        let first = match self.pass(trace, PATIENCE)? {
            Pass::Whole(seconds) => seconds,
            Pass::GivenUp(each) => return Ok(vec![f64::NAN, f64::NAN, each * 1e9, f64::NAN]),
            Pass::OutOfMemory => return Err("the card is too small for a trace".into()),
        };
        let waste = self.0.peak()?.map(|peak| (peak - trace.peak_requested()) as f64 / MIB as f64);
        let (mut times, mut maps, start) = (Vec::new(), Vec::new(), Instant::now());
        while times.len() < WARM_PASSES && start.elapsed() < PATIENCE / 2 {
            let before = self.0.maps();
            times.push(match self.pass(trace, PATIENCE)? {
                Pass::Whole(seconds) => seconds / trace.operations.len() as f64,
                Pass::GivenUp(each) => each,
                Pass::OutOfMemory => f64::NAN,
            });
            maps.extend(self.0.maps().zip(before).map(|(after, before)| (after - before) as f64));
        }
        Ok(vec![first * 1e3, waste.unwrap_or(f64::NAN), median(times) * 1e9, median(maps)])
    }

    /// A first pass in ms, when the card has only `spare` thousandths more than the requested peak.
    pub fn squeeze(&self, trace: &Trace, spare: usize) -> Result<Vec<f64>> {
        let room = trace.peak_requested() * (1000 + spare) / 1000;
        let bytes = result::mem_get_info()?.0.checked_sub(room).ok_or("the card is too small")?;
        let ballast = Plain.allocate(bytes / (2 * MIB) * (2 * MIB), 0).ok_or("no ballast")?;
        let pass = self.pass(trace, Duration::MAX)?;
        Plain.free(ballast);
        Ok(vec![match pass {
            Pass::Whole(seconds) => seconds * 1e3,
            _ => f64::NAN,
        }])
    }

    /// Millions of pairs a second in all, from threads with a stream each.
    pub fn threads(&self, threads: usize) -> Vec<f64> {
        let (is_over, ready) = (AtomicBool::new(false), Barrier::new(threads + 1));
        let work = |stream| {
            self.bind();
            self.pair(MIB, stream);
            ready.wait();
            let turns = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
            turns.map(|turn| self.pair(4096 + 512 * (turn % 64), stream)).count()
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|it| scope.spawn(move || work(it))).collect();
            ready.wait();
            let start = Instant::now();
            thread::sleep(Duration::from_millis(250));
            is_over.store(true, Ordering::Relaxed);
            let pairs: usize = workers.into_iter().flat_map(|worker| worker.join()).sum();
            vec![pairs as f64 / start.elapsed().as_secs_f64() / 1e6]
        })
    }

    /// The ns of one pair on this thread.
    pub fn pairs(&self, stream: usize) -> Vec<f64> {
        self.pair(MIB, stream);
        let start = Instant::now();
        let batches = (0..).take_while(|_| start.elapsed() < Duration::from_millis(100));
        let batch = |_| (0..256).map(|turn| self.pair(4096 + 512 * (turn % 64), stream)).count();
        let pairs: usize = batches.map(batch).sum();
        vec![start.elapsed().as_secs_f64() * 1e9 / pairs as f64]
    }

    /// A growth by 8 GiB, and the longest cached pair on another thread meanwhile, both in µs.
    pub fn overtake(&self) -> Result<Vec<f64>> {
        // Its neighbour keeps the cached memory from being given to the growth.
        let neighbour = self.0.allocate(4096, 0).ok_or("no memory")?;
        self.pair(4096, 0);
        let ready = Barrier::new(2);
        thread::scope(|scope| {
            let grower = scope.spawn(|| {
                self.bind();
                self.pair(4096, 1);
                ready.wait();
                let start = Instant::now();
                (self.0.allocate(8 << 30, 1), start.elapsed())
            });
            ready.wait();
            let mut longest = Duration::ZERO;
            while !grower.is_finished() {
                let start = Instant::now();
                self.pair(4096, 0);
                longest = longest.max(start.elapsed());
            }
            let (block, growth) = grower.join().map_err(|_| "a thread panicked")?;
            [block.ok_or("no memory")?, neighbour].into_iter().for_each(|it| self.0.free(it));
            Ok([growth, longest].map(|time| time.as_secs_f64() * 1e6).into())
        })
    }

    /// GB/s for a copy between two blocks of `mib`, and for a kernel that writes one.
    pub fn bandwidth(&self, mib: usize) -> Result<Vec<f64>> {
        let (queue, bytes) = (self.1.as_ref().ok_or("no GPU")?, mib * MIB);
        let [from, to] = [0; 2].map(|_| self.0.allocate(bytes, 0).ok_or("no memory"));
        let blocks = [from?, to?];
        let [from, to] = blocks.each_ref().map(C::address);
        let kernels = Ptx::from_src(include_str!("../../tests/gpu/kernels.ptx"));
        let pattern = queue.context().load_module(kernels)?.load_function("pattern")?;
        let rate = |work: &dyn Fn() -> Result| -> Result<f64> {
            let (count, mut rates) = ((16 << 10) / mib, Vec::new());
            for _ in 0..5 {
                let start = Instant::now();
                (0..count).try_for_each(|_| work())?;
                queue.synchronize()?;
                rates.push((count * bytes) as f64 / start.elapsed().as_secs_f64() / 1e9);
            }
            Ok(median(rates))
        };
        let kernel = rate(&|| {
            let (mut launch, words) = (queue.launch_builder(&pattern), bytes as u64 / 8);
            let shape = LaunchConfig::for_num_elems(1 << 20);
            // SAFETY: these are the kernel's arguments for writing, and it stays within the block.
            unsafe { launch.arg(&from).arg(&words).arg(&1u64).arg(&0u64).launch(shape) }?;
            Ok(())
        })?;
        // SAFETY: both blocks have that many bytes.
        let copy = || Ok(unsafe { result::memcpy_dtod_async(to, from, bytes, queue.cu_stream()) }?);
        let copy = rate(&copy)?;
        blocks.into_iter().for_each(|block| self.0.free(block));
        Ok(vec![copy, kernel])
    }

    /// Comes after each measure.
    pub fn start_afresh(&self) -> Result {
        self.settle()?;
        self.0.start_afresh()
    }

    fn pass(&self, trace: &Trace, patience: Duration) -> Result<Pass> {
        let mut blocks: Vec<_> = (0..trace.allocations).map(|_| None).collect();
        let pass = self.run(trace, &mut blocks, patience);
        blocks.into_iter().flatten().for_each(|block| self.0.free(block));
        self.settle().map(|()| pass)
    }

    #[inline(never)]
    fn run(&self, trace: &Trace, blocks: &mut [Option<C::Block>], patience: Duration) -> Pass {
        const BATCH: usize = 1024;
        let start = Instant::now();
        for (done, batch) in trace.operations.chunks(BATCH).enumerate() {
            if start.elapsed() > patience {
                return Pass::GivenUp(start.elapsed().as_secs_f64() / (done * BATCH) as f64);
            }
            for &operation in batch {
                match operation {
                    Operation::Allocate { block, bytes, stream } => {
                        blocks[block] = self.0.allocate(bytes, stream);
                        if blocks[block].is_none() {
                            return Pass::OutOfMemory;
                        }
                    }
                    Operation::Free { block } => {
                        blocks[block].take().into_iter().for_each(|block| self.0.free(block));
                    }
                }
            }
        }
        Pass::Whole(start.elapsed().as_secs_f64())
    }

    fn pair(&self, bytes: usize, stream: usize) {
        self.0.free(self.0.allocate(bytes, stream).expect("there is room"));
    }

    fn bind(&self) {
        self.1.iter().for_each(|queue| queue.context().bind_to_thread().expect("it is live"));
    }

    fn settle(&self) -> Result {
        Ok(self.1.iter().try_for_each(|queue| queue.context().synchronize())?)
    }
}
