//! Changing what is behind live addresses. Each block's contents are checked at its free.

use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Block, Error};

use crate::rig::*;
use crate::watcher::Watcher;

const LIMIT: usize = 256 * MIB;

fn overflowing() -> Rig {
    Rig::with(Allocator::builder().limit(LIMIT).overflow(128 * MIB))
}

/// Leaves 2 MiB live in each of 32 chunks of 8 MiB.
pub fn strand(rig: &Rig, lane: &Lane) -> Vec<Block> {
    let mut all = Vec::from_iter((0..128).map(|_| Some(rig.take(2 * MIB, lane))));
    let kept = Vec::from_iter(all.iter_mut().skip(1).step_by(4).filter_map(Option::take));
    all.into_iter().flatten().for_each(|block| rig.give(block, lane));
    kept
}

#[test]
fn blocks_come_back_from_the_host_as_far_as_there_is_room() {
    let rig = overflowing();
    let lane = rig.lane();
    let [spike, wall, late] = [60, 196, 100].map(|mib| rig.take(mib * MIB, &lane));
    rig.give(spike, &lane);
    rebalance(&rig).unwrap();
    assert_eq!(rig.host_part(&late), 40 * MIB);
    rig.give(wall, &lane);
    rebalance(&rig).unwrap();
    assert_eq!(rig.on_host(), 0);
    rig.give(late, &lane);
}

#[test]
fn cold_blocks_go_to_the_host_up_to_the_cap_and_their_neighbours_stay() {
    let rig = overflowing();
    let lane = rig.lane();
    let [below, cold, above, colder] =
        [3 * MIB, 100 * MIB + 1, 2 * MIB + 1, 140 * MIB].map(|it| rig.take(it, &lane));
    rig.set_cold(&cold, true).unwrap();
    rebalance(&rig).unwrap();
    assert_eq!([&below, &cold, &above].map(|it| rig.host_part(it)), [0, 98 * MIB, 0]);
    let chunks = rig.stats().chunks;
    rebalance(&rig).unwrap();
    assert_eq!(rig.stats().chunks, chunks);

    rig.set_cold(&colder, true).unwrap();
    rebalance(&rig).unwrap();
    assert_eq!(rig.on_host(), 128 * MIB);
    rig.set_cold(&colder, false).unwrap();
    rig.give(cold, &lane);
    let next = rig.take(100 * MIB, &lane);
    rebalance(&rig).unwrap();
    assert_eq!([&next, &colder].map(|it| rig.host_part(it)), [0; 2]);
    [below, above, colder, next].into_iter().for_each(|block| rig.give(block, &lane));
}

#[test]
fn stranded_granules_are_freed_even_on_a_device_that_is_full() {
    for device in [SimConfig::default(), SimConfig::default().device_bytes(LIMIT)] {
        let rig = Rig::new(device, Allocator::builder().chunk_size(8 * MIB));
        let lane = rig.lane();
        let kept = strand(&rig, &lane);
        rebalance(&rig).unwrap();
        rig.trim().unwrap();
        assert_eq!(
            (rig.held_anywhere(), rig.stats().inactive_split_bytes.all.current),
            (64 * MIB, 0)
        );
        kept.into_iter().for_each(|block| rig.give(block, &lane));
    }
}

#[test]
fn a_block_in_an_alias_keeps_its_contents() {
    let rig = overflowing();
    let lane = rig.lane();
    let mut all = Vec::from_iter((0..16).map(|_| Some(rig.take(16 * MIB, &lane))));
    all.iter_mut().step_by(2).filter_map(Option::take).for_each(|block| rig.give(block, &lane));
    let gathered = rig.take(101 * MIB, &lane);
    assert!(rig.stats().chunks.moved > 0);
    for (is_cold, on_host) in [(true, 101 * MIB), (false, 0)] {
        rig.set_cold(&gathered, is_cold).unwrap();
        rebalance(&rig).unwrap();
        assert_eq!(rig.host_part(&gathered), on_host);
    }
    all.into_iter().flatten().chain([gathered]).for_each(|block| rig.give(block, &lane));
}

#[test]
fn what_is_shared_observed_or_kept_in_place_is_left_alone() {
    let rig = Rig::with(Allocator::builder().chunk_size(8 * MIB).overflow(GIB).exportable(true));
    let (lane, pool) = (rig.lane(), rig.pool("a"));
    let pools = [pool.clone(), pool.clone().exportable(true), pool.keep_in_place(true)];
    let pools = pools.map(|it| it.build().unwrap());
    let _observing = pools[0].observe(Watcher::new(&rig.sim));
    let (_graph, output) = rig.graph_of(&lane, || rig.take(2 * MIB, &lane));
    let exported = rig.take(2 * MIB, &lane);
    let _export = rig.export(&exported).unwrap();
    let in_pools = pools.each_ref().map(|pool| rig.take_in(pool, 2 * MIB, &lane));
    in_pools.iter().chain([&output, &exported]).for_each(|it| rig.set_cold(it, true).unwrap());

    let before = rig.sim.physical_starts();
    rebalance(&rig).unwrap();
    assert_eq!(rig.sim.physical_starts(), before);
}

#[test]
#[cfg(unix)]
fn an_export_that_begins_halfway_keeps_its_chunk() {
    let rig = Rig::with(Allocator::builder().chunk_size(8 * MIB).exportable(true));
    let lane = rig.lane();
    let (block, allocator) = (rig.take(2 * MIB, &lane), rig.clone());
    let ((sender, receiver), before) = (std::sync::mpsc::channel(), rig.sim.physical_starts());
    rig.sim.before_next("cuMemcpyDtoDAsync", move || {
        sender.send((allocator.export(&block).unwrap(), block)).unwrap();
    });
    rebalance(&rig).unwrap();
    let (_export, block) = receiver.try_recv().unwrap();
    assert_eq!(rig.sim.physical_starts(), before);
    rig.give(block, &lane);
}

#[test]
fn it_is_refused_in_a_capture_and_a_mark_on_a_foreign_block_too() {
    let (rig, other) = (overflowing(), overflowing());
    let (_, refusal) = rig.graph_of(&rig.lane(), || rebalance(&rig));
    assert!(matches!(refusal, Err(Error::Capture(_))));
    let foreign = other.take(MIB, &other.lane());
    assert!(matches!(rig.set_cold(&foreign, true), Err(Error::InvalidBlock(_))));
}
