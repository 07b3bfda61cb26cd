//! Idle streams and pools cost a miss little, and the per-thread stream costs a pair few calls.

use cuvmm::Backend;

use crate::hosted::HostRig;
use crate::rig::*;

/// The calls for each of 500 growths, with a free before each.
fn calls_for_a_miss(rig: &Rig, lanes: &[Lane]) -> u64 {
    lanes.iter().for_each(|lane| rig.free(rig.allocate(512, &lane.stream).unwrap()).unwrap());
    let miss = || {
        rig.free(rig.allocate(512, &lanes[0].stream).unwrap()).unwrap();
        let _kept = rig.allocate(2 * MIB, &lanes[0].stream).unwrap();
    };
    (0..200).for_each(|_| miss());
    let before = rig.all_calls();
    (0..500).for_each(|_| miss());
    (rig.all_calls() - before) / 500
}

#[test]
fn idle_streams_cost_a_miss_nothing_under_the_rule_of_rust() {
    let [few, many] = [10, 2000].map(|count| {
        let rig = Rig::on(Backend::Vmm);
        calls_for_a_miss(&rig, &Vec::from_iter((0..count).map(|_| rig.lane())))
    });
    assert_eq!(few, many);
}

#[test]
fn a_barrier_on_many_streams_is_spread_over_many_misses() {
    let [few, many] = [10, 500].map(|count| {
        let rig = HostRig::on(Backend::Vmm);
        calls_for_a_miss(&rig, &Vec::from_iter((0..count).map(|_| rig.lane())))
    });
    assert!(many <= 2 * few, "{many} against {few}");
}

#[test]
fn a_shortage_gets_its_barrier_however_many_streams_there_are() {
    let rig = HostRig::on(Backend::Vmm);
    rig.configure("limit:10MiB").unwrap();
    let lanes = Vec::from_iter((0..300).map(|_| rig.lane()));
    for lane in &lanes[..4] {
        rig.cycle(10 * MIB, lane);
    }
    assert_eq!(rig.peak(), 10 * MIB);
}

#[test]
fn a_pool_at_its_limit_finds_its_own_chunks_behind_many_other_pools() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let pools = Vec::from_iter((0..60).map(|_| rig.pool("many").limit(4 * MIB).build().unwrap()));
    let blocks = Vec::from_iter(pools.iter().map(|it| it.allocate(4 * MIB, &lane.stream).unwrap()));
    lane.queue.write(blocks[0].address(), 1, 0);
    blocks.into_iter().for_each(|block| rig.free(block).unwrap());

    let _small = pools[59].allocate(MIB, &lane.stream).unwrap();
    assert_eq!((rig.peak(), rig.sim.ledger().waits), (240 * MIB, 0));
}

#[test]
fn a_pair_on_the_per_thread_stream_makes_five_calls_in_its_own_context() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.thread_lane();
    let pair = || rig.free(rig.allocate(MIB, &lane.stream).unwrap()).unwrap();
    pair();
    let calls = rig.sim.with_context(0, || {
        let before = rig.all_calls();
        pair();
        rig.all_calls() - before
    });
    assert_eq!(calls.unwrap(), 5);
}

#[test]
fn a_free_on_the_per_thread_stream_renews_an_event_that_had_passed() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, other) = (rig.thread_lane(), || elsewhere(|| rig.take(GIB, &rig.lane()).address()));
    rig.cycle(GIB, &lane);
    rig.cycle(GIB, &lane);
    rig.sim.finish_all();
    other();
    let busy = rig.sim.with_context(0, || rig.cycle(GIB, &lane)).unwrap();
    assert_ne!(other(), busy);
    rig.sim.finish_all();
    assert_eq!(other(), busy);
}
