//! Giving memory back.

use std::thread;

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Backend};

use crate::moves::fragment;
use crate::rig::*;

#[test]
fn gaps_between_live_blocks_are_returned() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let walls = fragment(&rig, &lane);
        assert_eq!(rig.trim().unwrap(), GIB);
        assert_eq!(rig.held(), 128 * MIB);
        rig.cycle(256 * MIB, &lane);
        walls.into_iter().for_each(|wall| rig.give(wall, &lane));
    }
}

#[test]
fn trimming_stops_at_its_target() {
    for (backend, left) in [(Backend::Vmm, 696 * MIB), (Backend::Fallback, 640 * MIB)] {
        let rig = Rig::on(backend);
        let _walls = fragment(&rig, &rig.lane());
        assert_eq!(rig.trim_to(usize::MAX).unwrap(), 0);
        assert_eq!(rig.sim.ledger().waits, 0);
        rig.trim_to(700 * MIB).unwrap();
        assert_eq!(rig.held(), left);
    }
}

#[test]
fn idle_memory_goes_before_any_stream_is_waited_for() {
    let rig = Rig::on(Backend::Vmm);
    let (busy, done) = (rig.lane(), rig.lane());
    rig.cycle(GIB, &busy);
    rig.cycle(GIB, &done);
    done.queue.finish();
    assert_eq!(rig.trim_to(GIB).unwrap(), GIB);
    assert_eq!(busy.queue.queued(), 2);
}

#[test]
fn an_earlier_peak_is_no_licence_to_grow_after_a_trim() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    rig.cycle(3 * GIB, &lane);
    rig.trim().unwrap();
    let _walls = fragment(&rig, &lane);
    rig.cycle(GIB, &lane);
    assert_eq!(rig.held(), GIB + 128 * MIB);
}

#[test]
fn a_thread_with_no_context_can_free_and_trim_everything() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let mut blocks = Vec::from(fragment(&rig, &lane));
        blocks.extend([GIB, 1].map(|bytes| rig.take(bytes, &lane)));
        thread::scope(|scope| {
            scope.spawn(|| {
                blocks.into_iter().for_each(|block| rig.give(block, &lane));
                drop(lane);
                rig.trim().unwrap();
                assert_eq!(rig.sim.current_context(), None);
            });
        });
        let ledger = rig.sim.ledger();
        assert_eq!((ledger.physical.current, ledger.reservations), (0, 0));
        assert_eq!((ledger.streams, ledger.events), (0, PROBE));
    }
}

#[test]
fn dropping_the_allocator_waits_for_work_on_live_blocks() {
    for backend in BACKENDS {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().backend(backend).simulated(&sim).build().unwrap();
        let queue = sim.default_stream(0).unwrap();
        let stream = allocator.default_stream();
        let block = allocator.allocate(GIB, &stream).unwrap();
        queue.write(block.address(), GIB, 1);

        drop(allocator);
        assert_eq!(queue.queued(), 1, "the stream keeps the allocator");
        drop(stream);
        assert_eq!((queue.queued(), sim.violations().len()), (0, 0));
        assert!(sim.ledger().is_empty());
    }
}

#[test]
fn what_a_trim_or_a_sleep_leaves_does_not_make_the_next_growth_dearer() {
    let growth_after = |prelude: &dyn Fn(&Rig, &Lane)| {
        let rig = Rig::on(Backend::Vmm);
        let lane = rig.lane();
        prelude(&rig, &lane);
        let before = rig.stats().chunks.created;
        rig.cycle(8 * GIB, &lane);
        rig.stats().chunks.created - before
    };
    let partial_trim = |rig: &Rig, lane: &Lane| {
        rig.cycle(2 * GIB, lane);
        rig.trim_to(GIB).unwrap();
    };
    let idle_trim = |rig: &Rig, lane: &Lane| {
        rig.cycle(GIB, lane);
        assert_eq!(rig.trim_to(usize::MAX).unwrap(), 0);
    };
    let sleeps = |rig: &Rig, lane: &Lane| {
        let pool = rig.pool("a").build().unwrap();
        let _block = rig.take_in(&pool, 4 * GIB, lane);
        sleep(&pool, cuvmm::Contents::Discard).unwrap();
    };
    assert_eq!(growth_after(&|_, _| ()), 205);
    assert_eq!([growth_after(&partial_trim), growth_after(&idle_trim)], [180; 2]);
    assert_eq!(growth_after(&sleeps), 205);
}
