//! Streams that draw on the same idle memory, with their work in flight.

use cuvmm::{Allocator, Backend, Slack};

use crate::rig::*;

/// Weights that a side stream fetches and the main one uses, with the host a whole step ahead.
#[test]
fn a_busy_stream_leaves_the_idle_memory_that_its_rival_needs() {
    for seed in 0..4 {
        let (rig, mut random) = (Rig::on(Backend::Vmm), fastrand::Rng::with_seed(seed));
        let (main, side) = (rig.lane(), rig.lane());
        let widths: Vec<_> = (0..20).map(|_| random.usize(3..10) * KIB).collect();
        for _ in 0..30 {
            let rows = random.usize(8_000..32_000);
            let mut input = rig.take(rows * widths[0], &main);
            for layer in widths.windows(2) {
                let weight = rig.take(2 * layer[0] * layer[1], &side);
                rig.share(&weight, &side, &main);
                let output = rig.take(rows * layer[1], &main);
                rig.give(std::mem::replace(&mut input, output), &main);
                rig.free(weight).unwrap();
            }
            rig.give(input, &main);
            rig.sim.finish_all();
        }
        // The two streams' peaks come at different layers, and neither can wait for the other.
        let stats = rig.stats();
        let largest_pair = widths.windows(2).map(|it| 32_000 * (it[0] + it[1])).max().unwrap();
        let needed = stats.pending_bytes.peak + largest_pair;
        assert!(rig.peak() <= needed + 96 * MIB, "{} MiB over", (rig.peak() - needed) / MIB);
    }
}

#[test]
fn a_stream_that_takes_over_starts_from_whole_blocks() {
    let rig = Rig::on(Backend::Vmm);
    let (first, second) = (rig.lane(), rig.lane());
    rig.cycle(GIB, &second);
    second.queue.finish();
    let start = (0..200).map(|_| rig.cycle(300 * MIB, &first)).min().unwrap();
    first.queue.finish();
    assert_eq!(rig.cycle(300 * MIB, &second), start);
}

#[test]
fn streams_that_alternate_settle_with_a_cache_each() {
    let rig = Rig::on(Backend::Vmm);
    let lanes = [0; 4].map(|_| rig.lane());
    let round = || {
        let blocks = lanes.each_ref().map(|lane| rig.allocate(4 * MIB, &lane.stream).unwrap());
        blocks.into_iter().for_each(|block| rig.free(block).unwrap());
    };
    rig.cycle(GIB, &lanes[0]);
    rig.sim.finish_all();
    (0..100).for_each(|_| round());
    rig.without_driver_calls(|| (0..1000).for_each(|_| round()));
}

#[test]
fn a_request_that_idle_memory_can_serve_leaves_other_caches_whole() {
    let rig = Rig::on(Backend::Vmm);
    let [busy, other, done] = [0; 3].map(|_| rig.lane());
    let (low, high) = (rig.take(GIB, &busy), rig.take(GIB, &busy));
    rig.cycle(64 * MIB, &done);
    done.queue.finish();
    let start = low.address();
    rig.give(low, &busy);
    rig.cycle(64 * MIB, &other);
    rig.give(high, &busy);
    assert_eq!(rig.without_driver_calls(|| rig.cycle(2 * GIB, &busy)), start);
}

#[test]
fn a_stream_with_a_rival_borrows_in_the_small_pool_before_it_moves() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)));
    let (main, side) = (rig.lane(), rig.lane());
    let (_live, large) = (rig.take(32 * MIB, &main), rig.take(6 * MIB, &main));
    let small: Vec<_> = (0..16).map(|_| rig.take(MIB, &main)).collect();
    let start = small[0].address();
    small.into_iter().chain([large]).for_each(|block| rig.give(block, &main));
    rig.cycle(8 * MIB, &side);
    assert_eq!(rig.cycle(16 * MIB, &main), start);
}
