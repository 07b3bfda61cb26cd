//! Snapshots, the history, and the out-of-memory callback.

use std::fmt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use cuvmm::{Action, Allocator, Backend, BlockState, Frame, Remedy};

use crate::moves::fragment;
use crate::rig::*;

fn names(frames: Vec<Frame>) -> Vec<String> {
    frames.into_iter().map(|frame| frame.name).collect()
}

#[test]
fn every_block_has_its_sizes_state_stream_and_pool() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, user) = (rig.lane(), rig.lane());
    let _graph = rig.graph_of(&lane, || rig.take(8 * MIB, &lane));
    let _legacy = rig.allocate(100, &rig.default_stream()).unwrap();
    let [_live, pending] = [3 * MIB - 1, 2 * MIB].map(|bytes| rig.take(bytes, &lane));
    rig.share(&pending, &lane, &user);
    rig.give(pending, &lane);

    let segments = rig.snapshot().segments;
    let kinds = Vec::from_iter(segments.iter().map(|it| (it.size / MIB, it.pool, it.is_small)));
    assert_eq!(kinds, [(8, 1, false), (2, 0, true), (6, 0, false)]);
    let blocks = segments.iter().flat_map(|segment| &segment.blocks);
    let own = segments[0].blocks[0].stream;
    assert!(own > Some(0));
    assert_eq!(
        Vec::from_iter(blocks.map(|it| (it.size, it.requested_size, it.state, it.stream))),
        [
            (8 * MIB, 8 * MIB, BlockState::Allocated, own),
            (512, 100, BlockState::Allocated, Some(0)),
            (2 * MIB - 512, 0, BlockState::Free, None),
            (3 * MIB, 3 * MIB - 1, BlockState::Allocated, own),
            (MIB, 0, BlockState::Free, own),
            (2 * MIB, 2 * MIB, BlockState::PendingFree, own),
        ]
    );
}

#[test]
fn to_the_history_a_blocks_bytes_move_to_its_alias_and_back() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let _walls = fragment(&rig, &lane);
    assert!(rig.snapshot().history.is_empty());
    rig.configure("history:100").unwrap();
    rig.cycle(GIB, &lane);
    let history =
        Vec::from_iter(rig.snapshot().history.iter().map(|it| (it.action, it.size / MIB)));
    let rest = [Action::Map, Action::Alloc, Action::FreeRequested, Action::FreeCompleted];
    let [leave, come_back] = [Action::Unmap, Action::Map].map(|action| [(action, 256); 4]);
    let rest = rest.map(|action| (action, 1024));
    assert_eq!(history, [&leave[..], &rest, &[(Action::Unmap, 1024)], &come_back].concat());
}

#[test]
fn the_history_keeps_the_latest_and_a_live_block_its_labels() {
    let rig = Rig::with(Allocator::builder().history(6));
    let lane = rig.lane();
    let (_block, line) =
        (rig.labelled("model", || rig.labelled(7, || rig.take(8, &lane))), line!());
    let panicking =
        AssertUnwindSafe(|| rig.labelled("gone", || panic::resume_unwind(Box::new(()))));
    panic::catch_unwind(panicking).unwrap_err();
    (1..=50).for_each(|bytes| _ = rig.cycle(bytes, &lane));

    let snapshot = rig.snapshot();
    assert_eq!(Vec::from_iter(snapshot.history.iter().map(|it| it.size)), [49, 49, 49, 50, 50, 50]);
    assert!(snapshot.history.iter().all(|entry| entry.frames().is_empty()));
    let frames = snapshot.segments[0].blocks[0].frames();
    assert!(frames[0].file == file!() && frames[0].line.abs_diff(line) <= 1);
    assert_eq!(names(frames), ["7", "model"]);

    rig.configure("history:2").unwrap();
    assert_eq!(rig.snapshot().history.len(), 2);
    rig.configure("history:off").unwrap();
    assert!(rig.snapshot().history.is_empty());
}

#[test]
fn with_no_history_a_label_is_not_even_formatted() {
    struct Unprintable;

    impl fmt::Display for Unprintable {
        fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
            panic!("it was formatted")
        }
    }

    assert_eq!(Rig::on(Backend::Vmm).labelled(Unprintable, || 5), 5);
}

#[test]
fn a_backtrace_starts_at_the_caller() {
    #[inline(never)]
    fn load_the_weights(allocator: &Allocator) -> u64 {
        allocator.allocate(8, &allocator.default_stream()).unwrap().address()
    }

    let rig = Rig::with(Allocator::builder().history(10));
    let outcome = rig.configure("backtraces:true");
    if cfg!(not(feature = "backtrace")) {
        return assert!(outcome.unwrap_err().to_string().contains("feature `backtrace`"));
    }
    rig.labelled("start", || load_the_weights(&rig));
    let names = names(rig.snapshot().segments[0].blocks[0].frames());
    assert!(names[0] == "start" && names[1].ends_with("load_the_weights"), "{names:?}");
}

#[test]
fn the_callback_can_free_memory_bit_by_bit_and_have_retries() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(640 * MIB));
        let lane = rig.lane();
        let cache = Mutex::new(Vec::from_iter((0..20).map(|_| rig.take(32 * MIB, &lane))));
        rig.on_out_of_memory(move |allocator, _| {
            let evicted = cache.lock().unwrap().pop();
            evicted.map_or(Remedy::Fail, |block| {
                allocator.free(block).map(|()| Remedy::Retry).unwrap()
            })
        });
        // What is freed on another stream is not even cached for this one.
        rig.cycle(512 * MIB, &rig.lane());
        assert_eq!((rig.stats().allocation.all.current, rig.stats().num_ooms), (4, 0));
        assert!(rig.stats().num_alloc_retries >= 16);
        assert_eq!((rig.refused(GIB, &lane).live, rig.stats().num_ooms), (0, 1));
    }
}

#[test]
fn the_callback_can_raise_the_limit_or_turn_to_another_allocator() {
    let (other, rig) =
        (Rig::with(Allocator::builder().limit(GIB)), Rig::with(Allocator::builder().limit(GIB)));
    other.on_out_of_memory(|allocator, figures| {
        allocator.configure(&format!("limit:{}", figures.limit.unwrap() + GIB)).unwrap();
        Remedy::Retry
    });
    let spill = other.clone();
    rig.on_out_of_memory(move |_, figures| {
        let _spilt = spill.allocate(figures.requested, &spill.default_stream()).unwrap();
        Remedy::Fail
    });
    rig.refused(12 * GIB, &rig.lane());
    assert_eq!(other.held(), 12 * GIB);
}

#[test]
fn the_callback_can_use_the_whole_allocator_and_sees_the_failure_in_a_snapshot() {
    let rig = Rig::with(Allocator::builder().limit(GIB).history(10));
    let (sender, receiver) = mpsc::channel();
    rig.on_out_of_memory(move |allocator, figures| {
        sender.send((figures.requested, allocator.snapshot())).unwrap();
        allocator.allocate(2 * GIB, &allocator.default_stream()).unwrap_err();
        elsewhere(|| allocator.trim().unwrap());
        allocator.on_out_of_memory(|_, _| Remedy::Fail);
        Remedy::Fail
    });
    rig.refused(usize::MAX, &rig.lane());
    let [(requested, snapshot)] = &Vec::from_iter(receiver)[..] else { panic!("not called once") };
    let last = snapshot.history.last().unwrap();
    assert_eq!((*requested, last.size), (usize::MAX, usize::MAX));
    let Action::OutOfMemory { device_free, .. } = last.action else { panic!("{last:?}") };
    assert_eq!(device_free, Some(80 * GIB));
}

#[test]
fn a_callback_that_never_helps_or_that_panics_does_no_harm() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    let (lane, calls) = (rig.lane(), Arc::new(AtomicUsize::new(0)));
    rig.on_out_of_memory(|_, _| panic::resume_unwind(Box::new(())));
    panic::catch_unwind(AssertUnwindSafe(|| rig.try_take(2 * GIB, &lane))).unwrap_err();
    let counter = calls.clone();
    rig.on_out_of_memory(move |_, _| {
        counter.fetch_add(1, Ordering::Relaxed);
        Remedy::Retry
    });
    rig.refused(2 * GIB, &lane);
    assert_eq!(calls.load(Ordering::Relaxed), 8);
    rig.cycle(GIB, &lane);
}
