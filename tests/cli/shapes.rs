//! Made-up jobs, as RMM logs. `benches/patterns.rs` measures them too.

use std::collections::HashMap;
use std::fmt::Write;
use std::ops::Range;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

pub type Shape = fn(&mut Pattern);

pub const SHAPES: [(&str, Shape); 14] = [
    ("serving", |it| serving(it, 6000, 24 * GIB, 8192, 1)),
    ("serving_streams", |it| serving(it, 6000, 24 * GIB, 8192, 8)),
    ("serving_full_card", |it| serving(it, 6000, 77 * GIB, 32_768, 1)),
    ("random_sizes", random_sizes),
    ("training", |it| training(it, 0)),
    ("training_keeps", |it| training(it, 30)),
    ("sharded", sharded),
    ("comb", comb),
    ("decoding", decoding),
    ("growing_buffers", |it| growing(it, 64, MIB)),
    ("large_growing_buffers", |it| growing(it, 4, 16 * MIB)),
    ("survivors_of_temporaries", survivors_of_temporaries),
    ("survivors_between", survivors_between),
    ("phases", phases),
];

type Block = usize;

pub struct Pattern {
    pub log: String,
    /// Of the requested bytes.
    pub peak: u64,
    live: u64,
    /// Each with its size and its stream.
    blocks: HashMap<Block, (u64, usize)>,
    random: fastrand::Rng,
}

impl Pattern {
    pub fn of(shape: impl FnOnce(&mut Self), seed: u64) -> Self {
        let (log, random) =
            ("Thread,Time,Action,Pointer,Size,Stream\n".into(), fastrand::Rng::with_seed(seed));
        let mut pattern = Self { log, peak: 0, live: 0, blocks: HashMap::new(), random };
        shape(&mut pattern);
        pattern
    }

    fn take_on(&mut self, stream: usize, bytes: u64) -> Block {
        let block = self.log.len();
        self.blocks.insert(block, (bytes, stream));
        self.live += bytes;
        self.peak = self.peak.max(self.live);
        writeln!(self.log, "1,0,allocate,{block:#x},{bytes},{stream:#x}").unwrap();
        block
    }

    fn take(&mut self, bytes: u64) -> Block {
        self.take_on(0, bytes)
    }

    fn take_any(&mut self, sizes: Range<u64>) -> Block {
        let bytes = self.random.u64(sizes);
        self.take(bytes)
    }

    fn give(&mut self, blocks: impl IntoIterator<Item = Block>) {
        for block in blocks {
            let (bytes, stream) = self.blocks.remove(&block).unwrap();
            self.live -= bytes;
            writeln!(self.log, "1,0,free,{block:#x},{bytes},{stream:#x}").unwrap();
        }
    }

    /// Each order of magnitude is as likely as the next.
    fn of_any_magnitude(&mut self, Range { start, end }: Range<u64>) -> u64 {
        (start as f64 * (end as f64 / start as f64).powf(self.random.f64())) as u64
    }

    /// Frees groups at random until `bytes` more would be within `room`.
    fn make_room(&mut self, groups: &mut Vec<Vec<Block>>, bytes: u64, room: u64) {
        while self.live + bytes > room {
            let group = groups.swap_remove(self.random.usize(..groups.len()));
            self.give(group);
        }
    }
}

/// Requests of all lengths end in any order, and each has a cache for each of four layers.
fn serving(job: &mut Pattern, requests: usize, room: u64, longest: u64, streams: usize) {
    (0..14).for_each(|_| _ = job.take(room / 70));
    let mut running = Vec::new();
    for stream in (0..streams).cycle().take(requests) {
        let unit = job.of_any_magnitude(32..longest) * 16 * KIB;
        job.make_room(&mut running, 11 * unit, room);
        let layer = |_| {
            let [scratch, cache] = [3, 2].map(|units| job.take_on(stream, units * unit));
            job.give([scratch]);
            cache
        };
        running.push((0..4).map(layer).collect());
    }
}

/// Columns from 4 KiB to 512 MiB, freed in any order.
fn random_sizes(job: &mut Pattern) {
    let mut columns = Vec::new();
    for _ in 0..20_000 {
        let bytes = job.of_any_magnitude(4 * KIB..512 * MIB);
        job.make_room(&mut columns, bytes, 16 * GIB);
        columns.push(vec![job.take(bytes)]);
    }
}

/// Batches of varying length. In this many layers of a hundred, an output outlasts its step.
fn training(job: &mut Pattern, keeping: usize) {
    const WEIGHTS: u64 = 96 * MIB;
    (0..96).for_each(|_| _ = job.take(WEIGHTS));
    let mut outputs = Vec::new();
    for _ in 0..60 {
        let (rows, mut activations, mut gradients) =
            (job.random.u64(1024..16_384), Vec::new(), Vec::new());
        let unit = rows * 4 * KIB;
        for _ in 0..24 {
            let scratch = job.take(3 * unit);
            activations.push([unit, 4 * unit, 4 * rows, unit].map(|bytes| job.take(bytes)));
            job.give([scratch]);
            if job.random.usize(..100) < keeping {
                let bytes = job.of_any_magnitude(2 * MIB..40 * MIB);
                outputs.push(job.take(bytes));
            }
        }
        for layer in activations.into_iter().rev() {
            let scratch = job.take(4 * unit);
            gradients.push(job.take(WEIGHTS));
            job.give(layer.into_iter().chain([scratch]));
        }
        job.random.shuffle(&mut outputs);
        job.give(gradients.into_iter().chain(outputs.split_off(outputs.len().min(120))));
    }
}

/// Every step is the same. One stream gathers the next layer's weights, and another reduces gradients.
fn sharded(job: &mut Pattern) {
    let (mut weights, mut outputs) = ([0; 32], [[0; 3]; 32]);
    weights.fill_with(|| job.random.u64(300..520) * MIB + 4096);
    outputs.as_flattened_mut().fill_with(|| job.random.u64(20..200) * MIB + 512);
    weights.iter().for_each(|bytes| _ = job.take(bytes / 4 * 3));
    for _ in 0..30 {
        let (mut next, mut saved, mut shards) =
            (job.take_on(1, weights[0]), Vec::new(), Vec::new());
        for (layer, sizes) in outputs.iter().enumerate() {
            let own = std::mem::replace(&mut next, job.take_on(1, weights[31.min(layer + 1)]));
            saved.push(sizes.map(|bytes| job.take(bytes)));
            job.give([own]);
        }
        for (layer, saved) in saved.into_iter().enumerate().rev() {
            let own = std::mem::replace(&mut next, job.take_on(1, weights[layer.max(1) - 1]));
            let gradients = [job.take(weights[layer]), job.take_on(2, 2 * weights[layer])];
            shards.push(job.take_on(2, weights[layer] / 4));
            job.give(saved.into_iter().chain([own]).chain(gradients));
        }
        job.give([next].into_iter().chain(shards));
    }
}

/// Every other block of 20 MiB is freed, and one request asks for all those bytes.
fn comb(job: &mut Pattern) {
    let blocks = Vec::from_iter((0..3200).map(|_| job.take(20 * MIB)));
    job.give(blocks.into_iter().step_by(2));
    job.take(1600 * 20 * MIB);
}

/// At each token, every cache is copied into one that is a row longer.
fn decoding(job: &mut Pattern) {
    job.take(38 * GIB);
    let mut caches = [0; 160].map(|_| job.take(32 * MIB));
    for rows in 1..=64 {
        for cache in &mut caches {
            let shorter = std::mem::replace(cache, job.take(32 * MIB + rows * 2 * KIB));
            job.give([shorter]);
        }
    }
}

/// Buffers take turns to be copied into one that is about a step longer.
fn growing(job: &mut Pattern, count: usize, step: u64) {
    let mut buffers = Vec::from_iter((0..count).map(|_| job.take_any(step..2 * step)));
    for at in (0..150).flat_map(|_| 0..count) {
        let bytes = job.blocks[&buffers[at]].0;
        let longer = job.take_any(bytes + step / 2..bytes + step * 3 / 2);
        job.give([std::mem::replace(&mut buffers[at], longer)]);
    }
}

fn survivors_of_temporaries(job: &mut Pattern) {
    for _ in 0..400 {
        let temporary = job.take_any(200 * MIB..800 * MIB);
        job.take_any(MIB..6 * MIB);
        job.give([temporary]);
    }
}

/// The gaps between them are too small for the blocks that follow.
fn survivors_between(job: &mut Pattern) {
    let pair = |_| (job.take_any(20 * MIB..80 * MIB), job.take_any(MIB..30 * MIB)).0;
    let gaps = Vec::from_iter((0..200).map(pair));
    job.give(gaps);
    (0..20).for_each(|_| _ = job.take_any(400 * MIB..600 * MIB));
}

/// Small, large and middling blocks fill 8,000 MiB in turn.
fn phases(job: &mut Pattern) {
    for sizes in [MIB / 4..MIB, 100 * MIB..900 * MIB, 2 * MIB..12 * MIB].iter().cycle().take(7) {
        let count = 16_000 * MIB / (sizes.start + sizes.end);
        let blocks = Vec::from_iter((0..count).map(|_| job.take_any(sizes.clone())));
        job.give(blocks);
    }
}
