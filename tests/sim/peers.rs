//! Other devices' access to an allocator's memory.

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Block, Error};

use crate::rig::*;

fn three_devices(backend: Backend) -> Rig {
    Rig::new(SimConfig::default().devices(3), Allocator::builder().backend(backend))
}

fn read_from(device: usize, rig: &Rig, blocks: &[&Block]) {
    let reader = rig.sim.stream(device).unwrap();
    rig.sim.finish_all();
    blocks.iter().for_each(|block| reader.check(block.address(), block.len(), block.address()));
    reader.finish();
}

#[test]
fn a_peer_reads_every_live_block_through_growth_moves_and_a_trim() {
    for backend in BACKENDS {
        let rig = three_devices(backend);
        let lane = rig.lane();
        let (small, gap, old) = (rig.take(KIB, &lane), rig.take(GIB, &lane), rig.take(GIB, &lane));
        for peer in [1, 2, 1, 0] {
            rig.allow_peer(peer).unwrap();
        }
        let grown = rig.take(GIB, &lane);
        rig.give(gap, &lane);
        let moved = rig.take(2 * GIB, &lane);
        assert_eq!(rig.stats().chunks.moved > 0, backend == Backend::Vmm);
        rig.trim().unwrap();
        let last = rig.take(GIB, &lane);
        (0..3).for_each(|device| read_from(device, &rig, &[&small, &old, &grown, &moved, &last]));
    }
}

#[test]
fn a_device_that_was_not_allowed_has_no_access() {
    for backend in BACKENDS {
        let rig = three_devices(backend);
        rig.allow_peer(1).unwrap();
        read_from(2, &rig, &[&rig.take(MIB, &rig.lane())]);
        assert!(rig.sim.violations()[0].contains("no access"));
        std::mem::forget(rig);
    }
}

#[test]
fn a_peer_that_is_absent_or_out_of_reach_is_an_error() {
    let rig = Rig::new(SimConfig::default().devices(2).peer_access(false), Allocator::builder());
    assert!(matches!(rig.allow_peer(2), Err(Error::NoSuchDevice { ordinal: 2, count: 2, .. })));
    let error = rig.allow_peer(1).unwrap_err();
    assert_eq!(error.to_string(), "device 1 can't reach the memory of device 0");
    rig.cycle(GIB, &rig.lane());
}

#[test]
fn a_grant_that_fails_halfway_can_be_made_again() {
    let rig = three_devices(Backend::Vmm);
    let block = rig.take(GIB, &rig.lane());
    rig.sim.inject(Fault::new(Calls::SET_ACCESS, UNKNOWN).after(5).once());
    assert!(matches!(rig.allow_peer(1), Err(Error::Driver(_))));
    rig.allow_peer(1).unwrap();
    read_from(1, &rig, &[&block]);
}
