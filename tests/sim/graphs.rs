//! Captures and their graphs.

use std::panic::{self, AssertUnwindSafe};
use std::thread;

use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Backend, Error, Result};

use crate::moves::fragment;
use crate::rig::*;

/// Has the allocator grow, move, wait and release, on a stream of its own.
fn disturb(rig: &Rig, lane: &Lane) {
    let walls = fragment(rig, lane);
    rig.cycle(GIB, lane);
    rig.cycle(GIB, &rig.lane());
    walls.into_iter().for_each(|wall| rig.give(wall, lane));
    rig.trim().unwrap();
}

#[test]
fn a_graphs_memory_is_nobody_elses() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        rig.cycle(100 * MIB, &lane);
        let (graph, output) = rig.graph_of(&lane, || {
            let temporaries = [512, MIB, 300 * MIB].map(|bytes| rig.take(bytes, &lane));
            temporaries.into_iter().for_each(|block| rig.give(block, &lane));
            rig.cycle(500 * MIB, &lane);
            rig.take(64 * MIB, &lane)
        });
        let pool = rig.stats().kept_bytes.current;
        assert!(backend == Backend::Fallback || (502 * MIB..=510 * MIB).contains(&pool));

        let sentinels = [512, MIB, 64 * MIB, 300 * MIB].map(|bytes| rig.take(bytes, &lane));
        disturb(&rig, &lane);
        launch(&graph);
        sentinels.into_iter().for_each(|block| rig.give(block, &lane));
        lane.queue.check(output.address(), output.len(), output.address());
        assert_eq!(rig.stats().kept_bytes.current, pool);

        drop(graph);
        disturb(&rig, &lane);
        assert_eq!(rig.stats().kept_bytes.current, 0);
        rig.give(output, &lane);
        rig.trim().unwrap();
        assert_eq!((rig.held(), rig.sim.ledger().reservations), (0, 0));
    }
}

#[test]
fn a_pool_takes_cached_memory_rather_than_growing_and_gives_it_back() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        for _ in 0..100 {
            rig.cycle(GIB, &lane);
            launch(&rig.graph_of(&lane, || rig.cycle(GIB, &lane)).0);
            lane.queue.finish();
        }
        assert_eq!(rig.peak(), GIB);
        assert!(rig.sim.ledger().reservations <= 3);
    }
}

#[test]
fn an_output_that_is_freed_stays_the_graphs() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(GIB));
        let lane = rig.lane();
        let (graph, output) = rig.graph_of(&lane, || rig.take(GIB, &lane));
        rig.free(output).unwrap();
        let figures = rig.refused(MIB, &lane);
        assert_eq!((figures.kept_free, figures.cached, figures.live), (GIB, 0, 0));
        launch(&graph);
        drop(graph);
        rig.cycle(GIB, &rig.lane());
    }
}

#[test]
fn an_older_block_that_the_capture_frees_or_records_is_kept_for_the_graph() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, other) = (rig.lane(), rig.lane());
        let (freed, recorded) = (rig.take(GIB, &lane), rig.take(GIB, &other));
        other.queue.finish();
        let (graph, ()) = rig.graph_of(&lane, || {
            rig.give(freed, &lane);
            rig.record_stream(&recorded, &lane.stream).unwrap();
            lane.queue.check(recorded.address(), GIB, recorded.address());
        });
        rig.give(recorded, &other);
        disturb(&rig, &lane);
        assert_eq!(rig.held(), 2 * GIB);
        launch(&graph);
        drop(graph);
        disturb(&rig, &other);
        assert_eq!(rig.held(), 0);
    }
}

#[test]
fn a_block_that_was_recorded_before_the_capture_is_kept_for_the_graph() {
    for is_freed_inside in [false, true] {
        let rig = Rig::on(Backend::Vmm);
        let (lane, home) = (rig.lane(), rig.lane());
        let block = rig.take(GIB, &home);
        let address = block.address();
        rig.share(&block, &home, &lane);
        let mut block = Some(block);
        let (graph, _) = rig.graph_of(&lane, || {
            lane.queue.check(address, GIB, address);
            block.take_if(|_| is_freed_inside).map(|block| rig.free(block).unwrap())
        });
        block.into_iter().for_each(|block| rig.free(block).unwrap());
        rig.trim().unwrap();
        assert_eq!(rig.held(), GIB);
        launch(&graph);
    }
}

#[test]
fn a_later_graph_does_not_reuse_an_output_that_a_forks_real_work_still_reads() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, fork) = (rig.lane(), rig.lane());
    let on_fork = |work: &mut dyn FnMut()| {
        fork.queue.wait_for(&lane.queue);
        work();
        lane.queue.wait_for(&fork.queue);
        Ok::<_, Error>(())
    };
    let mut output = None;
    let make = || on_fork(&mut || output = Some(rig.take(GIB, &fork)));
    let (first, ()) = rig.capture(&lane.stream, make).unwrap();
    let address = output.as_ref().unwrap().address();
    launch(&first);
    fork.queue.wait_for(&lane.queue);
    fork.queue.check(address, GIB, address);

    let mut reuse = || {
        rig.free(output.take().unwrap()).unwrap();
        assert_ne!(rig.cycle(GIB, &fork), address);
    };
    launch(&first.capture_in_same_pool(|| on_fork(&mut reuse)).unwrap().0);
}

#[test]
fn a_capture_that_goes_wrong_gives_its_memory_back() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, fork) = (rig.lane(), rig.lane());
        let abandon = || Err(Error::NoDevice);
        let panic = || panic::resume_unwind(Box::new(()));
        let break_it = || {
            lane.queue.break_capture();
            assert!(matches!(rig.try_take(8, &lane), Err(Error::Capture(_))));
            Ok(())
        };
        let leave_a_fork = || {
            fork.queue.wait_for(&lane.queue);
            rig.try_take(GIB, &fork).map(|block| rig.give(block, &fork))
        };
        let mishaps: [(&dyn Fn() -> Result<()>, _); 4] = [
            (&abandon, "sees no device"),
            (&panic, "a panic"),
            (&break_it, "broke the capture"),
            (&leave_a_fork, "not joined"),
        ];
        for (mishap, words) in mishaps {
            let older = rig.take(GIB, &lane);
            let work = || {
                rig.give(older, &lane);
                rig.cycle(GIB, &lane);
                mishap()
            };
            let ending = panic::catch_unwind(AssertUnwindSafe(|| rig.capture(&lane.stream, work)));
            let message = ending.map_or("a panic".into(), |it| it.unwrap_err().to_string());
            assert!(message.contains(words), "{message}");
            assert_eq!((rig.stats().kept_bytes.current, rig.sim.ledger().graphs), (0, 0));
            rig.trim().unwrap();
            assert_eq!(rig.held(), 0);
        }
    }
}

#[test]
fn graphs_share_a_pool_until_the_last_has_run() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, other) = (rig.lane(), rig.lane());
        let work = || Ok::<_, Error>(rig.cycle(GIB, &lane));
        let (first, address) = rig.capture(&lane.stream, work).unwrap();
        let later = [0; 3].map(|_| first.capture_in_same_pool(work).unwrap());
        assert!(later.iter().all(|&(_, same)| same == address));
        drop(first);
        for _ in 0..1000 {
            later.iter().for_each(|(graph, _)| launch(graph));
            assert_ne!(rig.cycle(GIB, &other), address);
            rig.sim.finish_all();
        }

        let [(last, _), ..] = { later };
        rig.trim().unwrap();
        assert_eq!((rig.held(), rig.stats().kept_bytes.peak), (GIB, GIB));
        launch(&last);
        drop(last);
        assert_ne!(rig.take(GIB, &other).address(), address);
        lane.queue.finish();
        assert_eq!(rig.cycle(GIB, &other), address);
    }
}

#[test]
fn a_later_graph_of_a_pool_leaves_the_outputs_of_an_earlier_one_alone() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let (first, output) = rig.graph_of(&lane, || rig.take(GIB, &lane));
        let work = || Ok::<_, Error>(rig.cycle(GIB, &lane));
        let (second, temporary) = first.capture_in_same_pool(work).unwrap();
        assert_ne!(temporary, output.address());
        [&first, &second].into_iter().for_each(launch);
        rig.give(output, &lane);
    }
}

#[test]
fn forked_streams_allocate_in_the_capture() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let (graph, ()) = rig.graph_of(&lane, || {
            let (fork, shared) = (rig.lane(), rig.take(GIB, &lane));
            rig.share(&shared, &lane, &fork);
            rig.give(shared, &lane);
            assert_eq!(rig.cycle(GIB, &fork), rig.cycle(GIB, &fork));
            rig.cycle(GIB, &lane);
            lane.queue.wait_for(&fork.queue);
        });
        assert_eq!((rig.stats().kept_bytes.current, rig.sim.ledger().streams), (3 * GIB, 1));
        disturb(&rig, &lane);
        launch(&graph);
    }
}

#[test]
fn captures_on_two_threads_have_a_pool_each() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (a, b) = (rig.lane(), rig.lane());
        let (outer, (inner, _)) = rig.graph_of(&a, || {
            rig.cycle(GIB, &a);
            elsewhere(|| rig.graph_of(&b, || rig.cycle(GIB, &b)))
        });
        [&outer, &inner].into_iter().for_each(launch);
        assert_eq!(rig.stats().kept_bytes.current, 2 * GIB);
    }
}

#[test]
fn no_work_of_the_allocator_breaks_a_capture() {
    // A per-thread stream is a blocking one, so its capture also rules out the legacy stream.
    let cases = BACKENDS.into_iter().flat_map(|it| [(it, false), (it, true)]);
    for ((backend, is_blocking), is_announced) in cases.flat_map(|it| [(it, false), (it, true)]) {
        let rig = Rig::on(backend);
        let (lane, side) = (if is_blocking { rig.thread_lane() } else { rig.lane() }, rig.lane());
        let legacy = rig.legacy_lane();
        let [own, shared] = [&lane, &side].map(|lane| rig.take(GIB, lane));
        rig.share(&shared, &side, &lane);
        rig.cycle(GIB, &lane);
        rig.cycle(GIB, &legacy);

        let work = || {
            elsewhere(|| {
                [own, shared].into_iter().for_each(|block| rig.free(block).unwrap());
                disturb(&rig, &side);
                let other =
                    Allocator::builder().backend(backend).simulated(&rig.sim).build().unwrap();
                let _ = other.allocate(GIB, &other.stream(&side.queue).unwrap()).unwrap();
            });
            disturb(&rig, &side);
        };
        if is_announced {
            rig.graph_of(&lane, work);
        } else {
            lane.queue.begin_capture();
            work();
            assert!(lane.queue.end_capture());
        }
        rig.trim().unwrap();
        assert_eq!((rig.held(), rig.sim.ledger().changed_modes), (0, 0));
    }
}

#[test]
fn captures_that_begin_and_end_inside_another_threads_trims_survive() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let capture = || {
        for _ in 0..2000 {
            rig.cycle(MIB, &lane);
            for _ in 0..20 {
                lane.queue.begin_capture();
                assert!(lane.queue.end_capture());
            }
            lane.queue.finish();
        }
    };
    thread::scope(|scope| {
        let capturer = scope.spawn(capture);
        while !capturer.is_finished() {
            rig.trim().unwrap();
        }
    });
}

#[test]
fn a_capture_that_the_allocator_did_not_begin_gets_no_memory() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, fork) = (rig.lane(), rig.lane());
        let cached = rig.cycle(MIB, &lane);
        lane.queue.begin_capture();
        fork.queue.wait_for(&lane.queue);
        for (bytes, lane) in [(MIB, &lane), (GIB, &lane), (MIB, &fork)] {
            let message = rig.try_take(bytes, lane).unwrap_err().to_string();
            assert!(message.contains("Allocator::capture"), "{message}");
        }
        assert!(matches!(rig.cublas_workspace(HANDLE, &lane.stream), Err(Error::Capture(_))));
        assert!(lane.queue.end_capture());
        assert_eq!(rig.cycle(MIB, &lane), cached);
    }
}

#[test]
fn a_capture_that_is_ended_from_inside_keeps_its_memory_for_good() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let work = || {
        rig.cycle(GIB, &lane);
        Ok::<_, Error>(lane.queue.end_capture())
    };
    assert!(matches!(rig.capture(&lane.stream, work), Err(Error::Capture(_))));
    rig.trim().unwrap();
    assert_eq!(rig.stats().kept_bytes.current, GIB);
}

#[test]
fn what_cannot_be_captured_is_refused_and_harms_no_capture() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, nothing) = (rig.lane(), || Ok::<_, Error>(()));
    assert!(matches!(rig.capture(&rig.default_stream(), nothing), Err(Error::Capture(_))));
    let foreign = Rig::on(Backend::Vmm);
    assert!(matches!(foreign.capture(&lane.stream, nothing), Err(Error::InvalidStream(_))));
    let (earlier, ()) = rig.capture(&lane.stream, nothing).unwrap();
    rig.graph_of(&lane, || {
        assert!(matches!(rig.capture(&lane.stream, nothing), Err(Error::Capture(_))));
        assert!(matches!(try_launch(&earlier), Err(Error::Capture(_))));
        assert!(matches!(rig.try_take(81 * GIB, &lane), Err(Error::OutOfMemory(_))));
        drop(earlier);
    });
}

#[test]
fn a_driver_without_captures_allocates_and_refuses_to_capture() {
    let rig = Rig::new(SimConfig::default().driver_version(9020), Allocator::builder());
    let lane = rig.lane();
    rig.cycle(GIB, &lane);
    let message = rig.capture(&lane.stream, || Ok::<_, Error>(())).unwrap_err().to_string();
    assert!(message.contains("lacks this function"), "{message}");
    assert_eq!(rig.trim().unwrap(), GIB);
}

#[test]
fn thousands_of_graphs_do_not_use_up_the_addresses() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let graphs = Vec::from_iter((0..2000).map(|_| rig.graph_of(&lane, || rig.cycle(8, &lane))));
    let highest = graphs.iter().map(|&(_, address)| address).max().unwrap();
    assert!(highest < 16 << 40, "a process has 128 TiB");
}

#[test]
fn a_pool_that_ends_while_addresses_are_reserved_causes_no_shortage() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let (graph, _) = rig.graph_of(&lane, || rig.cycle(8, &lane));
    launch(&graph);
    drop(graph);
    let queue = lane.queue.clone();
    rig.sim.before_next("cuMemAddressReserve", move || queue.finish());
    rig.cycle(GIB, &lane);
    assert_eq!(rig.stats().num_alloc_retries, 0);
}

#[test]
fn a_segment_that_is_too_far_from_aligned_leaves_nothing_in_a_graphs_pool() {
    let rig = Rig::new(
        SimConfig::default().misaligns_segments(true),
        Allocator::builder().backend(Backend::Fallback),
    );
    let lane = rig.lane();
    let _graph = rig.graph_of(&lane, || rig.take(32 * MIB, &lane));
    assert!(rig.sim.functions_called().contains(&"cuMemFree"));
    rig.assert_sound();
}

#[test]
fn a_hundred_graphs_in_turn_take_no_more_memory_than_one() {
    for bytes in [256 * KIB, 4 * MIB] {
        let rig = Rig::on(Backend::Vmm);
        let lane = rig.lane();
        let _input = rig.take(bytes, &lane);
        let peaks = [0; 100].map(|_| {
            let (graph, output) = rig.graph_of(&lane, || rig.take(bytes, &lane));
            launch(&graph);
            lane.queue.finish();
            rig.free(output).unwrap();
            rig.peak()
        });
        assert_eq!(peaks[99], peaks[0]);
    }
}
