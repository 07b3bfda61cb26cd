//! Host memory behind what the device can't hold.

use cuvmm::sim::{Calls, Fault, SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Block, Contents, Error, Rdma};

use crate::rig::*;

const LIMIT: usize = 256 * MIB;

fn rig(overflow: usize) -> Rig {
    Rig::with(Allocator::builder().limit(LIMIT).overflow(overflow))
}

#[test]
fn only_the_part_that_does_not_fit_is_on_the_host() {
    let rig = rig(GIB);
    let lane = rig.lane();
    let [first, second, small] = [200 * MIB, 100 * MIB, KIB].map(|bytes| rig.take(bytes, &lane));
    assert_eq!([&first, &second, &small].map(|it| rig.host_part(it)), [0, 44 * MIB, KIB]);
    let stats = rig.stats();
    assert_eq!(stats.flat()["overflow_bytes.current"], 46 << 20);
    assert_eq!(stats.reserved_bytes.all.current, LIMIT + 46 * MIB);
    let blocks = rig.snapshot().segments.into_iter().flat_map(|it| it.blocks);
    assert_eq!(blocks.map(|it| it.overflow_size).sum::<usize>(), 46 * MIB);
    [first, second, small].into_iter().for_each(|block| rig.give(block, &lane));
    assert_eq!(rig.trim().unwrap(), LIMIT + 46 * MIB);
}

#[test]
fn scattered_free_memory_and_other_streams_caches_come_before_the_host() {
    let rig = rig(GIB);
    let (lane, other) = (rig.lane(), rig.lane());
    rig.cycle(300 * MIB, &lane);
    let blocks = Vec::from_iter((0..32).map(|at| rig.take(8 * MIB, [&lane, &other][at / 16])));
    assert!(blocks.iter().all(|it| rig.host_part(it) == 0));
    for (at, block) in blocks.into_iter().enumerate().step_by(2) {
        rig.give(block, [&lane, &other][at / 16]);
    }
    assert_eq!(rig.host_part(&rig.take(140 * MIB, &lane)), 12 * MIB);
}

#[test]
fn after_a_spike_no_block_is_on_the_host_and_no_call_is_made() {
    let rig = rig(GIB);
    let lane = rig.lane();
    let step = |count| {
        let blocks =
            Vec::from_iter((0..count).map(|at| rig.take((at % 7 + 1) * 3 * MIB / 4, &lane)));
        let on_host = blocks.iter().map(|it| rig.host_part(it)).sum::<usize>();
        blocks.into_iter().for_each(|block| rig.give(block, &lane));
        on_host
    };
    assert_eq!(step(70), 0);
    assert!(step(120) > 90 * MIB);
    assert_eq!([step(70), step(70)], [0; 2]);
    assert_eq!(rig.without_driver_calls(|| step(70)), 0);
}

#[test]
fn a_job_that_overflows_at_every_step_settles_and_does_not_wait() {
    let rig = rig(GIB);
    let lane = rig.lane();
    let step = || {
        let kept = Vec::from_iter((0..30).map(|at| {
            let temporary = rig.take(17 * MIB, &lane);
            let kept = rig.take((7 + at % 3 * 4) * MIB, &lane);
            rig.give(temporary, &lane);
            kept
        }));
        kept.into_iter().rev().for_each(|block| rig.give(block, &lane));
    };
    (0..6).for_each(|_| step());
    let counts = || (rig.stats().chunks, rig.sim.ledger().waits);
    let before = counts();
    step();
    assert_eq!(counts(), before);
    assert!(rig.on_host() < 347 * MIB - LIMIT + 24 * MIB, "{}", rig.on_host() / MIB);
}

#[test]
fn the_cap_and_the_host_each_end_in_an_ordinary_error() {
    let short_host = SimConfig::default().host_bytes(64 * MIB);
    for rig in
        [rig(64 * MIB), Rig::new(short_host, Allocator::builder().limit(LIMIT).overflow(GIB))]
    {
        let lane = rig.lane();
        let _kept = rig.take(LIMIT, &lane);
        rig.cycle(30 * MIB, &lane);
        rig.refused(65 * MIB, &lane);
        assert_eq!(rig.host_part(&rig.take(64 * MIB, &lane)), 64 * MIB);
    }
}

#[test]
fn a_block_can_be_larger_than_the_device_whose_headroom_goes_last() {
    let rig = Rig::new(SimConfig::default().device_bytes(GIB), Allocator::builder().overflow(GIB));
    let lane = rig.lane();
    let first = rig.take(1536 * MIB, &lane);
    assert_eq!((rig.held(), rig.host_part(&first)), (992 * MIB, 544 * MIB));
    let _second = rig.take(512 * MIB, &lane);
    assert_eq!((rig.held(), rig.on_host()), (GIB, GIB));
}

#[test]
fn pools_for_sharing_and_a_pools_own_limit_do_not_overflow() {
    let rig = rig(GIB);
    let (lane, pool) = (rig.lane(), rig.pool("a"));
    let _kept = rig.take(LIMIT, &lane);
    for refusing in
        [pool.clone().exportable(true), pool.clone().rdma(Rdma::Required), pool.clone().limit(MIB)]
    {
        let outcome = refusing.build().unwrap().allocate(4 * MIB, &lane.stream);
        assert!(matches!(outcome, Err(Error::OutOfMemory(_))));
    }
    assert_eq!(rig.host_part(&rig.take_in(&pool.build().unwrap(), 4 * MIB, &lane)), 4 * MIB);
}

#[test]
fn a_block_on_the_host_is_not_exported() {
    let rig = Rig::with(Allocator::builder().limit(LIMIT).overflow(GIB).exportable(true));
    let refusal = rig.export(&rig.take(LIMIT + MIB, &rig.lane())).unwrap_err();
    assert!(refusal.to_string().contains("overflowed to the host"), "{refusal}");
}

#[test]
fn a_graph_and_a_waking_overflow_too() {
    let rig = rig(GIB);
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let sleeper = rig.take_in(&pool, 100 * MIB, &lane);
    sleep(&pool, Contents::Save).unwrap();
    let kept = rig.take(200 * MIB, &lane);
    pool.wake().unwrap();
    assert_eq!(rig.host_part(&sleeper), 44 * MIB);
    let (graph, output): (_, Block) = rig.graph_of(&lane, || rig.take(20 * MIB, &lane));
    launch(&graph);
    assert_eq!(rig.host_part(&output), 20 * MIB);
    [sleeper, kept, output].into_iter().for_each(|block| rig.give(block, &lane));
}

#[test]
fn the_setting_is_refused_where_it_cannot_work() {
    let usual = SimConfig::default();
    for (device, backend, cause) in [
        (usual.driver_version(12010), Backend::Vmm, "CUDA 12.2, and this one is for 12.1"),
        (usual.integrated(true), Backend::Vmm, "the host's already"),
        (usual, Backend::Fallback, "on its fallback"),
    ] {
        let builder = Allocator::builder().backend(backend).simulated(&SimDriver::new(device));
        let early = builder.clone().overflow(GIB).build().unwrap_err();
        let late = builder.build().unwrap().configure("overflow:1GiB").unwrap_err();
        for text in [early, late].map(|it| it.to_string()) {
            assert!(text.contains("`overflow` can't be used") && text.contains(cause), "{text}");
        }
    }
}

#[test]
fn a_driver_that_refuses_its_last_bytes_still_gives_the_rest() {
    let rig =
        Rig::new(SimConfig::default().device_bytes(GIB), Allocator::builder().overflow(24 * MIB));
    // It comes once the device has been asked for all that it calls free.
    let sim = rig.sim.clone();
    rig.sim
        .before_next("cuMemMap", move || sim.inject(Fault::new(Calls::MAP, OUT_OF_MEMORY).once()));
    assert_eq!(rig.host_part(&rig.take(GIB + 8 * MIB, &rig.lane())), 24 * MIB);
}

#[test]
fn a_request_far_past_the_host_is_refused_with_no_plan() {
    let rig =
        Rig::new(SimConfig::default().host_bytes(GIB), Allocator::builder().overflow(usize::MAX));
    rig.refused(1 << 50, &rig.lane());
    assert_eq!(rig.stats().address_bytes.peak, 0);
}
