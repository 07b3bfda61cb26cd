//! Pools that give their memory back and keep their addresses.

use std::thread;

use cuvmm::Contents::{Discard, Save};
use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Block, Error, Pool, Remedy};

use crate::rig::*;
use crate::watcher::Watcher;

fn rig_with_pool(settings: cuvmm::Builder) -> (Pool, Lane, Rig) {
    let rig = Rig::new(SimConfig::default().devices(2), settings);
    let (lane, pool) = (rig.lane(), rig.pool("weights").build().unwrap());
    (pool, lane, rig)
}

fn check(block: &Block, lane: &Lane) {
    lane.queue.check(block.address(), block.len(), block.address());
}

#[test]
fn survivors_of_two_sleeps_a_free_and_two_wakings_keep_address_and_content() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let [small, freed, large] = [KIB, GIB, GIB].map(|bytes| rig.take_in(pool, bytes, lane));
    let before = rig.sim.ledger().chunks;
    for _ in 0..2 {
        sleep(pool, Save).unwrap();
        assert!(pool.is_asleep() && rig.held() == 0);
    }
    rig.free(freed).unwrap();
    assert_eq!(rig.stats().sleeping_bytes.current, GIB + KIB);
    assert_eq!(rig.stats().allocated_bytes.all.current, 0);
    let after = rig.sim.ledger().chunks;
    assert_eq!((after.released, after.created), (before.created, before.created));
    for _ in 0..2 {
        pool.wake().unwrap();
        assert_eq!((pool.is_asleep(), rig.held()), (false, GIB + 2 * MIB));
    }
    [small, large].into_iter().for_each(|block| rig.give(block, lane));
}

#[test]
fn only_chunks_with_live_blocks_are_copied_and_pinned_memory_is_used_again() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let [first, gap, last] = [GIB, 2 * GIB, 16 * MIB].map(|bytes| rig.take_in(pool, bytes, lane));
    rig.give(gap, lane);
    let saved = GIB + 16 * MIB;
    for round in 1..=3 {
        sleep(pool, Save).unwrap();
        assert!(matches!(pool.release_host_memory(), Err(Error::Asleep(_))));
        pool.wake().unwrap();
        rig.trim().unwrap();
        let ledger = rig.sim.ledger();
        assert_eq!((ledger.copied_bytes, ledger.pinned.allocated), (2 * round * saved, saved));
        [&first, &last].into_iter().for_each(|block| check(block, lane));
    }
    assert_eq!(
        (pool.stats().host_bytes.current, pool.release_host_memory().unwrap()),
        (saved, saved)
    );
    assert_eq!((pool.stats().host_bytes.current, rig.sim.ledger().pinned.current), (0, 0));
}

#[test]
fn a_discarding_sleep_copies_nothing_and_a_later_one_spares_what_was_saved() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let block = rig.take_in(pool, GIB, lane);
    sleep(pool, Save).and_then(|()| sleep(pool, Discard)).and_then(|()| pool.wake()).unwrap();
    check(&block, lane);
    sleep(pool, Discard).and_then(|()| pool.wake()).unwrap();
    assert_eq!((rig.sim.ledger().copied_bytes, rig.held()), (2 * GIB, GIB));
    lane.queue.write(block.address(), GIB, 1);
}

#[test]
fn a_graph_works_again_after_its_pool_and_its_weights_have_slept() {
    let (weights, lane, rig) = &rig_with_pool(Allocator::builder());
    let input = rig.take_in(weights, GIB, lane);
    let (graph, output) = rig.graph_of(lane, || {
        rig.give(input, lane);
        rig.cycle(GIB, lane);
        rig.take(MIB, lane)
    });
    launch(&graph);
    for pool in [weights, graph.pool()] {
        sleep(pool, Save).unwrap();
        let asleep = format!("the pool {:?} is asleep: wake it first", pool.name());
        assert_eq!(try_launch(&graph).unwrap_err().to_string(), asleep);
        assert_eq!(pool.allocate(KIB, &lane.stream).unwrap_err().to_string(), asleep);
        assert!(matches!(pool.capture(&lane.stream, || Ok(())), Err(Error::Asleep(_))));
    }
    assert_eq!((rig.held(), rig.sim.ledger().copied_bytes), (0, GIB + 2 * MIB));
    rig.cycle(80 * GIB, lane);
    weights.wake().and_then(|()| graph.pool().wake()).unwrap();
    check(&output, lane);
    launch(&graph);
}

#[test]
fn what_one_graph_leaves_for_another_is_saved_even_after_its_free() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let (first, between) = pool.capture(&lane.stream, || rig.try_take(GIB, lane)).unwrap();
    let read = || {
        rig.give(between, lane);
        Ok::<_, Error>(())
    };
    let (second, ()) = first.capture_in_same_pool(read).unwrap();
    launch(&first);
    sleep(pool, Save).and_then(|()| pool.wake()).unwrap();
    launch(&second);
}

#[test]
fn a_trim_spares_a_pool_that_is_kept_in_place_from_waking_its_free_chunks() {
    for is_trimmed in [false, true] {
        let rig = Rig::on(Backend::Vmm);
        let (lane, pool) = (rig.lane(), rig.pool("a").keep_in_place(true).build().unwrap());
        let [freed, survivor] = [GIB, GIB].map(|bytes| rig.take_in(&pool, bytes, &lane));
        sleep(&pool, Save).and_then(|()| rig.free(freed)).unwrap();
        if is_trimmed {
            pool.trim().unwrap();
        }
        pool.wake().unwrap();
        assert_eq!(rig.held(), if is_trimmed { GIB } else { 2 * GIB });
        rig.give(survivor, &lane);
    }
}

#[test]
fn a_waking_that_does_not_fit_fails_whole_and_can_be_tried_again() {
    for settings in [Allocator::builder(), Allocator::builder().limit(70 * GIB)] {
        let (pool, lane, rig) = &rig_with_pool(settings);
        let block = rig.take_in(pool, 40 * GIB, lane);
        sleep(pool, Save).unwrap();
        let rival = rig.take(41 * GIB, lane);
        let Err(Error::OutOfMemory(figures)) = pool.wake() else { panic!("it woke") };
        assert_eq!((figures.requested, pool.is_asleep(), rig.held()), (40 * GIB, true, 41 * GIB));
        rig.give(rival, lane);
        pool.wake().unwrap();
        rig.give(block, lane);
    }
}

#[test]
fn the_callback_can_make_room_for_a_waking_with_another_pools_sleep() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let block = rig.take_in(pool, 50 * GIB, lane);
    sleep(pool, Save).unwrap();
    let (own, other) = (pool.clone(), rig.pool("other").build().unwrap());
    let _rival = rig.take_in(&other, 50 * GIB, lane);
    rig.on_out_of_memory(move |_, _| {
        assert!(own.wake().unwrap_err().to_string().ends_with("just now"));
        sleep(&other, Discard).map_or(Remedy::Fail, |()| Remedy::Retry)
    });
    pool.wake().unwrap();
    rig.on_out_of_memory(|_, _| Remedy::Fail);
    rig.give(block, lane);
}

#[test]
fn a_waking_takes_the_place_of_idle_memory() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let _block = rig.take_in(pool, 10 * GIB, lane);
    sleep(pool, Discard).unwrap();
    rig.cycle(10 * GIB, lane);
    lane.queue.finish();
    pool.wake().unwrap();
    assert!(rig.peak() < 10 * GIB + 200 * MIB);
}

#[test]
fn no_failing_call_in_a_sleep_or_a_waking_loses_a_byte() {
    for (is_once, code) in [(true, UNKNOWN), (false, UNKNOWN), (true, OUT_OF_MEMORY)] {
        for spared in 0.. {
            let (pool, lane, rig) = &rig_with_pool(Allocator::builder().chunk_size(128 * MIB));
            let blocks = [KIB, 600 * MIB].map(|bytes| rig.take_in(pool, bytes, lane));
            let (start, calls) =
                (rig.all_calls(), if is_once { Calls::all() } else { lasting_faults() });
            let fault = Fault::new(calls, code).after(spared);
            rig.sim.inject(if is_once { fault.once() } else { fault });
            let _ = [sleep(pool, Save), sleep(pool, Save), pool.wake()];
            let was_reached = spared < rig.all_calls() - start;
            rig.sim.clear_faults();
            rig.assert_sound();
            pool.wake().unwrap();
            blocks.into_iter().for_each(|block| rig.give(block, lane));
            if !was_reached {
                assert!(spared > 50);
                break;
            }
        }
    }
}

#[test]
fn the_next_growth_waits_for_the_copies_of_a_waking_that_could_not() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let block = rig.take_in(pool, GIB, lane);
    sleep(pool, Save).unwrap();
    rig.sim.inject(Fault::new(Calls::SYNCHRONIZE, UNKNOWN));
    assert!(pool.wake().is_err() && pool.is_asleep() && rig.held() == GIB);
    rig.sim.clear_faults();
    let waits = rig.sim.ledger().waits;
    rig.cycle(MIB, lane);
    assert_eq!((rig.sim.ledger().waits, rig.held()), (waits + 1, 2 * MIB));
    pool.wake().unwrap();
    rig.give(block, lane);
}

#[test]
fn a_pool_stays_awake_if_the_host_has_no_room_or_a_capture_is_open() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let (block, other) = (rig.take_in(pool, GIB, lane), rig.lane());
    rig.sim.inject(Fault::new(Calls::HOST_MEMORY, OUT_OF_MEMORY).after(2).once());
    assert!(sleep(pool, Save).unwrap_err().to_string().starts_with("cuMemHostAlloc failed"));
    assert_eq!((pool.is_asleep(), rig.held(), rig.sim.ledger().pinned.current), (false, GIB, 0));

    let refuse =
        || assert!(matches!(sleep(pool, Save), Err(Error::Capture(_))) && !pool.is_asleep());
    rig.graph_of(&other, refuse);
    other.queue.begin_capture();
    refuse();
    assert!(other.queue.end_capture());
    rig.give(block, lane);
}

#[test]
fn a_sleep_waits_for_unknown_streams_and_holds_up_no_other_thread() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let (block, stranger) = (rig.take_in(pool, GIB, lane), rig.sim.stream(0).unwrap());
    lane.queue.finish();
    stranger.write(block.address(), GIB, 7);
    stranger.pause();
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| sleep(pool, Save));
        while !pool.is_asleep() {
            thread::yield_now();
        }
        rig.cycle(GIB, lane);
        assert_eq!((pool.stats().reserved_bytes.current, sleeper.is_finished()), (GIB, false));
        stranger.resume();
        sleeper.join().unwrap().unwrap();
    });
    pool.wake().unwrap();
    lane.queue.check(block.address(), GIB, 7);
}

#[test]
fn observers_peers_and_labels_come_through_a_sleep() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder().history(10));
    let block = rig.labelled("layer", || rig.take_in(pool, GIB, lane));
    let (watcher, mappings) = (Watcher::new(&rig.sim), rig.sim.mappings());
    let registration = rig.observe(watcher.clone());
    sleep(pool, Save).unwrap();
    assert!(watcher.picture().is_empty() && rig.snapshot().segments.is_empty());
    rig.allow_peer(1).unwrap();
    pool.wake().and_then(|()| registration.check()).unwrap();
    assert_eq!(watcher.picture(), mappings);
    rig.sim.stream(1).unwrap().check(block.address(), GIB, block.address());
    rig.sim.finish_all();
    let segment = &rig.snapshot().segments[0];
    assert_eq!(segment.pool_name.as_deref(), Some("weights"));
    assert_eq!(segment.blocks[0].frames()[0].name, "layer");
}

#[test]
fn a_pool_that_is_dropped_asleep_frees_its_host_memory_and_keeps_its_addresses_until_the_last_free()
{
    let rig = Rig::on(Backend::Vmm);
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let block = rig.take_in(&pool, GIB, &lane);
    sleep(&pool, Save).unwrap();
    drop(pool);
    assert_eq!(rig.sim.ledger().pinned.current, 0);
    assert_ne!(rig.cycle(GIB, &lane), block.address());
    rig.free(block).unwrap();
    rig.trim().unwrap();
    assert_eq!((rig.sim.ledger().reservations, rig.stats().sleeping_bytes.current), (0, 0));
}

#[test]
fn what_an_earlier_sleep_saved_is_neither_restored_nor_given_room_again() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder());
    let first = rig.take_in(pool, 64 * MIB, lane);
    sleep(pool, Save).and_then(|()| pool.wake()).unwrap();
    let second = rig.take_in(pool, 64 * MIB, lane);
    rig.give(first, lane);
    sleep(pool, Save).and_then(|()| pool.wake()).unwrap();
    check(&second, lane);
    assert_eq!(pool.stats().host_bytes.current, 64 * MIB);
    let copied = rig.sim.ledger().copied_bytes;
    sleep(pool, Discard).and_then(|()| pool.wake()).unwrap();
    assert_eq!(rig.sim.ledger().copied_bytes, copied);
}

#[test]
fn a_waking_may_fill_the_limit_and_one_that_cannot_fit_leaves_the_cache_alone() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder().limit(256 * MIB));
    let _asleep = rig.take_in(pool, 128 * MIB, lane);
    sleep(pool, Save).unwrap();
    let [_half, excess] = [128, 2].map(|mib| rig.take(mib * MIB, lane));
    rig.cycle(64 * MIB, lane);
    let held = rig.held();
    assert!(matches!(pool.wake(), Err(Error::OutOfMemory(_))) && rig.held() == held);
    rig.give(excess, lane);
    pool.wake().unwrap();
    assert_eq!(rig.held(), 256 * MIB);
}

#[test]
fn neighbouring_chunks_are_saved_by_one_copy() {
    let (pool, lane, rig) = &rig_with_pool(Allocator::builder().chunk_size(2 * MIB));
    let block = rig.take_in(pool, 32 * MIB, lane);
    rig.sim.inject(Fault::new(Calls::COPY, UNKNOWN).after(1));
    sleep(pool, Save).unwrap();
    rig.sim.clear_faults();
    pool.wake().unwrap();
    rig.give(block, lane);
}

#[test]
fn memory_under_copies_that_cant_be_waited_for_outlives_the_allocator() {
    let (pool, lane, rig) = rig_with_pool(Allocator::builder());
    let (sim, block) = (rig.sim.clone(), rig.take_in(&pool, GIB, &lane));
    sleep(&pool, Save).unwrap();
    sim.inject(Fault::new(Calls::SYNCHRONIZE, UNKNOWN));
    assert!(pool.wake().is_err());
    rig.free(block).unwrap();
    drop((pool, lane, rig.into_allocator()));
    assert_eq!((sim.ledger().physical.current, sim.violations().len()), (GIB, 0));
}
