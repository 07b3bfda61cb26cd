//! Running a trace through an allocator, and measuring it.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::plot::Curve;
use super::{Failure, Operation, Progress, Trace};
use crate::allocator::{Allocator, Stream};
use crate::block::Block;
use crate::driver::sim::SimDriver;
use crate::driver::{Device, RawStream, with_second_try};
use crate::error::Result;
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
    /// The last operation of the first pass that made a memory call, counted from 1.
    pub settled_after: usize,
    pub warm_ns_per_op: Option<f64>,
}

pub(super) fn replay(
    allocator: &Allocator,
    trace: &Trace,
    passes: NonZeroU32,
    record: &mut Record,
) -> Result<Measured, Failure> {
    let setting_up = |error| Failure::of_allocator(&error, "setting up the replay");
    let mut run = Run::new(allocator, trace, passes).map_err(setting_up)?;
    // Unless the settings bound it, the history is whole, and doesn't slow the passes that are
    // timed.
    let borrows_history = record.wants_snapshot && allocator.lock().settings().history == 0;
    let set_history = |entries: usize| match borrows_history {
        true => allocator.configure(&format!("history:{entries}")).map_err(setting_up),
        false => Ok(()),
    };
    let mut measured = Measured::default();
    set_history(usize::MAX)?;
    let first = run.pass(1, |run, number| {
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

    let times = (2..=passes.get()).map(|pass| run.pass(pass, |_, _| Ok(())));
    let mut times = times.collect::<Result<Vec<_>, _>>()?;
    let per_op = |time: Duration| time.as_nanos() as f64 / trace.operations.len().max(1) as f64;
    Ok(Measured {
        stats: allocator.stats(),
        peak_physical: run.peak_physical(),
        warm_ns_per_op: median(&mut times).map(per_op),
        ..measured
    })
}

fn median(times: &mut [Duration]) -> Option<Duration> {
    times.sort_unstable();
    Some((*times.get(times.len() / 2)? + times[(times.len() - 1) / 2]) / 2)
}

struct Run<'a> {
    allocator: &'a Allocator,
    trace: &'a Trace,
    passes: NonZeroU32,
    streams: Vec<Stream>,
    blocks: Vec<Option<Block>>,
    /// The device's free bytes before the first operation, and the fewest seen since.
    free_at_start: usize,
    least_free: usize,
    progress: Progress,
}

impl<'a> Run<'a> {
    fn new(allocator: &'a Allocator, trace: &'a Trace, passes: NonZeroU32) -> Result<Self> {
        let streams = (0..trace.streams).map(|_| new_stream(allocator)).collect::<Result<_>>()?;
        let blocks = (0..trace.allocations).map(|_| None).collect();
        let free_at_start = allocator.open_device().free_bytes()?;
        let (least_free, progress) = (free_at_start, Progress::start());
        Ok(Self { allocator, trace, passes, streams, blocks, free_at_start, least_free, progress })
    }

    /// Frees what the last pass left, and replays. `observe` gets each operation's number after it.
    fn pass(
        &mut self,
        pass: u32,
        mut observe: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<Duration, Failure> {
        let (operations, passes) = (&self.trace.operations, self.passes);
        let place = |number: usize| {
            format!("pass {pass} of {passes}, operation {number} of {}", operations.len())
        };
        let (mut number, mut time) = (0, Duration::ZERO);
        (0..self.blocks.len())
            .try_for_each(|block| self.free(block))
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
        match operation {
            Operation::Allocate { block, bytes, stream } => {
                self.blocks[block] = Some(self.allocator.allocate(bytes, &self.streams[stream])?);
                Ok(())
            }
            Operation::Free { block } => self.free(block),
        }
    }

    #[inline]
    fn free(&mut self, block: usize) -> Result<()> {
        self.blocks[block].take().map_or(Ok(()), |block| self.allocator.free(block))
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
