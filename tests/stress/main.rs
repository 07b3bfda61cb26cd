//! The property tests' operations on a real GPU, from eight threads under a tight limit:
//! `cargo test --release --features sim --test stress -- --ignored --nocapture`.
//!
//! `STRESS_OPERATIONS` sets how many there are.

#![cfg(unix)]
#![allow(unsafe_code)]

// Other tests use the rest of these files.
#[allow(dead_code)]
#[path = "../gpu/card.rs"]
mod card;
#[allow(dead_code)]
#[path = "../sim/rig.rs"]
mod rig;
#[allow(dead_code)]
#[path = "../sim/model/steps.rs"]
mod steps;
mod worker;

use std::{env, thread};

use cuvmm::Allocator;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use self::card::{Card, MIB};
use self::worker::Worker;

const THREADS: u8 = 8;
const LIMIT: usize = 768 * MIB;

#[test]
#[ignore = "needs a GPU"]
fn a_million_random_operations_leave_no_wrong_word_and_no_memory() {
    let count = env::var("STRESS_OPERATIONS").map_or(1_000_000, |text| text.parse().unwrap());
    let card = Card::take();
    // cudarc waits for the device when it makes its first stream, which would break a capture.
    let _first = card.queue();
    let allocator = Allocator::builder().limit(LIMIT).build().unwrap();
    allocator.on_out_of_memory(|allocator, _| worker::evict(allocator));
    let work = |seed, count| {
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let (mut runner, steps) =
            (TestRunner::new_with_rng(Config::default(), random), steps::steps());
        let mut worker = Worker::new(&card, &allocator);
        while worker.operations * usize::from(THREADS) < count {
            worker.perform(steps.new_tree(&mut runner).unwrap().current());
        }
        worker.finish();
    };
    let run = |first: u8, count: usize| {
        let seeds = first..first + THREADS;
        thread::scope(|scope| seeds.for_each(|it| drop(scope.spawn(move || work(it, count)))));
    };
    // The driver takes memory of its own for its first streams and graphs, and keeps it.
    let cold = card.free_bytes();
    run(THREADS, count / 20);
    allocator.trim().unwrap();
    allocator.reset_accumulated_stats();
    let free = card.free_bytes();
    println!("{} MiB less free after the warm-up", cold.saturating_sub(free) / MIB);
    run(0, count);

    let (wrong, stats) = (card.wrong_words(), allocator.stats());
    allocator.trim().unwrap();
    let (held, lost) =
        (allocator.stats().reserved_bytes.all.current, free.saturating_sub(card.free_bytes()));
    println!(
        "{count} operations, {} allocations, {} moves, {} retries, {} refusals, {} sleeping MiB; \
         {wrong} wrong words; {held} bytes held and {} MiB less free at the end",
        stats.allocation.all.allocated,
        stats.chunks.moved,
        stats.num_alloc_retries,
        stats.num_ooms,
        stats.sleeping_bytes.allocated / MIB,
        lost / MIB,
    );
    assert_eq!((wrong, held), (0, 0));
    assert!(lost <= 64 * MIB && stats.reserved_bytes.all.peak <= LIMIT);
    assert!(stats.chunks.moved > 0 && stats.num_alloc_retries > 0);
}
