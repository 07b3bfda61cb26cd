//! Blocks that the host knows by their addresses alone.

use cuvmm::host::{Freed, Hosted};
use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Backend};

use super::HostRig;
use crate::rig::*;

/// The handles of the default streams.
const NULL: usize = 0;
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

#[allow(unsafe_code)]
fn cached(host: &Hosted, bytes: usize, handle: usize) -> Option<u64> {
    // SAFETY: the default streams are always live.
    unsafe { host.allocate_cached(bytes, handle) }
}

#[test]
fn a_block_is_found_only_at_its_start_and_only_until_its_free() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let (host, lane) = (&rig.host, rig.lane());
        let blocks = Vec::from_iter((2..3000).map(|len| (host.keep(rig.take(len, &lane)), len)));
        for (address, len) in blocks {
            assert_eq!((host.len_at(address), host.len_at(address + 1)), (Some(len), None));
            assert!(matches!(host.free_at(address), Freed::Done));
            assert!(matches!(host.free_at(address), Freed::Unknown));
            assert!(!host.record_stream_at(address, &lane.stream));
        }
        assert_eq!(rig.stats().allocated_bytes.all.current, 0);
    }
}

#[test]
fn a_bare_handle_is_served_from_the_cache_of_a_known_stream() {
    let rig = HostRig::on(Backend::Vmm);
    let (host, other) = (&rig.host, rig.lane());
    rig.cycle(GIB, &other);
    other.queue.finish();
    assert_eq!(cached(host, MIB, NULL), None, "the stream is not known yet");

    let lane = rig.legacy_lane();
    let (own, per_thread) = (rig.cycle(MIB, &lane), rig.thread_lane());
    rig.cycle(MIB, &per_thread);
    for handle in [NULL, LEGACY] {
        assert_eq!(rig.without_driver_calls(|| cached(host, MIB, handle)), Some(own));
        assert!(matches!(host.free_at(own), Freed::Done));
    }
    for (bytes, handle) in [(0, NULL), (usize::MAX, NULL), (2 * GIB, NULL), (MIB, PER_THREAD)] {
        assert_eq!(cached(host, bytes, handle), None);
    }
}

#[test]
fn a_block_that_another_device_uses_is_handed_back_at_its_free() {
    let rig = HostRig::new(SimConfig::default().devices(2), Allocator::builder());
    let far = Hosted::new(Allocator::builder().device(1).simulated(&rig.sim)).unwrap();
    let address = rig.host.keep(rig.take(1000, &rig.lane()));
    assert!(rig.host.record_stream_at(address, &far.default_stream()));
    let Freed::NotYet(block, devices) = rig.host.free_at(address) else { panic!("it was freed") };
    assert_eq!((block.address(), block.len(), devices), (address, 1000, 1 << 1));
    rig.host.free_after(block, [&far].into_iter()).unwrap();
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

    let address = cached(&rig.host, 32 * MIB, NULL).unwrap();
    queue.write(address, 32 * MIB, 1);
    assert!(matches!(rig.host.free_at(address), Freed::Done));
    rig.trim().unwrap();
    assert_eq!((queue.queued(), rig.held()), (0, 0));
}
