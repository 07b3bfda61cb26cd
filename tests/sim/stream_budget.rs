//! Streams that draw on the same idle memory, with their work in flight.

use cuvmm::{Allocator, Backend, Slack};

use crate::rig::*;

/// Weights that a side stream fetches and the main one uses, with the host a whole step ahead.
#[test]
fn a_busy_stream_leaves_the_idle_memory_that_another_needs() {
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
    let start = (0..300).map(|_| rig.cycle(300 * MIB, &first)).min().unwrap();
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

/// A stream with a peak of 128 MiB, 64 of them live and 64 in its cache in two halves, beside 256 MiB
/// of idle memory. Says whether a request of its own gathers the halves.
fn gathers_its_cache(slack: Slack, has_rival: bool) -> bool {
    let rig = Rig::with(Allocator::builder().slack(slack));
    let [main, side, done] = [0; 3].map(|_| rig.lane());
    let [low, _wall, high, _roof] = [0; 4].map(|_| rig.take(32 * MIB, &main));
    rig.cycle(256 * MIB, &done);
    done.queue.finish();
    let _rivals_block = rig.take(16 * MIB, &side);
    let _own_block = (!has_rival).then(|| rig.take(16 * MIB, &main));
    [low, high].into_iter().for_each(|block| rig.give(block, &main));
    let before = rig.stats().chunks.moved;
    rig.cycle(64 * MIB, &main);
    rig.stats().chunks.moved > before
}

#[test]
fn only_a_stream_with_a_rival_moves_its_cache_rather_than_pass_its_own_peak() {
    let none = Slack::Fraction(0.0);
    assert!(gathers_its_cache(none, true));
    assert!(!gathers_its_cache(none, false));
    assert!(!gathers_its_cache(Slack::Unlimited, true));
}

#[test]
fn a_stream_collects_nothing_while_it_draws_alone() {
    let rig = Rig::on(Backend::Vmm);
    let [lane, done] = [0; 2].map(|_| rig.lane());
    rig.cycle(4 * GIB, &done);
    done.queue.finish();
    let _first = rig.take(2 * MIB, &lane);
    rig.cycle(KIB, &lane);
    let _rest =
        rig.without_driver_calls(|| Vec::from_iter((0..1000).map(|_| rig.take(2 * MIB, &lane))));
}

#[test]
fn streams_that_draw_in_turn_seldom_collect() {
    let rig = Rig::on(Backend::Vmm);
    let [first, second, done] = [0; 3].map(|_| rig.lane());
    rig.cycle(4 * GIB, &done);
    done.queue.finish();
    let draw = |lane| (rig.cycle(KIB, lane), rig.take(2 * MIB, lane));
    let _first = [&first, &second].map(draw);
    let before = rig.sim.ledger().calls;
    let _rest = Vec::from_iter((0..500).map(|_| [&first, &second].map(draw)));
    let calls = rig.sim.ledger().calls - before;
    assert!((1..500).contains(&calls), "{calls} calls for a thousand draws");
}
