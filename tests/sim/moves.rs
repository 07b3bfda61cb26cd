//! Idle memory goes where it is needed before more is taken.

use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Backend, Block, Slack};

use crate::rig::*;

/// Leaves four free gaps of 256 MiB between the live blocks that it gives, with work queued on all.
pub fn fragment(rig: &Rig, lane: &Lane) -> [Block; 4] {
    let pairs = [0; 4].map(|_| (rig.take(256 * MIB, lane), rig.take(32 * MIB, lane)));
    pairs.map(|(gap, wall)| {
        rig.give(gap, lane);
        wall
    })
}

/// A step whose large block fits none of the gaps that its smaller ones leave.
fn awkward_step(rig: &Rig, lane: &Lane) {
    let walls = fragment(rig, lane);
    rig.cycle(GIB, lane);
    walls.into_iter().for_each(|wall| rig.give(wall, lane));
    lane.queue.finish();
}

#[test]
fn free_chunks_move_to_another_pool_under_queued_work_and_are_unmapped_after_it() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)));
    let lane = rig.lane();
    let walls = fragment(&rig, &lane);
    let before = rig.sim.ledger();

    let pool = rig.pool("a").build().unwrap();
    let large = rig.take_in(&pool, GIB, &lane);
    let moved = rig.sim.ledger();
    assert_eq!(moved.physical, before.physical);
    assert_eq!((moved.chunks.created, moved.waits), (before.chunks.created, 0));
    assert_eq!(moved.chunks.unmapped, before.chunks.unmapped, "the old addresses are still in use");
    rig.assert_sound();

    // Past the move, but not idle: only the fence can tell that the old addresses are done with.
    lane.queue.advance(lane.queue.queued() - 1);
    rig.cycle(512, &lane);
    let unmapped = rig.sim.ledger().chunks.unmapped - before.chunks.unmapped;
    assert_eq!(unmapped, moved.chunks.mapped - before.chunks.mapped);
    walls.into_iter().chain([large]).for_each(|block| rig.give(block, &lane));
}

#[test]
fn another_streams_chunks_move_only_when_it_has_finished_with_them() {
    let rig = Rig::on(Backend::Vmm);
    let (a, b) = (rig.lane(), rig.lane());
    let _walls = fragment(&rig, &a);
    let held = rig.held();
    let _grown = rig.take(GIB, &b);
    assert_eq!((rig.held(), rig.sim.ledger().waits), (held + GIB, 0));
    a.queue.finish();
    let _moved = rig.take(GIB, &b);
    assert_eq!(rig.held(), held + GIB);
}

#[test]
fn a_phase_of_small_blocks_and_one_of_large_blocks_share_their_memory() {
    for is_busy in [false, true] {
        for sizes in [[MIB, 64 * MIB], [64 * MIB, MIB]] {
            let rig = Rig::on(Backend::Vmm);
            let lane = rig.lane();
            for bytes in sizes {
                let blocks: Vec<_> = (0..GIB / bytes).map(|_| rig.take(bytes, &lane)).collect();
                blocks.into_iter().for_each(|block| rig.give(block, &lane));
                if !is_busy {
                    lane.queue.finish();
                }
            }
            assert!(rig.peak() <= GIB + GIB / 100 + 48 * MIB, "{sizes:?}: {}", rig.peak());
            assert_eq!(rig.sim.ledger().waits, 0);
        }
    }
}

#[test]
fn small_blocks_trade_an_idle_large_chunk_for_granules() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)));
    let lane = rig.lane();
    rig.cycle(GIB, &lane);
    lane.queue.finish();
    let _survivor = rig.take(512, &lane);
    rig.trim().unwrap();
    assert_eq!((rig.held(), rig.peak()), (2 * MIB, GIB));
}

#[test]
fn memory_levels_off_over_a_thousand_steps_of_changing_sizes() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let mut random = fastrand::Rng::with_seed(1);
    let mut carried = rig.take(MIB, &lane);
    for _ in 0..1000 {
        let scale = random.usize(MIB..200 * MIB);
        let mut blocks: Vec<_> = (1..=12).map(|n| rig.take(scale * n / 4, &lane)).collect();
        std::mem::swap(&mut carried, &mut blocks[random.usize(..12)]);
        blocks.into_iter().for_each(|block| rig.give(block, &lane));
        lane.queue.advance(random.usize(..60));
    }
    let live = rig.stats().requested_bytes.all.peak;
    assert!(rig.peak() <= live + live / 100 + 96 * MIB, "{} for {live}", rig.peak());
}

#[test]
fn a_repeating_job_stops_calling_the_driver() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    (0..4).for_each(|_| awkward_step(&rig, &lane));
    assert!(rig.stats().chunks.mapped > rig.stats().chunks.created, "nothing moved");
    rig.without_driver_calls(|| (0..10).for_each(|_| awkward_step(&rig, &lane)));
}

#[test]
fn more_slack_means_more_memory_and_fewer_moves() {
    let [none, some, unlimited] = [Slack::Fraction(0.0), Slack::Fraction(0.1), Slack::Unlimited]
        .map(|slack| {
            let rig = Rig::with(Allocator::builder().slack(slack));
            let lane = rig.lane();
            let mut random = fastrand::Rng::with_seed(2);
            let mut blocks: Vec<_> = (0..8).map(|_| rig.take(MIB, &lane)).collect();
            for _ in 0..500 {
                rig.give(blocks.swap_remove(random.usize(..8)), &lane);
                lane.queue.finish();
                blocks.push(rig.take(random.usize(64 * MIB..GIB), &lane));
            }
            (rig.peak(), rig.stats().chunks.moved)
        });
    assert!(none.0 < some.0 && none.0 < unlimited.0, "{none:?} {some:?} {unlimited:?}");
    assert!(none.1 > some.1 && some.1 > 0 && unlimited.1 == 0, "{none:?} {some:?} {unlimited:?}");
}

#[test]
fn with_moving_off_idle_chunks_are_still_released_at_the_limit() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Unlimited).limit(1200 * MIB));
    let lane = rig.lane();
    let _walls = fragment(&rig, &lane);
    let _large = rig.take(GIB, &lane);
    let chunks = rig.stats().chunks;
    assert_eq!(chunks.mapped, chunks.created, "each chunk was mapped once");
    assert!(chunks.released > 0 && rig.peak() <= 1200 * MIB);
}

#[test]
fn chunks_are_whole_granules_of_any_size() {
    for (minimum, recommended) in [(64 * KIB, 64 * KIB), (64 * KIB, 4 * MIB), (32 * MIB, 32 * MIB)]
    {
        let rig =
            Rig::new(SimConfig::default().granularity(minimum, recommended), Allocator::builder());
        let lane = rig.lane();
        let _small = rig.take(1, &lane);
        assert_eq!(rig.held(), recommended);
        awkward_step(&rig, &lane);
        assert!(rig.peak() < 1300 * MIB && rig.held().is_multiple_of(recommended));
    }
}

#[test]
fn the_chunk_size_can_be_set() {
    for (setting, chunks) in [(1, 60), (5 * MIB, 20)] {
        let rig = Rig::with(Allocator::builder().chunk_size(setting));
        let _block = rig.take(120 * MIB, &rig.lane());
        assert_eq!((rig.stats().chunks.created, rig.held()), (chunks, 120 * MIB));
    }
}

#[test]
fn a_chunk_in_many_cached_and_idle_pieces_can_move() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)));
    let (a, b) = (rig.lane(), rig.lane());
    let (even, odd): (Vec<_>, Vec<_>) =
        (0..256).map(|_| (rig.take(256 * KIB, &a), rig.take(256 * KIB, &a))).unzip();
    even.into_iter().for_each(|block| rig.give(block, &a));
    a.queue.finish();
    let _makes_them_idle = rig.take(8 * MIB, &b);
    odd.into_iter().for_each(|block| rig.give(block, &a));
    rig.cycle(128 * MIB, &a);
    assert_eq!(rig.peak(), 136 * MIB);
}
