//! Ways of allocating that are meant to defeat the policy. `benches/patterns.rs` measures them too.

use std::ops::Range;

use cuvmm::{Allocator, Block, Stream};

const MIB: usize = 1 << 20;

pub type Shape = fn(&mut Job);

/// The policy keeps these within the bound.
pub const TAMED: [(&str, Shape); 5] = [
    ("a survivor of 1 to 6 MiB after each large temporary", survivors_of_temporaries),
    ("survivors of 1 to 6 MiB between blocks of 20 to 80", |job| interleaved(job, MIB..6 * MIB)),
    ("phases of small, middling and large blocks", |job| phases(job, 0)),
    ("64 buffers that grow by copying, from 1 MiB to 150", |job| growing(job, 64, MIB)),
    ("4 buffers that grow by copying, from 16 MiB to 2,400", |job| growing(job, 4, 16 * MIB)),
];

pub const UNTAMED: [(&str, Shape); 3] = [
    ("survivors of 10 to 30 MiB between blocks of 20 to 80", |job| {
        interleaved(job, 10 * MIB..30 * MIB)
    }),
    ("the phases, with 1% of the blocks surviving each", |job| phases(job, 10)),
    ("400 blocks of 1 to 64 MiB, replaced at random", churn),
];

pub struct Job {
    allocator: Allocator,
    stream: Stream,
    random: fastrand::Rng,
}

/// The requested peak, the physical peak less that, and the bound on it: 1% and 96 MiB.
pub fn figures(allocator: Allocator, shape: Shape, seed: u64) -> [usize; 3] {
    let (stream, random) = (allocator.default_stream(), fastrand::Rng::with_seed(seed));
    let mut job = Job { allocator, stream, random };
    shape(&mut job);
    let stats = job.allocator.stats();
    let requested = stats.requested_bytes.all.peak;
    [requested, stats.reserved_bytes.all.peak - requested, requested / 100 + 96 * MIB]
}

impl Job {
    fn take(&mut self, sizes: Range<usize>) -> Block {
        self.allocator.allocate(self.random.usize(sizes), &self.stream).unwrap()
    }

    fn give(&self, block: Block) {
        self.allocator.free(block).unwrap();
    }

    fn fill(&mut self, bytes: usize, sizes: Range<usize>) -> Vec<Block> {
        (0..2 * bytes / (sizes.start + sizes.end)).map(|_| self.take(sizes.clone())).collect()
    }
}

fn survivors_of_temporaries(job: &mut Job) {
    for _ in 0..400 {
        let temporary = job.take(200 * MIB..800 * MIB);
        let _survivor = job.take(MIB..6 * MIB);
        job.give(temporary);
    }
}

/// The gaps are then of no use to what follows, unless their chunks move.
fn interleaved(job: &mut Job, survivors: Range<usize>) {
    let pair = |_| (job.take(20 * MIB..80 * MIB), job.take(survivors.clone())).0;
    Vec::from_iter((0..200).map(pair)).into_iter().for_each(|block| job.give(block));
    job.fill(10_000 * MIB, 400 * MIB..600 * MIB);
}

fn phases(job: &mut Job, surviving_of_a_thousand: usize) {
    for sizes in [MIB / 4..MIB, 100 * MIB..900 * MIB, 2 * MIB..12 * MIB].iter().cycle().take(7) {
        for block in job.fill(8000 * MIB, sizes.clone()) {
            if job.random.usize(..1000) >= surviving_of_a_thousand {
                job.give(block);
            }
        }
    }
}

fn growing(job: &mut Job, count: usize, step: usize) {
    let mut buffers = Vec::from_iter((0..count).map(|_| job.take(step..2 * step)));
    for buffer in (0..150).flat_map(|_| 0..count) {
        let len = buffers[buffer].len();
        let longer = job.take(len + step / 2..len + step * 3 / 2);
        job.give(std::mem::replace(&mut buffers[buffer], longer));
    }
}

fn churn(job: &mut Job) {
    let mut blocks = Vec::from_iter((0..400).map(|_| job.take(MIB..64 * MIB)));
    for _ in 0..10_000 {
        let (at, new) = (job.random.usize(..blocks.len()), job.take(MIB..64 * MIB));
        job.give(std::mem::replace(&mut blocks[at], new));
    }
}
