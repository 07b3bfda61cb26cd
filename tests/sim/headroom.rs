//! The last of the device's memory, which other libraries need.

use cuvmm::Allocator;
use cuvmm::sim::SimConfig;

use crate::rig::*;

const DEVICE: usize = 16 * GIB;
const HEADROOM: usize = 384 * MIB;

fn rig() -> Rig {
    Rig::new(SimConfig::default().device_bytes(DEVICE), Allocator::builder().config("slack:20%"))
}

#[test]
fn idle_memory_is_mapped_again_before_the_headroom_is_taken() {
    let rig = rig();
    let lane = rig.lane();
    let mut all = Vec::from_iter((0..14).map(|_| Some(rig.take(GIB, &lane))));
    all.iter_mut().step_by(2).filter_map(Option::take).for_each(|block| rig.give(block, &lane));
    let _gathered = [1800, 1800].map(|mib| rig.take(mib * MIB, &lane));
    assert!(rig.peak() <= DEVICE - HEADROOM);
}

#[test]
fn it_comes_back_at_a_free_once_the_work_has_run_and_the_rest_stays_cached() {
    let rig = rig();
    let lane = rig.lane();
    let [_kept, first, second] =
        [DEVICE - GIB, GIB - 2 * MIB, 2 * MIB].map(|it| rig.take(it, &lane));
    assert_eq!(rig.held(), DEVICE);
    let waits = rig.sim.ledger().waits;
    rig.give(first, &lane);
    assert_eq!(rig.held(), DEVICE);
    lane.queue.finish();
    rig.give(second, &lane);
    assert!((HEADROOM..HEADROOM + 40 * MIB).contains(&(DEVICE - rig.held())));
    assert_eq!(rig.sim.ledger().waits, waits);
    lane.queue.finish();
    rig.cycle(100 * MIB, &lane);
    rig.without_driver_calls(|| rig.cycle(100 * MIB, &lane));
}

#[test]
fn a_request_that_fails_gives_back_what_is_idle() {
    for bytes in [DEVICE + 1, DEVICE - GIB + 1] {
        let rig = rig();
        let lane = rig.lane();
        let _kept = rig.take(GIB, &lane);
        rig.cycle(8 * GIB, &lane);
        lane.queue.finish();
        rig.refused(bytes, &lane);
        assert_eq!(rig.held(), GIB);
    }
}

#[test]
fn on_the_fallback_a_free_still_makes_no_call() {
    let settings = Allocator::builder().backend(cuvmm::Backend::Fallback);
    let rig = Rig::new(SimConfig::default().device_bytes(DEVICE), settings);
    let stream = rig.default_stream();
    let block = rig.allocate(DEVICE, &stream).unwrap();
    rig.without_driver_calls(|| rig.free(block)).unwrap();
}
