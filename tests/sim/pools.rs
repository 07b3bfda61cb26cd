//! Named pools: their flags, limits and statistics, and what they share with the rest.

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Contents, Error, Pool, Rdma};

use crate::rig::*;
use crate::watcher::Watcher;

fn held_by(pool: &Pool) -> usize {
    pool.stats().reserved_bytes.current
}

fn cycle_in(rig: &Rig, pool: &Pool, bytes: usize, lane: &Lane) -> u64 {
    let block = rig.take_in(pool, bytes, lane);
    let address = block.address();
    rig.give(block, lane);
    address
}

#[test]
fn sixty_gib_freed_in_a_pool_leave_room_for_seventy_anywhere() {
    for (backend, is_exportable) in
        [(Backend::Vmm, false), (Backend::Vmm, true), (Backend::Fallback, false)]
    {
        let rig = Rig::on(backend);
        let [lane, other] = [0; 2].map(|_| rig.lane());
        let [pool, second] =
            ["a", "b"].map(|it| rig.pool(it).exportable(is_exportable).build().unwrap());
        cycle_in(&rig, &pool, 60 * GIB, &lane);
        cycle_in(&rig, &pool, 70 * GIB, &lane);
        cycle_in(&rig, &second, 70 * GIB, &other);
        rig.cycle(70 * GIB, &lane);
        cycle_in(&rig, &pool, 70 * GIB, &lane);
    }
}

#[test]
fn idle_chunks_pass_between_pools_before_the_allocator_grows() {
    for is_exportable in [false, true] {
        let rig = Rig::on(Backend::Vmm);
        let (lane, pool) = (rig.lane(), rig.pool("a").exportable(is_exportable).build().unwrap());
        for _ in 0..2 {
            rig.cycle(8 * GIB, &lane);
            lane.queue.finish();
            cycle_in(&rig, &pool, 8 * GIB, &lane);
            lane.queue.finish();
        }
        assert!(rig.peak() < 8 * GIB + 300 * MIB, "{}", rig.peak());
        assert_eq!(rig.stats().chunks.moved == 0, is_exportable);
    }
}

#[test]
fn chunks_that_cannot_move_pass_on_even_if_their_stream_is_never_idle() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, terms) = (rig.lane(), rig.pool("a").exportable(true));
    let lag = || lane.queue.advance(lane.queue.queued() - 1);
    for _ in 0..20 {
        cycle_in(&rig, &terms.clone().build().unwrap(), GIB, &lane);
        lag();
    }
    assert!(rig.peak() <= 3 * GIB);

    let pool = terms.build().unwrap();
    cycle_in(&rig, &pool, 30 * GIB, &lane);
    let _blocks = [0; 30].map(|_| (rig.take(GIB, &lane), lag()));
    assert!(rig.peak() <= 33 * GIB);
}

#[test]
fn a_pool_waits_for_no_stream_that_has_nothing_of_its_own() {
    let rig = Rig::on(Backend::Vmm);
    let ([lane, holder, bystander], pool) =
        ([0; 3].map(|_| rig.lane()), rig.pool("a").limit(GIB).build().unwrap());
    rig.cycle(2 * GIB, &bystander);
    cycle_in(&rig, &pool, GIB, &holder);
    cycle_in(&rig, &pool, GIB, &lane);
    assert_eq!((pool.trim().unwrap(), bystander.queue.queued()), (GIB, 2));
}

#[test]
fn no_passing_fault_costs_a_pool_its_flags() {
    for (spared, code) in (0..60).zip([UNKNOWN, OUT_OF_MEMORY].into_iter().cycle()) {
        let rig = Rig::new(SimConfig::default().handle_types(true, true), Allocator::builder());
        let (lane, pool) =
            (rig.lane(), rig.pool("a").exportable(true).rdma(Rdma::Preferred).build().unwrap());
        rig.sim.inject(Fault::new(Calls::all(), code).after(spared).once());
        let _ = pool.allocate(16 * MIB, &lane.stream);
        rig.sim.clear_faults();
        let _block = rig.take_in(&pool, 16 * MIB, &lane);
        assert_eq!([rig.sim.ledger().rdma_bytes, rig.sim.ledger().fabric_bytes], [rig.held(); 2]);
    }
}

#[test]
fn a_pool_reuses_its_frees_with_no_driver_call_and_in_stream_order() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let ([lane, other], pool) = ([0; 2].map(|_| rig.lane()), rig.pool("a").build().unwrap());
        let first = cycle_in(&rig, &pool, GIB, &lane);
        assert_eq!(rig.without_driver_calls(|| cycle_in(&rig, &pool, GIB, &lane)), first);
        let beside = rig.take_in(&pool, GIB, &other);
        assert_ne!(beside.address(), first);
        lane.queue.finish();
        assert_eq!(rig.take_in(&pool, GIB, &other).address(), first);
    }
}

#[test]
fn a_pool_that_is_kept_in_place_gives_way_only_to_its_own_trim() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, pool) = (rig.lane(), rig.pool("a").keep_in_place(true).build().unwrap());
        let address = cycle_in(&rig, &pool, 60 * GIB, &lane);
        let mappings = rig.sim.mappings();
        assert_eq!((rig.refused(30 * GIB, &lane).kept_free, rig.trim().unwrap()), (60 * GIB, 0));
        assert_eq!((rig.sim.mappings(), rig.stats().breakdown.kept_free), (mappings, 60 * GIB));
        assert_eq!(cycle_in(&rig, &pool, 60 * GIB, &lane), address);
        assert_eq!((pool.trim().unwrap(), rig.held()), (60 * GIB, 0));

        cycle_in(&rig, &pool, 60 * GIB, &lane);
        drop(pool);
        rig.cycle(70 * GIB, &lane);
    }
}

#[test]
fn a_pools_limit_is_kept_named_and_no_burden_on_the_others() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, pool) = (rig.lane(), rig.pool("cache").limit(GIB).build().unwrap());
        cycle_in(&rig, &pool, 512 * MIB, &lane);
        let live = rig.take_in(&pool, 768 * MIB, &lane);
        rig.cycle(4 * GIB, &lane);
        let small = rig.take_in(&pool, KIB, &lane);
        for bytes in [255 * MIB, 2 * GIB] {
            let refusal =
                pool.allocate_aligned(bytes, 2 * MIB, &lane.stream).unwrap_err().to_string();
            let held = held_by(&pool) / MIB;
            let figures =
                format!("The pool \"cache\" holds {held}.00 MiB of its limit of 1.00 GiB");
            assert!(refusal.contains(&figures), "{refusal}");
        }
        assert!(pool.stats().reserved_bytes.peak <= GIB && rig.held() > 4 * GIB);
        [live, small].into_iter().for_each(|block| rig.give(block, &lane));
        cycle_in(&rig, &pool, GIB, &lane);
    }
}

#[test]
fn a_pool_counts_its_own_blocks_and_follows_the_resets() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let _blocks = [rig.take(MIB, &lane), rig.take_in(&pool, 1000, &lane)];
    cycle_in(&rig, &pool, 8 * MIB, &lane);
    let figures = |keys: [&str; 4]| keys.map(|key| pool.stats().flat()[key] as usize);
    let now = [
        "allocation.current",
        "allocated_bytes.current",
        "requested_bytes.current",
        "reserved_bytes.current",
    ];
    assert_eq!(figures(now), [1, 1024, 1000, 10 * MIB]);
    let past =
        ["allocation.peak", "allocation.allocated", "allocation.freed", "requested_bytes.peak"];
    assert_eq!(figures(past), [2, 2, 1, 8 * MIB + 1000]);
    rig.reset_peak_stats();
    rig.reset_accumulated_stats();
    assert_eq!(figures(past), [1, 0, 0, 1000]);
    assert_eq!(rig.stats().allocation.all.current, 2);
}

#[test]
fn blocks_outlive_their_pool_and_no_other_block_enters_a_chunk_that_was_exportable() {
    for is_exportable in [false, true] {
        let rig = Rig::on(Backend::Vmm);
        let (lane, pool) = (rig.lane(), rig.pool("a").exportable(is_exportable).build().unwrap());
        let block = rig.take_in(&pool, KIB, &lane);
        drop(pool);
        assert_eq!(
            rig.cycle(KIB, &lane).abs_diff(block.address()) >= 2 * MIB as u64,
            is_exportable
        );
        rig.give(block, &lane);
        rig.trim().unwrap();
        assert_eq!((rig.held(), rig.sim.ledger().reservations), (0, 0));
    }
}

#[test]
fn the_end_of_a_fallback_pool_that_only_preferred_a_flag_waits_for_nothing() {
    let rig = Rig::on(Backend::Fallback);
    let (lane, pool) = (rig.lane(), rig.pool("a").rdma(Rdma::Preferred).build().unwrap());
    let address = cycle_in(&rig, &pool, GIB, &lane);
    drop(pool);
    assert_eq!(rig.without_driver_calls(|| rig.cycle(GIB, &lane)), address);
}

#[test]
fn a_graph_in_a_named_pool_keeps_its_memory_from_the_pools_other_blocks() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, [pool, other]) =
            (rig.lane(), ["a", "b"].map(|it| rig.pool(it).build().unwrap()));
        let work = || {
            assert!(matches!(other.allocate(KIB, &lane.stream), Err(Error::Capture(_))));
            assert!(matches!(pool.capture(&rig.lane().stream, || Ok(())), Err(Error::Capture(_))));
            rig.cycle(GIB, &lane);
            Ok::<_, Error>(cycle_in(&rig, &pool, GIB, &lane))
        };
        let (graph, temporary) = pool.capture(&lane.stream, work).unwrap();
        assert_eq!((graph.pool().name(), held_by(&pool), pool.trim().unwrap()), ("a", GIB, 0));
        let sentinel = rig.take_in(&pool, GIB, &lane);
        launch(&graph);
        lane.queue.check(sentinel.address(), GIB, sentinel.address());

        drop(graph);
        lane.queue.finish();
        assert_eq!(cycle_in(&rig, &pool, GIB, &lane), temporary);
    }
}

#[test]
fn a_pools_observer_hears_of_its_memory_alone() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, pool, watcher) =
            (rig.lane(), rig.pool("a").build().unwrap(), Watcher::new(&rig.sim));
        let _before = [rig.take(MIB, &lane), rig.take_in(&pool, MIB, &lane)];
        let registration = pool.observe(watcher.clone());
        let heard =
            || watcher.picture().iter().map(|it| (it.end - it.start) as usize).sum::<usize>();
        rig.cycle(GIB, &lane);
        lane.queue.finish();
        assert_eq!(heard(), 2 * MIB);
        cycle_in(&rig, &pool, GIB, &lane);
        assert_eq!(heard(), GIB + 2 * MIB);
        rig.trim().unwrap();
        assert_eq!(heard(), 2 * MIB);
        registration.check().unwrap();
    }
}

#[test]
fn a_preferred_rdma_flag_is_dropped_when_access_cannot_be_set_and_a_required_one_is_not() {
    for spared in [0, 5, 200] {
        let rig = Rig::on(Backend::Vmm);
        let [preferred, required] =
            [Rdma::Preferred, Rdma::Required].map(|it| rig.pool("a").rdma(it).build().unwrap());
        let lane = rig.lane();
        rig.sim.inject(Fault::new(Calls::RDMA_ACCESS, 1).after(spared));
        let (gap, first) =
            (rig.take_in(&preferred, GIB, &lane), rig.take_in(&preferred, 8 * MIB, &lane));
        assert_eq!(rig.sim.ledger().rdma_bytes, if spared == 200 { GIB + 8 * MIB } else { 0 });
        rig.give(gap, &lane);
        let second = rig.take_in(&preferred, 2 * GIB, &lane);
        assert!(!preferred.is_rdma_capable());

        let refusal = required.allocate(4 * GIB, &lane.stream).unwrap_err();
        assert!(refusal.to_string().starts_with("cuMemSetAccess failed"));
        assert!(required.is_rdma_capable() && held_by(&required) == 0);
        rig.sim.clear_faults();
        let before = rig.sim.ledger().rdma_bytes;
        let third = rig.take_in(&required, GIB, &lane);
        assert!(rig.sim.ledger().rdma_bytes >= before.max(GIB));
        [first, second, third].into_iter().for_each(|block| rig.give(block, &lane));
    }
}

#[test]
fn fabric_handles_are_asked_for_where_the_device_has_them_and_allows_them() {
    for (has, allows) in [(false, true), (true, false), (true, true)] {
        let rig = Rig::new(SimConfig::default().handle_types(true, has), Allocator::builder());
        if !allows {
            rig.sim.inject(Fault::new(Calls::FABRIC_CREATE, 800));
        }
        let pool = rig.pool("a").exportable(true).rdma(Rdma::Preferred).build().unwrap();
        let _export = rig.export(&rig.take_in(&pool, GIB, &rig.lane())).unwrap();
        let ledger = rig.sim.ledger();
        assert_eq!(
            (ledger.fabric_bytes, ledger.rdma_bytes),
            (if has && allows { GIB } else { 0 }, GIB)
        );
    }
}

#[test]
fn what_the_backend_or_the_device_cannot_do_is_named() {
    let refusal = |outcome: cuvmm::Result<Pool>| outcome.unwrap_err().to_string();
    let rig =
        Rig::new(SimConfig::default().handle_types(false, false).rdma(false), Allocator::builder());
    assert_eq!(
        refusal(rig.pool("a").exportable(true).build()),
        "device 0 doesn't support an exportable pool"
    );
    assert!(refusal(rig.pool("a").rdma(Rdma::Required).build()).ends_with("an RDMA-capable pool"));
    assert!(!rig.pool("a").rdma(Rdma::Preferred).build().unwrap().is_rdma_capable());
    for name in ["", &"é".repeat(200)] {
        assert!(refusal(rig.pool(name).build()).ends_with("needs a name of 1 to 256 bytes"));
    }

    let rig = Rig::new(SimConfig::default().driver_version(10010), Allocator::builder());
    let (lane, pool) = (rig.lane(), rig.pool("a").rdma(Rdma::Preferred).build().unwrap());
    let block = rig.take_in(&pool, MIB, &lane);
    let description = format!("cuvmm-export 1 device=0 offset=0 len=1 chunks={}", 2 * MIB);
    let refusals = [
        rig.pool("a").exportable(true).build().map(drop),
        rig.pool("a").rdma(Rdma::Required).build().map(drop),
        sleep(&pool, Contents::Save),
        rig.export(&block).map(drop),
        rig.import(&description, &[], &lane.stream).map(drop),
    ];
    for refusal in refusals {
        assert!(
            refusal.unwrap_err().to_string().ends_with("fallback: driver 10.1 is older than 10.2")
        );
    }
    rig.give(block, &lane);
}

#[test]
fn a_pool_at_its_limit_waits_for_its_own_pending_blocks_and_graphs_alone() {
    let rig = Rig::on(Backend::Vmm);
    let ([home, user, stranger], pool) =
        ([0; 3].map(|_| rig.lane()), rig.pool("a").limit(64 * MIB).build().unwrap());
    let (foreign, own) = (rig.take(MIB, &stranger), rig.take_in(&pool, 64 * MIB, &home));
    rig.share(&own, &home, &user);
    rig.record_stream(&foreign, &rig.lane().stream).unwrap();
    [foreign, own].into_iter().for_each(|block| rig.free(block).unwrap());
    cycle_in(&rig, &pool, 64 * MIB, &home);

    let work = || Ok::<_, Error>(rig.cycle(64 * MIB, &user));
    home.queue.finish();
    launch(&pool.capture(&user.stream, work).unwrap().0);
    cycle_in(&rig, &pool, 64 * MIB, &home);
    assert!(stranger.queue.queued() > 0);
}

#[test]
fn a_pools_trim_leaves_the_other_pools_their_memory() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let blocks = [rig.take(64 * MIB, &lane), rig.take_in(&pool, 32 * MIB, &lane)];
    blocks.into_iter().for_each(|block| rig.give(block, &lane));
    assert_eq!((pool.trim().unwrap(), rig.held()), (32 * MIB, 64 * MIB));
}

#[test]
fn a_pools_observer_hears_of_a_segment_that_the_pool_takes_over() {
    let rig = Rig::on(Backend::Fallback);
    let (lane, pool, watcher) =
        (rig.lane(), rig.pool("a").build().unwrap(), Watcher::new(&rig.sim));
    let (_registration, address) = (pool.observe(watcher.clone()), rig.cycle(64 * MIB, &lane));
    lane.queue.finish();
    let other = rig.lane();
    assert_eq!(rig.take_in(&pool, 40 * MIB, &other).address(), address);
    assert_eq!(watcher.picture(), rig.sim.mappings());
}
