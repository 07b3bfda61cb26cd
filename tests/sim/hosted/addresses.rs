//! Blocks that the host knows by their addresses alone.

use cuvmm::{Backend, Error};

use super::{HostRig, LEGACY, NULL};
use crate::rig::*;

#[test]
fn a_block_is_found_only_at_its_start_and_only_until_its_free() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let (host, lane) = (rig.host(), rig.lane());
        let blocks =
            Vec::from_iter((2..3000).map(|len| (rig.allocate_on(len, NULL).unwrap(), len)));
        for (address, len) in blocks {
            assert_eq!((host.len_at(address), host.len_at(address + 1)), (Some(len), None));
            assert!(rig.free_at(address) && !rig.free_at(address));
            assert!(!host.record_stream_at(address, &lane.stream));
        }
        assert_eq!(rig.stats().allocated_bytes.all.current, 0);
    }
}

#[test]
fn a_bare_handle_is_served_from_the_cache_of_its_stream() {
    let rig = HostRig::on(Backend::Vmm);
    let own = rig.cycle(MIB, &rig.legacy_lane());
    for handle in [NULL, LEGACY] {
        assert_eq!(rig.without_driver_calls(|| rig.allocate_on(MIB, handle)).unwrap(), own);
        assert!(rig.free_at(own));
    }
    assert_eq!(rig.allocate_on(0, NULL).unwrap(), 0);
    assert!(matches!(rig.allocate_on(usize::MAX, NULL), Err(Error::OutOfMemory(_))));
    let foreign = rig.sim.stream(1).unwrap();
    assert!(matches!(rig.allocate_on(1, foreign.handle()), Err(Error::InvalidStream(_))));
}

#[test]
fn a_takeover_keeps_the_stream_that_it_serves() {
    let rig = HostRig::on(Backend::Vmm);
    let (other, legacy) = (rig.lane(), rig.legacy_lane());
    rig.cycle(64 * MIB, &other);
    rig.sim.finish_all();
    rig.cycle(8, &legacy);
    (0..200).for_each(|_| _ = rig.cycle(8, &other));
    // It lingers for the work on its cache, with no handle and no block.
    let Lane { queue, stream } = legacy;
    drop(stream);
    rig.sim.finish_all();

    let address = rig.allocate_on(32 * MIB, NULL).unwrap();
    queue.write(address, 32 * MIB, 1);
    assert!(rig.free_at(address));
    rig.trim().unwrap();
    assert_eq!((queue.queued(), rig.held()), (0, 0));
}
