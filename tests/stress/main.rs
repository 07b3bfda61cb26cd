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

use std::sync::RwLock;
use std::time::Instant;
use std::{env, thread};

use cuvmm::Allocator;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use self::card::{Card, MIB};
use self::steps::Step;
use self::worker::Worker;

const THREADS: u8 = 8;
/// All memory must be back after each.
const ROUNDS: u8 = 10;
const LIMIT: usize = 768 * MIB;
/// Every other round may overflow.
const OVERFLOWS: [&str; 2] = ["overflow:none", "overflow:64MiB"];

#[test]
#[ignore = "needs a GPU"]
fn a_million_random_operations_leave_no_wrong_word_and_no_memory() {
    let count = env::var("STRESS_OPERATIONS").map_or(1_000_000, |text| text.parse().unwrap());
    let card = Card::take();
    // cudarc waits for the device when it makes its first stream, which would break a capture.
    let _first = card.queue();
    let allocator = Allocator::builder().limit(LIMIT).build().unwrap();
    allocator.on_out_of_memory(|allocator, _| worker::evict(allocator));
    let launching = RwLock::new(());
    let work = |seed| {
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let (mut runner, steps) =
            (TestRunner::new_with_rng(Config::default(), random), steps::steps());
        let mut worker =
            launching.read().map(|_beside_others| Worker::new(&card, &allocator)).unwrap();
        while worker.operations * usize::from(THREADS * ROUNDS) < count {
            match steps.new_tree(&mut runner).unwrap().current() {
                Step::Rebalance { .. } if worker.operations.is_multiple_of(64) => {
                    let _alone = launching.write().unwrap();
                    // SAFETY: no other thread launches work meanwhile.
                    unsafe { allocator.rebalance() }.unwrap();
                }
                step => {
                    let _beside_others = launching.read().unwrap();
                    worker.perform(step);
                }
            }
        }
        let _beside_others = launching.read().unwrap();
        worker.finish();
    };
    let (free, start) = (card.free_bytes(), Instant::now());
    let round = |round: u8| {
        allocator.configure(OVERFLOWS[usize::from(round % 2)]).unwrap();
        let seeds = round * THREADS..(round + 1) * THREADS;
        thread::scope(|scope| seeds.for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert_eq!(card.wrong_words(), 0);
        allocator.trim().unwrap();
        assert_eq!(allocator.stats().reserved_bytes.all.current, 0);
        let lost = free.saturating_sub(card.free_bytes());
        println!("{:.0?}: the driver has {} MiB less free", start.elapsed(), lost / MIB);
        lost
    };
    let lost: Vec<_> = (0..ROUNDS).map(round).collect();

    let stats = allocator.stats();
    println!(
        "{count} operations, {} allocations, {} moves, {} retries, {} refusals, {} sleeping MiB, {} MiB on the host",
        stats.allocation.all.allocated,
        stats.chunks.moved,
        stats.num_alloc_retries,
        stats.num_ooms,
        stats.sleeping_bytes.allocated / MIB,
        stats.overflow_bytes.allocated / MIB,
    );
    // The driver takes memory of its own for the most streams and graphs it has had, and keeps it.
    assert!(lost.iter().all(|&it| it <= lost[0] + 8 * MIB));
    assert!(stats.reserved_bytes.all.peak <= LIMIT + stats.overflow_bytes.peak);
    assert!(stats.overflow_bytes.peak > 32 * MIB);
    assert!(stats.chunks.moved > 0 && stats.num_alloc_retries > 0);
}
