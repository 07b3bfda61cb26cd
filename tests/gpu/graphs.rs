//! Captures and their graphs.

#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{ptr, thread};

use cudarc::driver::sys::{self, CUgraphNodeType, CUstreamCaptureMode};
use cudarc::driver::{CudaStream, PushKernelArg, result};
use cuvmm::{Backend, Buffer, Error, Graph};

use crate::card::*;

on_both_backends!(
    a_graphs_memory_is_nobody_elses,
    a_capture_that_goes_wrong_gives_its_memory_back,
    graphs_share_a_pool_until_the_last_has_run,
    forked_streams_allocate_in_the_capture,
    a_graph_keeps_the_buffers_that_it_used,
    no_work_of_the_allocator_breaks_a_capture,
    a_capture_that_the_allocator_did_not_begin_gets_no_memory,
);

pub fn launch(graph: &Graph) {
    // SAFETY: the tests' graphs use only what they keep, on their own stream.
    unsafe { graph.launch() }.unwrap();
}

pub fn node_types(graph: &Graph) -> Vec<CUgraphNodeType> {
    let (mut nodes, mut count) = ([ptr::null_mut(); 64], 64);
    // SAFETY: the graph is live, and the array has room for `count` nodes.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut count) }
        .result()
        .unwrap();
    let type_of = |&node| {
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the node is live; writes to a local.
        unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result().unwrap();
        kind
    };
    nodes[..count].iter().map(type_of).collect()
}

/// Captures in global mode, without telling the allocator.
fn capture_unannounced(queue: &Arc<CudaStream>, work: impl FnOnce()) -> Fallible {
    queue.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    work();
    // SAFETY: the stream is live, and the graph has no other owner.
    unsafe { Ok(result::graph::destroy(result::stream::end_capture(queue.cu_stream())?)?) }
}

fn a_graphs_memory_is_nobody_elses(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    lane.cycle(100 * MIB);
    let (graph, output) = allocator
        .capture(&lane.stream, || {
            let temporaries = [512, MIB, 300 * MIB].map(|bytes| lane.fill(bytes).unwrap());
            temporaries.into_iter().for_each(|filled| lane.check_and_free(filled));
            lane.cycle(500 * MIB);
            lane.fill(64 * MIB)
        })
        .unwrap();

    allocator.trim().unwrap();
    let mut sentinels = Vec::new();
    let gaps = [0; 8].map(|_| {
        sentinels.extend([512, MIB, 64 * MIB].map(|bytes| lane.fill(bytes).unwrap()));
        lane.fill(128 * MIB).unwrap()
    });
    gaps.into_iter().for_each(|gap| lane.check_and_free(gap));
    let before = allocator.stats().chunks;
    sentinels.push(lane.fill(GIB).unwrap());
    let after = allocator.stats().chunks;
    let has_moved = after.mapped - before.mapped > after.created - before.created;
    assert_eq!(has_moved, backend == Backend::Vmm);

    for _ in 0..3 {
        launch(&graph);
        lane.check(&output);
    }
    sentinels.into_iter().for_each(|sentinel| lane.check_and_free(sentinel));
    drop(graph);
    allocator.trim().unwrap();
    lane.check_and_free(output);
    allocator.trim().unwrap();
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.current), (0, 0));
}

fn a_capture_that_goes_wrong_gives_its_memory_back(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let (lane, fork) = (card.lane(&allocator), card.lane(&allocator));
    let at_start = card.free_bytes();
    let mishaps: [&dyn Fn() -> Fallible; 4] = [
        &|| Err("abandoned".into()),
        &|| panic::resume_unwind(Box::new(())),
        &|| {
            lane.queue.synchronize().unwrap_err();
            assert!(matches!(lane.fill(8), Err(Error::Capture(_))));
            Ok(())
        },
        &|| {
            fork.queue.join(&lane.queue)?;
            fork.cycle(GIB);
            Ok(())
        },
    ];
    for (index, mishap) in mishaps.into_iter().enumerate() {
        let work = || {
            lane.cycle(GIB);
            mishap()
        };
        let ending =
            panic::catch_unwind(AssertUnwindSafe(|| allocator.capture(&lane.stream, work)));
        assert_eq!(ending.ok().map(|result| result.is_err()), (index != 1).then_some(true));
        assert_eq!(allocator.stats().kept_bytes.current, 0, "{index}");
        lane.cycle(GIB);
        fork.cycle(GIB);
        allocator.trim().unwrap();
        assert_eq!((card.wrong_words(), card.free_bytes()), (0, at_start), "{index}");
    }
}

fn graphs_share_a_pool_until_the_last_has_run(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let (lane, other) = (card.lane(&allocator), card.lane(&allocator));
    let work = || Ok::<_, Error>(lane.cycle(32 * MIB));
    let (first, address) = allocator.capture(&lane.stream, work).unwrap();
    let mut graphs = vec![first];
    for _ in 0..3 {
        let (graph, same) = graphs[0].capture_in_same_pool(work).unwrap();
        assert_eq!(same, address);
        assert_eq!(node_types(&graph), [CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL; 2]);
        graphs.push(graph);
    }
    for _ in 0..1000 {
        graphs.iter().for_each(launch);
        assert_ne!(other.cycle(32 * MIB), address);
    }

    graphs.truncate(1);
    assert_eq!((card.wrong_words(), allocator.stats().kept_bytes.peak), (0, 32 * MIB));
    allocator.trim().unwrap();
    lane.stall(300);
    launch(&graphs[0]);
    drop(graphs);
    assert_ne!(other.cycle(32 * MIB), address);
    allocator.trim().unwrap();
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.current), (0, 0));
}

fn forked_streams_allocate_in_the_capture(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let work = || -> Fallible<_> {
        let shared = lane.fill(64 * MIB)?;
        let fork = card.lane_on(&allocator, lane.queue.fork()?);
        allocator.record_stream(&shared.block, &fork.stream)?;
        fork.stall(50);
        fork.check(&shared);
        allocator.free(shared.block)?;
        fork.cycle(64 * MIB);
        lane.cycle(64 * MIB);
        let output = fork.fill(MIB)?;
        lane.queue.join(&fork.queue)?;
        Ok(output)
    };
    let (graph, output) = allocator.capture(&lane.stream, work).unwrap();
    assert_eq!(allocator.stats().kept_bytes.current, 3 * 64 * MIB + 2 * MIB);
    launch(&graph);
    lane.check(&output);
    allocator.free(output.block).unwrap();
    drop(graph);
    allocator.trim().unwrap();
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.current), (0, 0));
}

fn a_graph_keeps_the_buffers_that_it_used(backend: Backend) {
    let card = Card::take();
    let (queue, reader) = (card.queue(), card.queue());
    let memory = allocator(backend).on(&queue).unwrap();
    let [copied, checked, lent] =
        [[1u64, 2], [3, 4], [5, 6]].map(|words| memory.clone_htod(&words).unwrap());
    let work = || -> Fallible<_> {
        assert!(matches!(memory.clone_htod(&[0u8]), Err(Error::Capture(_))));
        let mut output = memory.alloc_zeros::<u64>(5)?;
        let fork = queue.fork()?;
        card.stall(&fork, 100);
        fork.memcpy_dtod(&copied, &mut output)?;
        queue.join(&fork)?;
        lent.with_cuda_slice(|slice| {
            queue.memcpy_dtod(slice, &mut output.slice_mut(2..4).unwrap())
        })??;
        let mut launch = queue.launch_builder(&card.pattern);
        // SAFETY: the kernel reads two words.
        unsafe { launch.arg(&checked).arg(&2u64).arg(&3u64).arg(&card.wrong).launch(WIDE) }?;
        Ok(output)
    };
    let (graph, output) = memory.capture(work).unwrap();
    drop((copied, checked, lent));
    let _next = [0; 3].map(|_| memory.alloc_zeros::<u64>(2).unwrap());
    launch(&graph);
    assert_eq!(reader.clone_dtoh(&output).unwrap(), [1, 2, 5, 6, 0]);
    assert_eq!(card.wrong_words(), 0);
}

fn no_work_of_the_allocator_breaks_a_capture(backend: Backend) {
    let card = Card::take();
    let [allocator, second] = [0; 2].map(|_| allocator(backend));
    let (lane, side) = (card.lane(&allocator), card.lane(&allocator));
    let rounds = AtomicUsize::new(0);
    let disturb = |random: &mut fastrand::Rng| {
        for allocator in [&allocator, &second] {
            let [home, user] = [&side, &lane].map(|it| card.lane_on(allocator, it.queue.clone()));
            let blocks = [MIB, 100 * MIB].map(|most| home.fill(random.usize(8..most)).unwrap());
            allocator.record_stream(&blocks[0].block, &user.stream).unwrap();
            blocks.into_iter().for_each(|filled| home.check_and_free(filled));
            allocator.trim().unwrap();
        }
        rounds.fetch_add(1, Ordering::Release);
    };
    let linger = || {
        let (start, since) = (rounds.load(Ordering::Acquire), Instant::now());
        while rounds.load(Ordering::Acquire) < start + 2 {
            assert!(since.elapsed().as_secs() < 20, "the other thread is stuck");
        }
    };
    let capture = || {
        for round in 0..3000 {
            lane.cycle(20 * MIB);
            // Most are short, so that they begin and end inside the other thread's calls.
            let short = || -> Fallible {
                lane.stall(0);
                Ok(())
            };
            launch(&allocator.capture(&lane.stream, short).unwrap().0);
            if round % 30 == 0 {
                capture_unannounced(&lane.queue, linger).unwrap();
                let work = || {
                    lane.cycle(30 * MIB);
                    linger();
                    allocator.trim()
                };
                launch(&allocator.capture(&lane.stream, work).unwrap().0);
            }
        }
    };
    thread::scope(|scope| {
        let (capturer, mut random) = (scope.spawn(capture), fastrand::Rng::with_seed(1));
        while !capturer.is_finished() {
            disturb(&mut random);
        }
    });
    assert_eq!(card.wrong_words(), 0);
}

fn a_capture_that_the_allocator_did_not_begin_gets_no_memory(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    lane.cycle(MIB);
    let work = || {
        for bytes in [MIB, GIB] {
            let message = lane.fill(bytes).map(drop).unwrap_err().to_string();
            assert!(message.contains("Allocator::capture"), "{message}");
        }
    };
    capture_unannounced(&lane.queue, work).unwrap();
    lane.cycle(GIB);
    assert_eq!(card.wrong_words(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn what_a_buffer_cannot_do_beside_a_capture_is_refused_and_breaks_none() {
    let card = Card::take();
    let allocator = allocator(Backend::Vmm);
    let [origin, side, reader] = [0; 3].map(|_| allocator.on(&card.queue()).unwrap());
    let [inside, outside] = [&origin, &side].map(|memory| memory.clone_htod(&[7u8]).unwrap());
    let is_refused =
        |buffer: &Buffer<u8>| matches!(buffer.with_cuda_slice(|_| ()), Err(Error::Capture(_)));
    let work = || -> Fallible {
        assert!(matches!(origin.alloc_zeros::<bool>(1), Err(Error::Capture(_))));
        assert!(is_refused(&outside) && !is_refused(&inside));
        let other_thread = || {
            assert!(is_refused(&inside) && !is_refused(&outside));
            assert_eq!(reader.cuda_stream().clone_dtoh(&inside).unwrap(), [7]);
        };
        thread::scope(|scope| drop(scope.spawn(other_thread)));
        Ok(())
    };
    origin.capture(work).unwrap();

    // Nothing says what real work a stream had when someone else began to capture it.
    let read = || {
        let mut copy = reader.alloc_zeros::<u8>(1).unwrap();
        assert!(reader.cuda_stream().memcpy_dtod(&outside, &mut copy).is_err());
        let error = card.context.check_err().unwrap_err();
        assert_eq!(error.0, sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    };
    capture_unannounced(side.cuda_stream(), read).unwrap();
}
