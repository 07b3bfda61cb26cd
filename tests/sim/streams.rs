//! Who may reuse what when.

use std::thread;

use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Block, Buffer, Error, Graph, Stream, StreamAllocator};

use crate::rig::*;

#[test]
fn a_freed_block_is_reused_at_once_on_its_own_stream() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let address = rig.cycle(GIB, &lane);
        let second_handle =
            Lane { stream: rig.stream(&lane.queue).unwrap(), queue: lane.queue.clone() };
        assert_eq!(rig.without_driver_calls(|| rig.cycle(GIB, &second_handle)), address);
    }
}

#[test]
fn a_stream_that_has_finished_passes_its_memory_on() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (a, b) = (rig.lane(), rig.lane());
        let address = rig.cycle(8 * GIB, &a);
        a.queue.finish();
        assert_eq!((rig.cycle(8 * GIB, &b), rig.peak()), (address, 8 * GIB));
    }
}

#[test]
fn a_busy_stream_passes_on_just_what_is_behind_a_fence_that_has_passed() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (a, b) = (rig.lane(), rig.lane());
        let (early, late) = (rig.take(GIB, &a), rig.take(GIB, &a));
        let addresses = [early.address(), late.address()];
        rig.give(early, &a);
        assert!(!addresses.contains(&rig.take(GIB, &b).address()));

        a.queue.finish();
        rig.give(late, &a);
        assert_eq!(rig.take(GIB, &b).address(), addresses[0]);
        assert_ne!(rig.take(GIB, &b).address(), addresses[1]);
        assert_eq!((a.queue.queued(), rig.sim.ledger().waits), (1, 0));
    }
}

#[test]
fn using_a_corner_of_idle_memory_leaves_the_rest_idle() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let [a, b, c] = [0; 3].map(|_| rig.lane());
        rig.cycle(GIB, &a);
        a.queue.finish();
        rig.cycle(256 * MIB, &b);
        rig.cycle(768 * MIB, &c);
        assert_eq!(rig.peak(), GIB);
    }
}

#[test]
fn a_cached_and_an_idle_neighbour_serve_one_request() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (a, b) = (rig.lane(), rig.lane());
        let address = rig.cycle(GIB, &a);
        a.queue.finish();
        rig.cycle(100 * MIB, &b);
        assert_eq!(rig.without_driver_calls(|| rig.cycle(GIB, &b)), address);
    }
}

#[test]
fn a_new_stream_with_an_old_handle_gets_nothing_that_the_old_work_uses() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let address = rig.cycle(GIB, &rig.lane());
        let lane = rig.lane();
        assert_ne!(rig.take(GIB, &lane).address(), address);
        rig.sim.finish_all();
        assert_eq!(rig.take(GIB, &lane).address(), address);
    }
}

#[test]
fn a_block_keeps_its_stream_alive() {
    let rig = Rig::on(Backend::Vmm);
    let block = rig.take(GIB, &rig.lane());
    let (address, lane) = (block.address(), rig.lane());
    rig.free(block).unwrap();
    assert_ne!(rig.take(GIB, &lane).address(), address);
}

#[test]
fn streams_that_come_and_go_leave_nothing_behind() {
    let rig = Rig::on(Backend::Vmm);
    for _ in 0..200 {
        rig.cycle(512, &rig.lane());
        assert_eq!((rig.sim.ledger().events, rig.held()), (PROBE + 1, 2 * MIB));
        rig.sim.finish_all();
    }
}

#[test]
fn a_stalled_stream_collects_only_a_few_fences() {
    let rig = Rig::on(Backend::Vmm);
    let (stalled, other) = (rig.lane(), rig.lane());
    for _ in 0..100 {
        rig.cycle(512, &stalled);
        let _grown = rig.take(16 * MIB, &other);
    }
    assert_eq!(rig.sim.ledger().events, PROBE + 8);
}

#[test]
fn streams_from_elsewhere_are_refused() {
    let rig = Rig::new(SimConfig::default().devices(2), Allocator::builder());
    let foreign = [rig.sim.stream(1), rig.sim.default_stream(1), SimDriver::default().stream(0)];
    for queue in foreign {
        assert!(matches!(rig.stream(&queue.unwrap()), Err(Error::InvalidStream(_))));
    }
    let other = Rig::on(Backend::Vmm);
    assert!(matches!(rig.allocate(8, &other.default_stream()), Err(Error::InvalidStream(_))));
}

#[test]
fn a_thread_that_waits_for_the_gpu_holds_up_no_other() {
    const STREAMS: usize = 100;
    for is_trim in [false, true] {
        let rig = Rig::with(Allocator::builder().limit(STREAMS * 16 * MIB + 2 * MIB));
        let [waiting, working] = [0; 2].map(|_| rig.lane());
        let _keeps_its_chunk = rig.take(512, &working);
        let busy = [0; STREAMS].map(|_| rig.lane());
        let blocks = busy.each_ref().map(|lane| rig.take(16 * MIB, lane));
        blocks.into_iter().zip(&busy).for_each(|(block, lane)| rig.give(block, lane));
        let stalled = &busy[STREAMS - 1].queue;
        stalled.pause();
        thread::scope(|scope| {
            let waiter = scope.spawn(|| match is_trim {
                true => rig.trim().unwrap(),
                false => rig.take(STREAMS * 16 * MIB, &waiting).len(),
            });
            while rig.sim.ledger().waits < STREAMS as u64 && !waiter.is_finished() {
                thread::yield_now();
            }
            rig.cycle(512, &working);
            assert!(!waiter.is_finished());
            stalled.resume();
            assert_eq!(waiter.join().unwrap(), STREAMS * 16 * MIB);
        });
    }
}

#[test]
fn each_thread_has_its_own_per_thread_stream() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.thread_lane();
        let address = rig.cycle(GIB, &lane);
        elsewhere(|| {
            assert!(matches!(rig.try_take(GIB, &lane), Err(Error::InvalidStream(_))));
            assert_ne!(rig.cycle(GIB, &rig.thread_lane()), address);
        });
        assert_eq!(rig.cycle(GIB, &lane), address);
        rig.sim.finish_all();
        elsewhere(|| rig.cycle(2 * GIB - 2 * MIB, &rig.thread_lane()));
        assert_eq!(rig.sim.ledger().waits, 0);
        assert!(backend == Backend::Fallback || rig.peak() == 2 * GIB);
    }
}

#[test]
fn a_block_of_a_per_thread_stream_can_be_freed_on_any_thread() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(GIB));
        let lane = rig.thread_lane();
        let own = rig.take(GIB, &lane);
        let orphan = elsewhere(|| {
            rig.free(own).unwrap();
            rig.take(GIB, &rig.thread_lane())
        });
        rig.free(orphan).unwrap();
        rig.cycle(GIB, &rig.lane());
        assert_eq!(rig.sim.ledger().waits, 2);
    }
}

#[test]
fn a_trim_waits_for_its_own_device_alone() {
    for backend in BACKENDS {
        let rig = Rig::new(
            SimConfig::default().devices(2),
            Allocator::builder().backend(backend).device(1),
        );
        let first = Allocator::builder().simulated(&rig.sim).build().unwrap();
        let (lane, bystander) = (rig.lane(), rig.sim.default_stream(0).unwrap());
        let block = first.allocate(MIB, &first.default_stream()).unwrap();
        bystander.write(block.address(), MIB, 1);
        rig.cycle(GIB, &lane);

        rig.sim
            .with_context(0, || {
                assert_eq!(rig.trim().unwrap(), GIB);
                assert_eq!(rig.sim.current_context(), Some(0));
            })
            .unwrap();
        assert_eq!((lane.queue.queued(), bystander.queued()), (0, 1));
    }
}

#[test]
fn threads_share_a_tight_limit_and_never_each_others_bytes() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(640 * MIB));
        let work = |seed| {
            let (lane, mut random) = (rig.lane(), fastrand::Rng::with_seed(seed));
            for _ in 0..500 {
                let blocks = [MIB, 64 * MIB].map(|most| rig.take(random.usize(1..most), &lane));
                lane.queue.advance(random.usize(..8));
                blocks.into_iter().for_each(|block| rig.give(block, &lane));
            }
        };
        thread::scope(|scope| (0..8).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        assert_eq!(rig.stats().allocated_bytes.all.current, 0);
        assert!(rig.peak() <= 640 * MIB);
    }
}

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    const fn moves_between_threads<T: Send + 'static>() {}
    crosses_threads::<(Allocator, Stream, Block, Error, StreamAllocator, Buffer<f32>)>();
    moves_between_threads::<Graph>();
};
