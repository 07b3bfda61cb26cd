//! Scattered free memory is mapped a second time, side by side, and that mapping is kept.

use cuvmm::{Allocator, Backend, Block, Contents, Pool, Slack};

use crate::moves::fragment;
use crate::rig::*;

fn with_no_slack() -> Rig {
    Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)).chunk_size(8 * MIB))
}

/// Leaves three chunks free but for 3 MiB of the first and of the last, which it gives with a wall.
fn edges(rig: &Rig, pool: &Pool, lane: &Lane) -> [Block; 3] {
    let [low, tail, wall, whole, _other, head, high] =
        [3, 5, 8, 8, 8, 5, 3].map(|mib| rig.take_in(pool, mib * MIB, lane));
    [tail, whole].into_iter().for_each(|block| rig.give(block, lane));
    rig.give(head, lane);
    [low, wall, high]
}

#[test]
fn an_alias_is_made_under_queued_work_and_then_serves_with_no_call_for_memory() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let _walls = fragment(&rig, &lane);
    let (held, unmapped) = (rig.held(), rig.sim.ledger().chunks.unmapped);
    let address = rig.cycle(GIB, &lane);
    let made = rig.sim.ledger();
    assert_eq!((made.physical.peak, made.waits, made.chunks.unmapped), (held, 0, unmapped));

    for _ in 0..3 {
        // The same bytes serve at their own addresses in between.
        let gaps = [0; 4].map(|_| rig.take(256 * MIB, &lane));
        gaps.into_iter().for_each(|block| rig.give(block, &lane));
        assert_eq!([GIB, GIB - 100 * MIB].map(|it| rig.cycle(it, &lane)), [address; 2]);
    }
    assert_eq!(rig.sim.ledger().chunks, made.chunks);
}

#[test]
fn an_alias_shares_its_end_chunks_with_live_blocks() {
    let rig = with_no_slack();
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let neighbours = edges(&rig, &pool, &lane);
    let block = rig.take_in(&pool, 18 * MIB, &lane);
    assert_eq!((rig.peak(), rig.stats().inactive_split_bytes.all.current), (40 * MIB, 0));
    neighbours.into_iter().chain([block]).for_each(|block| rig.give(block, &lane));
}

#[test]
fn an_alias_serves_another_stream_only_after_the_work_of_the_last() {
    let rig = Rig::on(Backend::Vmm);
    let (a, b) = (rig.lane(), rig.lane());
    let _walls = fragment(&rig, &a);
    let address = rig.cycle(GIB, &a);
    let grown = rig.take(GIB, &b);
    assert_ne!(grown.address(), address);
    a.queue.finish();
    assert_eq!(rig.take(GIB, &b).address(), address);
}

#[test]
fn a_block_in_an_alias_sleeps_and_wakes_with_its_neighbours() {
    for is_freed_asleep in [false, true] {
        let rig = with_no_slack();
        let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
        let mut blocks = Vec::new();
        for _ in 0..4 {
            blocks.extend(edges(&rig, &pool, &lane));
            blocks.push(rig.take_in(&pool, 18 * MIB, &lane));
            sleep(&pool, Contents::Save).unwrap();
            assert_eq!((rig.held(), rig.sim.ledger().mappings), (0, 0));
            if is_freed_asleep {
                rig.free(blocks.pop().unwrap()).unwrap();
            }
            pool.wake().unwrap();
            rig.assert_sound();
        }
        let chunks = rig.stats().chunks;
        assert!(chunks.moved >= 3 && chunks.moved == chunks.mapped - chunks.created);
        blocks.into_iter().for_each(|block| rig.give(block, &lane));
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_block_in_an_alias_can_be_exported() {
    let rig = with_no_slack();
    let (lane, pool) = (rig.lane(), rig.pool("a").exportable(true).build().unwrap());
    let _neighbours = edges(&rig, &pool, &lane);
    let block = rig.take_in(&pool, 18 * MIB, &lane);
    let export = rig.export(&block).unwrap();
    assert!(
        export
            .description()
            .ends_with("offset=3145728 len=18874368 chunks=8388608,8388608,8388608")
    );
    let import = crate::exports::import(&rig, &export, &lane);
    lane.queue.check(import.address(), import.len(), block.address());
}

#[test]
fn a_trim_takes_the_aliases_with_their_chunks() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let walls = fragment(&rig, &lane);
    rig.cycle(GIB, &lane);
    rig.trim().unwrap();
    let ledger = rig.sim.ledger();
    assert_eq!((rig.held(), ledger.reservations), (128 * MIB, 1));
    assert_eq!(ledger.mappings as u64, ledger.chunks.created - ledger.chunks.released);
    walls.into_iter().for_each(|wall| rig.give(wall, &lane));
}

#[test]
fn aliases_that_never_serve_again_stay_bounded_and_outlast_their_work() {
    let (rig, mut random) = (with_no_slack(), fastrand::Rng::with_seed(1));
    let lanes = [rig.lane(), rig.lane()];
    let mut blocks = Vec::from_iter((0..40).map(|at| (rig.take(32 * MIB, &lanes[at % 2]), at % 2)));
    for _ in 0..4000 {
        let (block, at) = blocks.swap_remove(random.usize(..40));
        rig.give(block, &lanes[at]);
        blocks.push((rig.take(random.usize(8 * MIB..120 * MIB), &lanes[at]), at));
        lanes[at].queue.advance(random.usize(..5));
    }
    let mapped: u64 = rig.sim.mappings().iter().map(|it| it.end - it.start).sum();
    assert!(rig.stats().chunks.unmapped > 1000 && (mapped as usize) < 18 * rig.peak(), "{mapped}");
}

#[test]
fn every_other_block_freed_strands_no_more_than_the_granules_that_they_share() {
    for (bytes, stranded) in [(20 * MIB, 0), (9 * MIB, MIB), (21 * MIB + 512, 4 * MIB)] {
        let rig = Rig::on(Backend::Vmm);
        let lane = rig.lane();
        let pairs = Vec::from_iter(
            (0..400).map(|_| [0; 2].map(|_| rig.allocate(bytes, &lane.stream).unwrap())),
        );
        pairs.into_iter().for_each(|[gap, _kept]| rig.free(gap).unwrap());
        let _all = rig.allocate(400 * bytes, &lane.stream).unwrap();
        assert!(rig.peak() - 800 * bytes <= 400 * stranded + 2 * MIB, "{bytes}: {}", rig.peak());
    }
}
