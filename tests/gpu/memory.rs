//! Growing, moving and giving back.

use std::thread;

use cuvmm::{Allocator, Backend, Error};

use crate::card::*;

on_both_backends!(
    patterns_survive_while_kernels_are_queued,
    patterns_survive_on_many_threads_under_a_limit,
    memory_passes_to_another_stream_only_after_its_work,
    the_drivers_free_memory_returns_after_trim_and_drop,
    a_full_device_is_an_error_and_then_works_again,
    a_thread_keeps_the_context_that_it_had,
);

fn patterns_survive_while_kernels_are_queued(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let mut random = fastrand::Rng::with_seed(1);
    let mut live: Vec<Filled> = Vec::new();
    let (mut rounds_under_work, mut moves_under_work) = (0, 0);
    for _ in 0..20 {
        let before = allocator.stats().chunks;
        lane.stall(300);
        for _ in 0..60 {
            let most = [MIB, 20 * MIB, 200 * MIB, 500 * MIB][random.usize(..4)];
            live.push(lane.fill(random.usize(8..most)).unwrap());
            if live.len() > 16 {
                lane.check_and_free(live.swap_remove(random.usize(..live.len())));
            }
        }
        let after = allocator.stats().chunks;
        if lane.is_busy() {
            rounds_under_work += 1;
            let mapped = after.mapped - before.mapped;
            moves_under_work += mapped.saturating_sub(after.created - before.created);
        }
        lane.queue.synchronize().unwrap();
    }
    live.into_iter().for_each(|filled| lane.check_and_free(filled));
    println!("{moves_under_work} chunks moved in {rounds_under_work} rounds under queued work");
    assert_eq!(card.wrong_words(), 0);
    assert!(rounds_under_work > 0);
    assert_eq!(moves_under_work > 0, backend == Backend::Vmm);
}

fn patterns_survive_on_many_threads_under_a_limit(backend: Backend) {
    let card = Card::take();
    let allocator = Allocator::builder().backend(backend).limit(GIB).build().unwrap();
    let work = |seed| {
        let (lane, mut random) = (card.lane(&allocator), fastrand::Rng::with_seed(seed));
        for _ in 0..500 {
            if random.u8(..10) == 0 {
                lane.stall(2);
            }
            let blocks = [MIB, 200 * MIB].map(|most| lane.fill(random.usize(8..most)).unwrap());
            blocks.into_iter().for_each(|filled| lane.check_and_free(filled));
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || work(seed)))));
    let stats = allocator.stats();
    println!("{stats:?}");
    assert_eq!(card.wrong_words(), 0);
    assert!(stats.reserved_bytes.all.peak <= GIB);
}

fn memory_passes_to_another_stream_only_after_its_work(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let (a, b) = (card.lane(&allocator), card.lane(&allocator));
    let first = a.fill(2 * GIB).unwrap();
    let address = first.block.address();
    a.stall(1000);
    a.check_and_free(first);

    let second = b.fill(2 * GIB).unwrap();
    assert!(a.is_busy(), "the allocator waited");
    assert_ne!(second.block.address(), address);
    a.queue.synchronize().unwrap();
    assert_eq!(b.cycle(2 * GIB), address);
    b.check_and_free(second);
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.peak), (0, 4 * GIB));
}

fn the_drivers_free_memory_returns_after_trim_and_drop(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let (at_start, queue) = (card.free_bytes(), lane.queue.clone());
    let taken = || at_start - card.free_bytes();

    let [low, middle, high] = [GIB; 3].map(|bytes| lane.fill(bytes).unwrap());
    assert_eq!(taken(), 3 * GIB);
    lane.stall(300);
    lane.check_and_free(middle);
    assert_eq!((allocator.trim().unwrap(), taken()), (GIB, 2 * GIB));
    [low, high].into_iter().for_each(|filled| lane.check_and_free(filled));
    thread::scope(|scope| drop(scope.spawn(|| allocator.trim().unwrap())));
    assert_eq!(taken(), 0);

    lane.stall(300);
    lane.cycle(GIB);
    let _never_freed = lane.fill(2 * GIB).unwrap();
    drop(lane);
    drop(allocator);
    assert_eq!((taken(), card.wrong_words()), (0, 0));
    drop(queue);
}

fn a_full_device_is_an_error_and_then_works_again(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let survivor = lane.fill(64 * MIB).unwrap();
    let free = card.free_bytes();
    lane.cycle(free / 2);
    lane.cycle(free - 64 * MIB);
    for bytes in [free + 16 * MIB, usize::MAX] {
        let Err(Error::OutOfMemory(figures)) = lane.fill(bytes) else { panic!("{bytes} fitted") };
        assert_eq!((figures.live, figures.device_free), (64 * MIB, Some(card.free_bytes())));
    }
    lane.cycle(free / 2);
    lane.check_and_free(survivor);
    assert_eq!(card.wrong_words(), 0);
}

fn a_thread_keeps_the_context_that_it_had(backend: Backend) {
    let card = Card::take();
    let work = |queue| {
        let before = current_context();
        let allocator = allocator(backend);
        // The allocator gets the last reference, so it is the one to destroy the stream.
        let stream = allocator.stream(&queue).unwrap();
        drop(queue);
        allocator.free(allocator.allocate(GIB, &stream).unwrap()).unwrap();
        drop(stream);
        assert_eq!(allocator.trim().unwrap(), GIB);
        drop(allocator);
        assert_eq!(current_context(), before);
        before
    };
    let [first, second] = [0; 2].map(|_| card.context.new_stream().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(work(first), None));
        scope.spawn(|| {
            let own = private_context();
            assert_eq!(work(second), Some(own.cu_ctx()));
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_wrong_pattern_is_noticed() {
    let card = Card::take();
    let allocator = Allocator::new(0).unwrap();
    assert_eq!(allocator.fallback_reason(), None);
    let lane = card.lane(&allocator);
    lane.check_and_free(Filled { seed: 0, ..lane.fill(MIB).unwrap() });
    assert_eq!(card.wrong_words(), MIB as u64 / 8);
}

#[test]
#[ignore = "needs a GPU"]
#[allow(unsafe_code)]
fn streams_and_devices_that_cannot_work_are_refused() {
    let card = Card::take();
    let allocator = Allocator::new(0).unwrap();
    let own = card.context.new_stream().unwrap();
    let foreign = private_context();
    let refused =
        [foreign.new_stream().unwrap(), foreign.default_stream(), foreign.per_thread_stream()];
    for queue in &refused {
        assert!(matches!(allocator.stream(queue), Err(Error::InvalidStream(_))));
    }
    // SAFETY: both streams outlive the results.
    let [bad, good] = [&refused[0], &own].map(|it| unsafe { allocator.raw_stream(it.cu_stream()) });
    assert!(matches!((bad, good), (Err(Error::InvalidStream(_)), Ok(_))));
    assert!(matches!(Allocator::new(1000), Err(Error::NoSuchDevice { ordinal: 1000, .. })));
}
