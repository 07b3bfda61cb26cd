//! The property tests' model, with its faults, captures, pools and both backends.
//!
//! Each four bytes seed one step, so the fuzzer can add, drop and swap steps.

#![no_main]
// Other tests use the rest of these files.
#![allow(dead_code)]

#[path = "../../tests/sim/model/mod.rs"]
mod model;
#[path = "../../tests/sim/rig.rs"]
mod rig;
#[path = "../../tests/sim/watcher.rs"]
mod watcher;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use self::model::steps::{machines, steps};

const MOST_STEPS: usize = 300;
/// Recounting costs more than all the rest, and a table that has gone wrong stays wrong.
const CHECK_PERIOD: usize = if cfg!(fuzzing) { 16 } else { 1 };

fn drawn<S: Strategy>(strategy: &S, seed: &[u8; 4]) -> S::Value {
    let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.repeat(8));
    let config = Config { failure_persistence: None, ..Config::default() };
    strategy.new_tree(&mut TestRunner::new_with_rng(config, random)).unwrap().current()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ([first, rest @ ..], spare) = bytes.as_chunks() else { return };
    let strategy = steps();
    let steps = rest.iter().take(MOST_STEPS).map(|seed| drawn(&strategy, seed));
    model::run(drawn(&machines(), first), steps.collect(), spare.is_empty(), CHECK_PERIOD);
});
