use cuvmm::sim::{Calls, Fault};
use cuvmm::{Allocator, Backend, Error};

use super::{HostRig, captured};
use crate::rig::*;

#[test]
fn a_pool_keeps_its_memory_until_a_launch_on_any_stream_has_run() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let [origin, launcher] = [0; 2].map(|_| rig.lane());
        let mut pool = rig.captures();
        let temporary = captured(&mut pool, &origin, || rig.cycle(GIB, &origin));
        rig.trim().unwrap();
        assert_ne!(rig.cycle(GIB, &origin), temporary);
        let segments = rig.snapshot().segments;
        assert_eq!(
            segments.iter().find(|it| it.address == temporary).map(|it| it.pool),
            Some(pool.number())
        );

        launcher.queue.write(temporary, GIB, 7);
        drop(pool);
        assert_eq!(rig.stats().kept_bytes.current, GIB);
        rig.trim().unwrap();
        assert_eq!((rig.held(), launcher.queue.queued()), (0, 0));
    }
}

#[test]
fn captures_on_different_streams_share_a_pool_and_forks_join_it() {
    let rig = HostRig::on(Backend::Vmm);
    let [first, second, fork] = [0; 3].map(|_| rig.lane());
    let mut pool = rig.captures();
    let address = captured(&mut pool, &first, || rig.cycle(GIB, &first));
    let again = captured(&mut pool, &second, || {
        fork.queue.wait_for(&second.queue);
        let address = rig.cycle(GIB, &fork);
        second.queue.wait_for(&fork.queue);
        address
    });
    assert_eq!((again, rig.held()), (address, GIB));
}

#[test]
fn two_captures_at_once_each_get_their_own_pool() {
    let rig = HostRig::on(Backend::Vmm);
    let lanes = [0; 2].map(|_| rig.lane());
    let mut pools = [0; 2].map(|_| rig.captures());
    pools.iter_mut().zip(&lanes).for_each(|(pool, lane)| pool.begin(&lane.stream).unwrap());
    lanes.iter().rev().for_each(|lane| lane.queue.begin_capture());
    for (pool, lane) in pools.iter_mut().zip(&lanes).rev() {
        let address = rig.cycle(GIB, lane);
        let segment = rig.snapshot().segments.into_iter().find(|it| it.address == address);
        assert_eq!(segment.map(|it| it.pool), Some(pool.number()));
        assert!(lane.queue.end_capture());
        pool.end().unwrap();
    }
    assert_ne!(pools[0].number(), pools[1].number());
}

/// The driver may crash if a capture ends while another thread records an event in it.
#[test]
fn no_event_is_touched_between_the_announcement_and_the_end() {
    let rig = HostRig::on(Backend::Vmm);
    let [origin, other] = [0; 2].map(|_| rig.lane());
    let blocks = [&origin, &other].map(|lane| rig.take(GIB, lane));
    let mut pool = rig.captures();
    pool.begin(&origin.stream).unwrap();
    // One that was tried would fail with the context lost.
    rig.sim.inject(Fault::new(Calls::EVENT, 700));
    blocks.into_iter().for_each(|block| rig.free(block).unwrap());
    elsewhere(|| (rig.cycle(2 * GIB, &other), rig.trim().unwrap()));
    rig.sim.clear_faults();
    drop(pool);
    rig.trim().unwrap();
    assert_eq!(rig.held(), 0);
}

#[test]
fn a_capture_can_wait_for_what_a_stream_with_many_fences_has_cached() {
    let rig = HostRig::new(Allocator::builder().limit(1500 * MIB));
    let [origin, other] = [0; 2].map(|_| rig.lane());
    let (large, small) = (rig.take(GIB, &origin), rig.take(MIB, &other));
    for _ in 0..12 {
        rig.cycle(MIB, &origin);
        let _kept = rig.take(16 * MIB, &other);
    }
    rig.give(large, &origin);
    captured(&mut rig.captures(), &origin, || {
        rig.free(small).unwrap();
        rig.cycle(GIB, &origin);
    });
    assert_eq!(rig.stats().num_ooms, 0);
}

#[test]
fn a_pool_keeps_the_older_blocks_that_any_of_its_captures_used() {
    let rig = HostRig::on(Backend::Vmm);
    let (lane, mut pool) = (rig.lane(), rig.captures());
    let (shared, consumed) = (rig.take(GIB, &lane), rig.take(GIB, &lane));
    captured(&mut pool, &lane, || rig.record_stream(&shared, &lane.stream).unwrap());
    captured(&mut pool, &lane, || [shared, consumed].map(|block| rig.give(block, &lane)));
    rig.trim().unwrap();
    assert_eq!(rig.held(), 2 * GIB);
    drop(pool);
    assert_eq!(rig.trim().unwrap(), 2 * GIB);
}

#[test]
fn a_capture_that_fails_gives_its_memory_back() {
    let rig = HostRig::on(Backend::Vmm);
    let (lane, mut pool) = (rig.lane(), rig.captures());
    pool.begin(&lane.stream).unwrap();
    lane.queue.begin_capture();
    rig.cycle(GIB, &lane);
    lane.queue.break_capture();
    assert!(matches!(rig.allocate(1, &lane.stream), Err(Error::Capture(_))));
    assert!(!lane.queue.end_capture());
    drop(pool);
    rig.trim().unwrap();
    assert_eq!(rig.held(), 0);
}

#[test]
fn abandoned_graphs_outlast_launches_on_unknown_streams_and_spare_known_captures() {
    let rig = HostRig::on(Backend::Vmm);
    let (lane, unknown, mut pool) = (rig.lane(), rig.sim.stream(0).unwrap(), rig.captures());
    let temporary = captured(&mut pool, &lane, || rig.cycle(GIB, &lane));
    unknown.write(temporary, GIB, 1);
    rig.host().abandon(pool);
    let trim = || rig.host().trim_to(0).unwrap();
    assert_eq!(captured(&mut rig.captures(), &lane, trim), 0);
    lane.queue.begin_capture();
    assert_eq!(trim(), 0);
    assert!(lane.queue.end_capture());
    assert_eq!((trim(), unknown.queued()), (GIB, 0));
}

#[test]
fn abandoned_graphs_come_back_when_memory_runs_out() {
    let rig = HostRig::new(Allocator::builder().limit(GIB));
    let (lane, mut pool) = (rig.lane(), rig.captures());
    captured(&mut pool, &lane, || rig.cycle(GIB, &lane));
    rig.host().abandon(pool);
    rig.cycle(GIB, &lane);
    assert_eq!(rig.stats().num_ooms, 0);
}

#[test]
fn calls_out_of_order_are_refused() {
    let rig = HostRig::on(Backend::Vmm);
    let [lane, other] = [0; 2].map(|_| rig.lane());
    let [mut pool, mut second] = [0; 2].map(|_| rig.captures());
    let why = |outcome: Result<(), Error>| outcome.unwrap_err().to_string();
    assert!(why(pool.end()).contains("in none"));
    assert!(why(pool.begin(&rig.default_stream())).contains("legacy"));
    pool.begin(&lane.stream).unwrap();
    assert!(why(pool.begin(&other.stream)).contains("pool is already in one"));
    assert!(why(rig.forget(&lane)).contains("can't be forgotten"));
    assert!(why(second.begin(&lane.stream)).contains("stream is already in one"));

    other.queue.begin_capture();
    assert!(why(rig.allocate(1, &other.stream).map(drop)).contains("not told of"));
    assert!(other.queue.end_capture());
}

#[test]
fn an_output_that_is_freed_at_the_edge_of_a_capture_waits_for_its_real_work() {
    for is_at_the_end in [false, true] {
        let rig = HostRig::on(Backend::Vmm);
        let ([first, second], mut pool) = ([0; 2].map(|_| rig.lane()), rig.captures());
        let output = captured(&mut pool, &first, || rig.allocate(GIB, &first.stream).unwrap());
        let address = output.address();
        pool.begin(&first.stream).unwrap();
        if is_at_the_end {
            first.queue.begin_capture();
            assert!(first.queue.end_capture());
        }
        first.queue.write(address, GIB, 1);
        rig.free(output).unwrap();
        pool.end().unwrap();
        assert_ne!(captured(&mut pool, &second, || rig.cycle(GIB, &second)), address);
    }
}

#[test]
fn the_body_of_a_conditional_node_allocates_from_its_parents_pool() {
    let rig = HostRig::on(Backend::Vmm);
    let ([parent, body], mut pool) = ([0; 2].map(|_| rig.lane()), rig.captures());
    assert!(pool.nest(1).is_err());
    pool.begin(&parent.stream).unwrap();
    [&parent, &body].iter().for_each(|lane| lane.queue.begin_capture());
    assert!(matches!(rig.allocate(GIB, &body.stream), Err(Error::Capture(_))));
    // The simulated driver counts its captures from 1.
    pool.nest(2).unwrap();
    assert_eq!(rig.cycle(GIB, &body), rig.cycle(GIB, &body));
    assert!(body.queue.end_capture() && parent.queue.end_capture());
    pool.end().unwrap();
    rig.trim().unwrap();
    assert_eq!(rig.stats().kept_bytes.current, GIB);
}

/// `torch.compile` records a graph for each new set of addresses that a job's caches get.
#[test]
fn captures_leave_a_repeating_job_its_addresses() {
    for seed in 0..8 {
        let (rig, mut random) = (HostRig::on(Backend::Vmm), fastrand::Rng::with_seed(seed));
        let (lane, side, mut graphs) = (rig.lane(), rig.lane(), rig.captures());
        let sizes = [0; 5].map(|_| random.usize(4..30) * MIB + random.usize(..2) * KIB);
        let (_weights, mut seen) = (rig.take(GIB, &lane), Vec::new());
        for _ in 0..20 {
            let (mut caches, mut input) = (Vec::new(), rig.take(sizes[0], &lane));
            for _ in 0..8 {
                let temporaries = [1, 2, 3].map(|at| rig.take(sizes[at], &lane));
                caches.extend([sizes[4], sizes[4], 8].map(|bytes| rig.take(bytes, &lane)));
                let old = std::mem::replace(&mut input, rig.take(sizes[0], &lane));
                temporaries.into_iter().chain([old]).for_each(|it| rig.give(it, &lane));
            }
            let addresses = Vec::from_iter(caches.iter().map(|it| it.address()));
            rig.sim.finish_all();
            if !seen.contains(&addresses) {
                seen.push(addresses);
                captured(&mut graphs, &side, || rig.cycle(2 * MIB, &side));
            }
            caches.into_iter().chain([input]).for_each(|it| rig.give(it, &lane));
        }
        assert!(seen.len() <= 4, "{} recordings with seed {seed}", seen.len());
    }
}
