//! Running a trace through an allocator, and measuring it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arguments::{ReplayArguments, StreamRule};
use super::lag::Lag;
use super::plot::Curve;
use super::{Failure, Operation, Progress, Trace};
use crate::allocator::{Allocator, Stream};
use crate::block::Block;
use crate::driver::sim::SimDriver;
use crate::driver::{Device, RawStream, with_second_try};
use crate::error::{Error, Result};
use crate::snapshot::Snapshot;
use crate::stats::{ChunkCounts, Stats};
use crate::streams::StreamOwner;

/// Progress is shown, and the clock is read, between batches of this many operations.
const BATCH: usize = 4096;

/// What the first pass leaves to look at, even if it fails.
pub(super) struct Record {
    pub requested: Curve,
    pub physical: Curve,
    wants_snapshot: bool,
    pub snapshot: Option<Snapshot>,
}

impl Record {
    pub fn new(trace: &Trace, wants_snapshot: bool) -> Self {
        let [requested, physical] = [0; 2].map(|_| Curve::new(trace.operations.len()));
        Self { requested, physical, wants_snapshot, snapshot: None }
    }
}

#[derive(Default)]
pub(super) struct Measured {
    /// After all the passes.
    pub stats: Stats,
    /// By the driver's count.
    pub peak_physical: usize,
    /// In the first pass.
    pub chunks: ChunkCounts,
    pub chunks_in_last_pass: ChunkCounts,
    /// The last operation of the first pass that made a memory call, counted from 1.
    pub settled_after: usize,
    pub warm_ns_per_op: Option<f64>,
}

pub(super) fn replay(
    allocator: &Allocator,
    trace: &Trace,
    arguments: &ReplayArguments,
    record: &mut Record,
) -> Result<Measured, Failure> {
    let title = |pass: u32| format!("pass {pass} of {}", arguments.passes);
    let mut run = Run::new(allocator, trace, arguments).map_err(setting_up)?;
    // Unless the settings bound it, the history is whole, and doesn't slow the passes that are
    // timed.
    let borrows_history = record.wants_snapshot && allocator.lock().settings().history == 0;
    let set_history = |entries: usize| match borrows_history {
        true => allocator.configure(&format!("history:{entries}")).map_err(setting_up),
        false => Ok(()),
    };
    let mut measured = Measured::default();
    set_history(usize::MAX)?;
    let first = run.pass(&title(1), |run, number| {
        let Stats { requested_bytes, reserved_bytes, chunks, .. } = allocator.stats();
        record.requested.note(number, requested_bytes.all.current);
        record.physical.note(number, reserved_bytes.all.current);
        if chunks != measured.chunks {
            (measured.chunks, measured.settled_after) = (chunks, number);
            run.sample_driver()?;
        }
        Ok(())
    });
    record.snapshot = record.wants_snapshot.then(|| allocator.snapshot());
    first?;
    set_history(0)?;

    let mut before_last = ChunkCounts::default();
    let times = (2..=arguments.passes.get()).map(|pass| {
        before_last = allocator.stats().chunks;
        run.pass(&title(pass), |_, _| Ok(()))
    });
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    let per_op = |time: Duration| time.as_nanos() as f64 / trace.operations.len().max(1) as f64;
    let stats = allocator.stats();
    Ok(Measured {
        stats,
        chunks_in_last_pass: difference(stats.chunks, before_last),
        peak_physical: run.peak_physical(),
        warm_ns_per_op: median(&mut times).map(per_op),
        ..measured
    })
}

/// One pass, with nothing measured.
pub(super) fn try_once(
    allocator: &Allocator,
    trace: &Trace,
    arguments: &ReplayArguments,
) -> Result<(), Failure> {
    let mut run = Run::new(allocator, trace, arguments).map_err(setting_up)?;
    run.pass("a trial on another card", |_, _| Ok(())).map(drop)
}

fn setting_up(error: Error) -> Failure {
    Failure::of_allocator(&error, "setting up the replay")
}

fn difference(now: ChunkCounts, before: ChunkCounts) -> ChunkCounts {
    ChunkCounts {
        created: now.created - before.created,
        mapped: now.mapped - before.mapped,
        moved: now.moved - before.moved,
        unmapped: now.unmapped - before.unmapped,
        released: now.released - before.released,
    }
}

fn median(times: &mut [Duration]) -> Option<Duration> {
    times.sort_unstable();
    Some((*times.get(times.len() / 2)? + times[(times.len() - 1) / 2]) / 2)
}

struct Run<'a> {
    allocator: &'a Allocator,
    trace: &'a Trace,
    streams: Vec<Stream>,
    lag: Option<Lag>,
    blocks: Vec<Option<Block>>,
    /// The device's free bytes before the first operation, and the fewest seen since.
    free_at_start: usize,
    least_free: usize,
    progress: Progress,
}

impl<'a> Run<'a> {
    fn new(allocator: &'a Allocator, trace: &'a Trace, flags: &ReplayArguments) -> Result<Self> {
        if flags.stream_rule == StreamRule::C {
            allocator.lock().use_barriers();
        }
        let lag = allocator.simulator().zip(flags.lag);
        let lag = lag.map(|(sim, operations)| Lag::new(sim, trace, operations)).transpose()?;
        let streams = match &lag {
            Some(lag) => lag.streams.iter().map(|it| allocator.stream(it)).collect(),
            None => (0..trace.streams).map(|_| new_stream(allocator)).collect::<Result<_>>(),
        };
        let free_at_start = allocator.open_device().free_bytes()?;
        Ok(Self {
            allocator,
            trace,
            streams: streams?,
            lag,
            blocks: (0..trace.allocations).map(|_| None).collect(),
            free_at_start,
            least_free: free_at_start,
            progress: Progress::start(),
        })
    }

    /// Frees what the last pass left, and replays. `observe` gets each operation's number after it.
    fn pass(
        &mut self,
        title: &str,
        mut observe: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Duration, Failure> {
        let operations = &self.trace.operations;
        let place = |number: usize| format!("{title}, operation {number} of {}", operations.len());
        let (mut number, mut time) = (0, Duration::ZERO);
        let live = (0..self.blocks.len()).filter(|&block| self.blocks[block].is_some());
        Vec::from_iter(live)
            .into_iter()
            .try_for_each(|block| self.perform(Operation::Free { block }))
            .map_err(|error| Failure::of_allocator(&error, &place(number)))?;
        for batch in operations.chunks(BATCH) {
            self.progress.update(|| place(number));
            let start = Instant::now();
            for &operation in batch {
                number += 1;
                self.perform(operation)
                    .and_then(|()| observe(self, number))
                    .map_err(|error| Failure::of_allocator(&error, &place(number)))?;
            }
            time += start.elapsed();
        }
        self.sample_driver().map_err(|error| Failure::of_allocator(&error, &place(number)))?;
        Ok(time)
    }

    #[inline]
    fn perform(&mut self, operation: Operation) -> Result<()> {
        let Self { allocator, streams, blocks, lag, .. } = self;
        let mut make = || match operation {
            Operation::Allocate { block, bytes, stream } => {
                allocator.allocate(bytes, &streams[stream]).map(|new| blocks[block] = Some(new))
            }
            Operation::Free { block } => {
                blocks[block].take().map_or(Ok(()), |it| allocator.free(it))
            }
        };
        match lag {
            Some(lag) => lag.around(operation, make),
            None => make(),
        }
    }

    fn sample_driver(&mut self) -> Result<()> {
        self.least_free = self.least_free.min(self.allocator.open_device().free_bytes()?);
        Ok(())
    }

    /// The simulated driver keeps its own peak. The real one can only be asked now and then.
    fn peak_physical(&self) -> usize {
        let ledger = self.allocator.simulator().map(SimDriver::ledger);
        ledger.map_or(self.free_at_start - self.least_free, |ledger| ledger.physical.peak)
    }
}

/// cudarc could make one on a current driver, but it panics on those that the fallback is for.
fn new_stream(allocator: &Allocator) -> Result<Stream> {
    struct Owned(Arc<Device>, RawStream);

    impl Drop for Owned {
        fn drop(&mut self) {
            let _ = with_second_try(|| self.0.call(|driver| driver.destroy_stream(self.1)));
        }
    }

    let device = allocator.open_device();
    let raw = device.call(|driver| driver.create_stream())?;
    allocator.register(raw, Some(StreamOwner::new(Arc::new(Owned(device.clone(), raw)))))
}
