//! Driver calls that fail.

use cuvmm::sim::{Calls, Fault, SimDriver};
use cuvmm::{Allocator, Backend, Error};

use crate::moves::fragment;
use crate::rig::*;

#[test]
fn a_half_done_mapping_is_rolled_back() {
    for (call, name) in [
        (Calls::CREATE, "cuMemCreate"),
        (Calls::MAP, "cuMemMap"),
        (Calls::SET_ACCESS, "cuMemSetAccess"),
    ] {
        let rig = Rig::on(Backend::Vmm);
        let lane = rig.lane();
        let walls = fragment(&rig, &lane);
        let before = rig.sim.ledger();

        rig.sim.inject(Fault::new(call, UNKNOWN).after(50).once());
        let Err(Error::Driver(error)) = rig.try_take(2 * GIB, &lane) else { panic!("{name}") };
        assert_eq!((error.call, error.code), (name, UNKNOWN));
        let after = rig.sim.ledger();
        assert_eq!(
            (after.physical.current, after.mappings),
            (before.physical.current, before.mappings)
        );

        rig.without_driver_calls(|| rig.cycle(256 * MIB, &lane));
        rig.cycle(2 * GIB, &lane);
        walls.into_iter().for_each(|wall| rig.give(wall, &lane));
    }
}

#[test]
fn what_the_driver_would_not_take_back_is_offered_again() {
    for (backend, call) in [
        (Backend::Vmm, Calls::UNMAP),
        (Backend::Vmm, Calls::RELEASE),
        (Backend::Fallback, Calls::FREE),
    ] {
        let rig = Rig::on(backend);
        rig.cycle(GIB, &rig.lane());
        rig.sim.inject(Fault::new(call, UNKNOWN));
        assert!(matches!(rig.trim(), Err(Error::Driver(_))));
        assert_eq!(rig.stats().reserved_bytes.all.current, GIB);
        rig.sim.clear_faults();
        assert_eq!(rig.trim().unwrap(), GIB);
    }
}

#[test]
fn memory_stays_safe_when_no_event_can_be_had() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    rig.sim.inject(Fault::new(Calls::EVENT, UNKNOWN));
    rig.cycle(GIB, &rig.lane());
    let lane = rig.lane();
    assert!(matches!(rig.try_take(GIB, &lane), Err(Error::Driver(_))));
    assert!(matches!(rig.trim(), Err(Error::Driver(_))));
    rig.sim.clear_faults();
    rig.cycle(GIB, &lane);
}

#[test]
fn one_failed_event_strands_nothing() {
    let rig = Rig::on(Backend::Vmm);
    let (gone, lane) = (rig.lane(), rig.lane());
    let address = rig.cycle(GIB, &gone);
    rig.sim.inject(Fault::new(Calls::EVENT, UNKNOWN).once());
    drop(gone);
    rig.sim.finish_all();
    assert_eq!(rig.cycle(GIB, &lane), address);
}

#[test]
fn a_drop_that_cannot_wait_keeps_the_memory_unless_the_work_is_dead() {
    /// The codes that end the context.
    const FINAL: [u32; 14] = [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];
    let outcomes = FINAL.map(|code| (code, 0)).into_iter().chain([(UNKNOWN, GIB), (720, GIB)]);
    let cases = outcomes.flat_map(|it| [Calls::SYNCHRONIZE, Calls::EVENT].map(|calls| (calls, it)));
    for (calls, (code, left)) in cases {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().simulated(&sim).build().unwrap();
        let block = allocator.allocate(GIB, &allocator.default_stream()).unwrap();
        sim.default_stream(0).unwrap().write(block.address(), GIB, 1);
        sim.inject(Fault::new(calls, code));
        drop(allocator);
        assert_eq!(sim.ledger().physical.current, left, "{code}");
    }
}
