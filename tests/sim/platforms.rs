//! Drivers and devices of every kind, and settings that can't work.

use cuvmm::sim::{Calls, Fault, SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Builder, Error, FallbackReason, Slack};

use crate::rig::*;

fn refusal(sim: &SimDriver, settings: Builder) -> Error {
    let error = settings.simulated(sim).build().unwrap_err();
    assert!(sim.ledger().is_empty());
    error
}

#[track_caller]
fn assert_falls_back(sim: &SimDriver, reason: FallbackReason) {
    let allocator = Allocator::builder().simulated(sim).build().unwrap();
    assert_eq!(
        (allocator.backend(), allocator.fallback_reason()),
        (Backend::Fallback, Some(reason))
    );
    let block = allocator.allocate(GIB, &allocator.default_stream()).unwrap();
    sim.default_stream(0).unwrap().write(block.address(), GIB, 1);
    let forced = Allocator::builder().backend(Backend::Vmm).simulated(sim).build();
    assert!(matches!(forced, Err(Error::VmmUnavailable(it)) if it == reason));
    assert_eq!(sim.violations(), [""; 0]);
}

#[test]
fn a_stub_and_a_missing_device_are_told_apart() {
    let failing_init = |code| {
        let sim = SimDriver::default();
        sim.inject(Fault::new(Calls::INIT, code));
        refusal(&sim, Allocator::builder())
    };
    assert!(matches!(failing_init(34), Error::StubDriver));
    assert!(matches!(failing_init(100), Error::NoDevice));
    assert_eq!(failing_init(4321).to_string(), "cuInit failed with CUDA error 4321");

    let none = SimDriver::new(SimConfig::default().devices(0));
    assert!(matches!(refusal(&none, Allocator::builder()), Error::NoDevice));
    let error = refusal(&SimDriver::default(), Allocator::builder().device(1));
    assert_eq!(error.to_string(), "there is no CUDA device 1: the driver sees 1");
}

#[test]
fn a_driver_or_device_that_declares_no_support_gets_the_fallback() {
    let usual = SimConfig::default();
    for (config, reason) in [
        (usual.driver_version(10010), FallbackReason::OldDriver(10010)),
        (usual.vmm_symbols(false), FallbackReason::MissingSymbol("cuMemGetAllocationGranularity")),
        (usual.vmm_attribute(false), FallbackReason::DeviceUnsupported),
    ] {
        assert_falls_back(&SimDriver::new(config), reason);
    }
    assert_eq!(FallbackReason::OldDriver(10010).to_string(), "driver 10.1 is older than 10.2");
}

#[test]
fn any_call_that_is_not_supported_brings_the_fallback() {
    for (call, name) in [
        (Calls::GRANULARITY, "cuMemGetAllocationGranularity"),
        (Calls::RESERVE, "cuMemAddressReserve"),
        (Calls::CREATE, "cuMemCreate"),
        (Calls::MAP, "cuMemMap"),
        (Calls::SET_ACCESS, "cuMemSetAccess"),
        (Calls::UNMAP, "cuMemUnmap"),
        (Calls::RELEASE, "cuMemRelease"),
        (Calls::ADDRESS_FREE, "cuMemAddressFree"),
    ] {
        let sim = SimDriver::default();
        sim.inject(Fault::new(call, NOT_SUPPORTED));
        if call == Calls::UNMAP {
            // The trial's mapping can't be undone, and nor can the reservation around it.
            sim.inject(Fault::new(Calls::ADDRESS_FREE, NOT_SUPPORTED));
        }
        assert_falls_back(&sim, FallbackReason::CallUnsupported(name));
    }
}

#[test]
fn a_nonsensical_granularity_brings_the_fallback() {
    for granule in [0, 3 * MIB, 1 << 63] {
        let sim = SimDriver::new(SimConfig::default().granularity(granule, granule));
        assert_falls_back(&sim, FallbackReason::CallUnsupported("cuMemGetAllocationGranularity"));
    }
}

#[test]
fn driver_10_2_and_a_full_device_keep_virtual_memory() {
    let rig = Rig::new(SimConfig::default().driver_version(10020), Allocator::builder());
    let _everything = rig.take(80 * GIB, &rig.lane());
    let second = Allocator::builder().simulated(&rig.sim).build().unwrap();
    assert_eq!([rig.backend(), second.backend()], [Backend::Vmm; 2]);
    assert_eq!(rig.fallback_reason(), None);
    assert_eq!(Rig::on(Backend::Fallback).fallback_reason(), Some(FallbackReason::Requested));
}

#[test]
fn refused_reservations_are_replaced_by_more_and_smaller_ones() {
    let rig = Rig::new(SimConfig::default().max_reservation(GIB), Allocator::builder());
    let lane = rig.lane();
    let blocks = [0; 10].map(|_| rig.take(500 * MIB, &lane));
    assert!(rig.sim.ledger().reservations >= 5);
    blocks.into_iter().for_each(|block| rig.give(block, &lane));
    let held = rig.held();
    rig.cycle(GIB, &lane);
    assert_eq!(rig.held(), held, "chunks move between reservations");
    assert_eq!(rig.refused(GIB + 1, &lane).live, 0);
}

#[test]
fn a_second_reservation_is_made_when_the_first_has_no_room() {
    let rig = Rig::new(SimConfig::default().device_bytes(GIB), Allocator::builder());
    let lane = rig.lane();
    let (gap, _wall) = (rig.take(512 * MIB, &lane), rig.take(8 * MIB, &lane));
    rig.give(gap, &lane);
    assert_eq!(rig.sim.ledger().reservations, 1);
    rig.cycle(1016 * MIB, &lane);
    assert_eq!(rig.sim.ledger().reservations, 2);
}

#[test]
fn each_device_has_its_own_memory() {
    for backend in BACKENDS {
        let devices = SimConfig::default().devices(3).device_bytes(GIB);
        let rig = Rig::new(devices, Allocator::builder().backend(backend).device(2));
        let first = Allocator::builder().simulated(&rig.sim).build().unwrap();
        let _theirs = first.allocate(GIB, &first.default_stream()).unwrap();
        let lane = rig.lane();
        let _mine = rig.take(GIB, &lane);
        assert_eq!((rig.device(), rig.refused(1, &lane).device), (2, 2));
    }
}

#[test]
fn a_setting_that_cannot_work_is_refused_by_name() {
    let slacks = [-0.1, 1.5, f64::NAN, f64::INFINITY]
        .map(|share| (Allocator::builder().slack(Slack::Fraction(share)), "slack"));
    let chunks =
        [0, usize::MAX].map(|bytes| (Allocator::builder().chunk_size(bytes), "chunk_size"));
    for (settings, culprit) in slacks.into_iter().chain(chunks) {
        let error = refusal(&SimDriver::default(), settings);
        assert!(
            matches!(error, Error::InvalidSetting { ref name, .. } if name == culprit),
            "{error}"
        );
    }
}
