//! At the limit, and on a full device.

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend};

use crate::rig::*;

fn device_of(bytes: usize, backend: Backend) -> Rig {
    Rig::new(SimConfig::default().device_bytes(bytes), Allocator::builder().backend(backend))
}

#[test]
fn small_survivors_do_not_block_a_large_request() {
    for backend in BACKENDS {
        let rig = device_of(16 * GIB, backend);
        let lane = rig.lane();
        rig.cycle(11 * GIB, &lane);
        let _survivors: Vec<_> = (0..1000).map(|_| rig.take(512 * KIB, &lane)).collect();
        assert_eq!(rig.take(11 * GIB, &lane).len(), 11 * GIB);
    }
}

#[test]
fn survivors_in_a_freed_range_do_not_block_a_large_request() {
    let rig = device_of(16 * GIB, Backend::Vmm);
    let lane = rig.lane();
    let address = rig.cycle(11 * GIB, &lane);
    let survivors: Vec<_> = (0..100).map(|_| rig.take(5 * MIB, &lane)).collect();
    assert_eq!(survivors[0].address(), address);
    assert_eq!(rig.take(11 * GIB, &lane).len(), 11 * GIB);
}

#[test]
fn cached_memory_makes_way_under_a_limit() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(GIB));
        let lane = rig.lane();
        rig.cycle(512 * MIB, &lane);
        rig.cycle(768 * MIB, &lane);
        rig.cycle(GIB, &lane);
        assert_eq!(rig.refused(GIB + 1, &lane).limit, Some(GIB));
        assert_eq!(rig.peak(), GIB);
    }
}

#[test]
fn the_last_bytes_come_in_smaller_pieces() {
    for backend in BACKENDS {
        let settings = Allocator::builder().backend(backend).chunk_size(64 * MIB);
        let rig = Rig::with(settings.limit(70 * MIB));
        let lane = rig.lane();
        let _blocks = [64 * MIB, 4 * MIB, MIB, MIB].map(|bytes| rig.take(bytes, &lane));
        assert_eq!(rig.held(), 70 * MIB);
    }
}

#[test]
fn a_small_block_takes_room_in_a_large_chunk_rather_than_fail() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(4 * MIB));
        let lane = rig.lane();
        let _blocks = [3 * MIB, MIB].map(|bytes| rig.take(bytes, &lane));
        assert_eq!(rig.stats().allocated_bytes.all.current, 4 * MIB);
    }
}

#[test]
fn a_full_device_waits_for_the_stream_with_the_most_to_give_and_no_other() {
    let rig = device_of(GIB, Backend::Vmm);
    let [a, b, c] = [0; 3].map(|_| rig.lane());
    rig.cycle(124 * MIB, &a);
    rig.cycle(900 * MIB, &b);
    let _block = rig.take(800 * MIB, &c);
    assert_eq!([a.queue.queued(), b.queue.queued()], [2, 0]);
}

#[test]
fn a_limit_below_one_granule_is_kept() {
    let rig = Rig::with(Allocator::builder().limit(MIB));
    assert_eq!(rig.refused(512, &rig.lane()).held, 0);
    assert_eq!(rig.peak(), 0);
}

#[test]
fn out_of_memory_says_where_the_memory_is() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    let (a, b) = (rig.lane(), rig.lane());
    let _live = rig.take(512 * MIB, &a);
    let (cached, pending) = (rig.take(64 * MIB, &a), rig.take(128 * MIB, &b));
    rig.give(cached, &a);
    rig.give(pending, &b);
    let cuvmm::OutOfMemory { live, cached, pending, kept_free, held, limit, .. } =
        rig.refused(768 * MIB, &a);
    assert_eq!([live, cached, pending, kept_free, held].map(|it| it / MIB), [512, 64, 128, 0, 704]);
    assert_eq!(limit, Some(GIB));
    assert_eq!(rig.sim.ledger().waits, 0, "waiting could not have helped");
}

#[test]
fn memory_that_others_hold_is_waited_out_with_no_harm() {
    for backend in BACKENDS {
        let rig = device_of(GIB, backend);
        let lane = rig.lane();
        let neighbour = Allocator::builder().simulated(&rig.sim).build().unwrap();
        let _theirs = neighbour.allocate(600 * MIB, &neighbour.default_stream()).unwrap();
        let mine = rig.take(100 * MIB, &lane);

        let figures = rig.refused(400 * MIB, &lane);
        assert_eq!((figures.held, figures.device_free), (100 * MIB, Some(324 * MIB)));
        rig.cycle(324 * MIB, &lane);
        drop(neighbour);
        rig.cycle(900 * MIB, &lane);
        rig.give(mine, &lane);
    }
}

#[test]
fn a_driver_that_runs_out_early_is_given_the_cache_back() {
    for (backend, call) in [(Backend::Vmm, Calls::CREATE), (Backend::Fallback, Calls::ALLOC)] {
        let rig = Rig::on(backend);
        let (a, b) = (rig.lane(), rig.lane());
        rig.cycle(64 * MIB, &a);
        a.queue.finish();
        rig.sim.inject(Fault::new(call, OUT_OF_MEMORY).once());
        let _block = rig.take(256 * MIB, &b);
        assert_eq!(rig.held(), 256 * MIB);
    }
}

#[test]
fn slack_leaves_the_last_of_the_device_to_the_driver() {
    let device = SimConfig::default().device_bytes(GIB);
    let rig = Rig::new(device, Allocator::builder().chunk_size(2 * MIB));
    let lane = rig.lane();
    let [low, _wall, high] = [10, 980, 10].map(|mib| rig.take(mib * MIB, &lane));
    [low, high].into_iter().for_each(|block| rig.give(block, &lane));
    // Both would be within the slack.
    let _longer = [18, 10].map(|mib| rig.take(mib * MIB, &lane));
    assert_eq!(rig.peak(), GIB - 16 * MIB);
}

#[test]
fn a_request_that_cannot_fit_takes_nothing_from_others_on_the_way() {
    let rig = device_of(8 * GIB, Backend::Vmm);
    let neighbour = Allocator::builder().simulated(&rig.sim).build().unwrap();
    let _theirs = neighbour.allocate(4 * GIB, &neighbour.default_stream()).unwrap();
    rig.refused(5 * GIB, &rig.lane());
    assert_eq!(rig.peak(), 4 * GIB);
}

#[test]
fn an_integrated_device_is_asked_for_more_than_it_calls_free() {
    for backend in BACKENDS {
        let device = SimConfig::default().device_bytes(GIB).integrated(true);
        let rig = Rig::new(device, Allocator::builder().backend(backend));
        assert_eq!(rig.take(GIB, &rig.lane()).len(), GIB);
    }
}

#[test]
fn the_last_resort_finds_a_site_beside_any_free_block() {
    const GAPS: usize = 40;
    let rig = Rig::with(Allocator::builder().limit((GAPS * 4 + 14) * MIB));
    let lane = rig.lane();
    let (first, _wall) = (rig.take(4 * MIB, &lane), rig.take(2 * MIB, &lane));
    let gaps = [0; GAPS].map(|_| (rig.take(1792 * KIB, &lane), rig.take(2304 * KIB, &lane)).0);
    let last = rig.take(2560 * KIB, &lane);
    rig.give(first, &lane);
    lane.queue.finish();
    let _leaves_a_hole = rig.take(6 * MIB, &lane);
    gaps.into_iter().for_each(|gap| rig.give(gap, &lane));
    // One granule is left, and only the smallest free block of all is next to a hole.
    assert!(rig.take(3584 * KIB, &lane).address() > last.address());
}

#[test]
fn the_last_resort_extends_the_other_pool() {
    let rig = Rig::with(Allocator::builder().limit(4 * MIB));
    let lane = rig.lane();
    let small = rig.take(512, &lane);
    assert_eq!(rig.take(3 * MIB, &lane).address(), small.address() + 512);
}
