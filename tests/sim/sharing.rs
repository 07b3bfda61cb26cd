//! Blocks that other streams use.

use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Backend, Error};

use crate::moves::fragment;
use crate::rig::*;

#[test]
fn a_block_is_not_reused_until_every_recorded_stream_has_passed_the_free() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let [home, first, second] = [0; 3].map(|_| rig.lane());
        let block = rig.take(GIB, &home);
        let address = block.address();
        rig.share(&block, &home, &first);
        rig.record_stream(&block, &second.stream).unwrap();
        // A use may come after its recording.
        second.queue.wait_for(&home.queue);
        second.queue.check(address, GIB, address);
        rig.give(block, &home);

        for lane in [&home, &first, &second] {
            assert_ne!(rig.take(GIB, &home).address(), address);
            lane.queue.finish();
        }
        assert_eq!((rig.cycle(GIB, &home), rig.sim.ledger().waits), (address, 0));
    }
}

#[test]
fn a_block_that_another_stream_uses_is_neither_moved_nor_trimmed_under_it() {
    let rig = Rig::on(Backend::Vmm);
    let (home, user) = (rig.lane(), rig.lane());
    let block = rig.take(GIB, &home);
    let walls = fragment(&rig, &home);
    rig.share(&block, &home, &user);
    rig.give(block, &home);
    home.queue.finish();

    let held = rig.held();
    rig.cycle(2 * GIB, &home);
    assert_eq!((rig.held(), user.queue.queued()), (held + GIB, 1));
    walls.into_iter().for_each(|wall| rig.give(wall, &home));
    rig.trim().unwrap();
    assert_eq!((rig.held(), user.queue.queued()), (0, 0));
}

#[test]
fn a_free_that_needs_no_fence_makes_no_call_at_all() {
    let rig = Rig::on(Backend::Vmm);
    let (home, user) = (rig.lane(), rig.lane());
    let [plain, recorded_at_home, shared] = [0; 3].map(|_| rig.take(MIB, &home));
    let empty = rig.allocate(0, &home.stream).unwrap();
    let before = rig.all_calls();
    rig.share(&recorded_at_home, &home, &home);
    rig.share(&shared, &home, &user);
    rig.record_stream(&empty, &user.stream).unwrap();
    [plain, recorded_at_home, empty].into_iter().for_each(|block| rig.free(block).unwrap());
    assert_eq!(rig.all_calls(), before);
    rig.give(shared, &home);
    assert!(rig.all_calls() > before);
}

#[test]
fn a_full_device_waits_for_a_block_that_another_stream_uses() {
    for backend in BACKENDS {
        let device = SimConfig::default().device_bytes(16 * GIB);
        let rig = Rig::new(device, Allocator::builder().backend(backend));
        let (home, user) = (rig.lane(), rig.lane());
        let (block, _rest) = (rig.take(4 * GIB, &home), rig.take(12 * GIB, &home));
        rig.share(&block, &home, &user);
        rig.give(block, &home);
        assert_eq!(rig.refused(5 * GIB, &home).pending, 4 * GIB);
        rig.cycle(4 * GIB, &home);
        assert_eq!(user.queue.queued(), 0);
    }
}

#[test]
fn a_stalled_user_costs_neither_data_nor_the_limit() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(GIB));
        let (home, user) = (rig.lane(), rig.lane());
        for round in 0..100 {
            let block = rig.take((50 + round % 7 * 10) * MIB, &home);
            rig.share(&block, &home, &user);
            rig.give(block, &home);
            assert!(round > 8 || user.queue.queued() == round + 1, "waited with room to grow");
        }
        assert!(rig.peak() <= GIB);
    }
}

#[test]
fn a_user_that_is_destroyed_before_the_free_is_still_waited_for() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let home = rig.lane();
        let block = rig.take(GIB, &home);
        let address = block.address();
        rig.share(&block, &home, &rig.lane());
        let heir = rig.lane();
        assert_eq!(rig.sim.ledger().streams, 2);
        rig.give(block, &home);
        home.queue.finish();
        assert_ne!(rig.take(GIB, &heir).address(), address);
        rig.sim.finish_all();
        assert_eq!(rig.cycle(GIB, &heir), address);
    }
}

#[test]
fn a_recording_outlasts_the_handle_that_it_was_made_with() {
    let rig = Rig::on(Backend::Vmm);
    let (home, user) = (rig.lane(), rig.sim.stream(0).unwrap());
    let block = rig.take(GIB, &home);
    let address = block.address();
    rig.record_stream(&block, &rig.stream(&user).unwrap()).unwrap();
    rig.trim().unwrap();
    user.wait_for(&home.queue);
    user.check(address, GIB, address);
    rig.give(block, &home);
    home.queue.finish();
    assert_ne!(rig.cycle(GIB, &home), address);
}

#[test]
fn fences_do_not_pile_up_while_every_request_is_served_from_the_cache() {
    let rig = Rig::on(Backend::Vmm);
    let (home, user) = (rig.lane(), rig.lane());
    for _ in 0..1000 {
        let block = rig.take(512, &home);
        rig.share(&block, &home, &user);
        rig.give(block, &home);
        assert!(rig.sim.ledger().events <= PROBE + 2);
        rig.sim.finish_all();
    }
}

#[test]
fn only_the_blocks_own_allocator_and_its_streams_can_record() {
    let [rig, other] = [0; 2].map(|_| Rig::on(Backend::Vmm));
    let (lane, foreign) = (rig.lane(), other.lane());
    let block = rig.take(8, &lane);
    for (allocator, lane) in [(&rig, &foreign), (&other, &foreign), (&other, &lane)] {
        let refusal = allocator.record_stream(&block, &lane.stream);
        assert!(matches!(refusal, Err(Error::InvalidStream(_))));
    }
}
