//! Idle streams cost a miss few driver calls, or none.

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
