//! Blocks that several streams use, and streams that come and go.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::thread;

use cuvmm::{Allocator, Backend, Error};

use crate::card::*;

on_both_backends!(
    a_recorded_stream_keeps_the_block_from_its_own_stream,
    a_full_device_waits_for_a_block_that_another_stream_uses,
    a_stalled_user_costs_neither_data_nor_the_limit,
    threads_that_come_and_go_leave_nothing_behind,
    a_new_stream_with_an_old_handle_gets_nothing_that_the_old_work_uses,
    each_thread_has_its_own_per_thread_stream,
    a_trim_under_another_context_waits_for_the_work,
);

fn a_recorded_stream_keeps_the_block_from_its_own_stream(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let (home, user) = (card.lane(&allocator), card.lane(&allocator));
    let shared = home.fill(256 * MIB).unwrap();
    let address = shared.block.address();
    user.queue.join(&home.queue).unwrap();
    allocator.record_stream(&shared.block, &user.stream).unwrap();
    user.stall(500);
    user.check(&shared);
    allocator.free(shared.block).unwrap();

    let next = home.fill(256 * MIB).unwrap();
    home.queue.synchronize().unwrap();
    assert!(user.is_busy() || !streams_overlap(), "something waited for the stalled stream");
    assert_eq!(card.wrong_words(), 0);
    assert_eq!(home.cycle(256 * MIB), address);
    home.check_and_free(next);
}

fn a_full_device_waits_for_a_block_that_another_stream_uses(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let (home, user) = (card.lane(&allocator), card.lane(&allocator));
    let shared = home.fill(4 * GIB).unwrap();
    let _rest = allocator.allocate(card.free_bytes() - 64 * MIB, &home.stream).unwrap();
    user.queue.join(&home.queue).unwrap();
    allocator.record_stream(&shared.block, &user.stream).unwrap();
    user.stall(500);
    user.check(&shared);
    allocator.free(shared.block).unwrap();

    assert!(user.is_busy());
    home.cycle(4 * GIB);
    assert_eq!(card.wrong_words(), 0);
}

fn a_stalled_user_costs_neither_data_nor_the_limit(backend: Backend) {
    let card = Card::take();
    let allocator = Allocator::builder().backend(backend).limit(GIB).build().unwrap();
    let (home, user) = (card.lane(&allocator), card.lane(&allocator));
    let at_start = card.free_bytes();
    for round in 0..100 {
        user.stall(if round == 0 { 500 } else { 5 });
        let shared = home.fill((50 + round % 7 * 10) * MIB).unwrap();
        user.queue.join(&home.queue).unwrap();
        allocator.record_stream(&shared.block, &user.stream).unwrap();
        user.check(&shared);
        allocator.free(shared.block).unwrap();
        // The driver takes a little for its own queues.
        assert!(at_start - card.free_bytes() <= GIB + 4 * MIB);
    }
    assert_eq!(card.wrong_words(), 0);
    assert!((GIB / 2..=GIB).contains(&allocator.stats().reserved_bytes.all.peak));
}

fn threads_that_come_and_go_leave_nothing_behind(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let keeper = card.lane(&allocator);
    let shared = keeper.fill(MIB).unwrap();
    keeper.queue.synchronize().unwrap();
    let visit = |index: usize| {
        let queue =
            if index.is_multiple_of(2) { card.queue() } else { card.context.per_thread_stream() };
        let lane = card.lane_on(&allocator, queue);
        allocator.record_stream(&shared.block, &lane.stream).unwrap();
        lane.check(&shared);
        lane.cycle(64 * MIB);
        Arc::downgrade(&lane.queue)
    };
    let (mut queues, mut free_bytes) = (Vec::new(), Vec::new());
    for index in 0..200 {
        queues.push(thread::scope(|scope| scope.spawn(|| visit(index)).join().unwrap()));
        card.context.synchronize().unwrap();
        free_bytes.push(card.free_bytes());
    }
    assert_eq!(allocator.stats().reserved_bytes.all.peak, 66 * MIB);
    assert_eq!(free_bytes[199], free_bytes[9]);
    assert!(queues.iter().filter(|queue| queue.strong_count() > 0).count() <= 1);
    keeper.check_and_free(shared);
    assert_eq!(card.wrong_words(), 0);
}

fn a_new_stream_with_an_old_handle_gets_nothing_that_the_old_work_uses(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let _keeps_cudarc_from_waiting = card.queue();
    let (mut kept, mut same_handles) = (Vec::new(), 0);
    for _ in 0..5 {
        let old = card.queue();
        let handle = old.cu_stream();
        // SAFETY: the stream is destroyed after the result and its block have gone.
        let stream = unsafe { allocator.raw_stream(handle) }.unwrap();
        let filled = card.write(&old, allocator.allocate(256 * MIB, &stream).unwrap());
        let address = filled.block.address();
        card.stall(&old, 300);
        card.check(&old, &filled);
        let end = old.record_event(None).unwrap();
        allocator.free(filled.block).unwrap();
        drop(stream);
        drop(old);

        let new = card.lane(&allocator);
        same_handles += usize::from(new.queue.cu_stream() == handle);
        kept.push(new.fill(256 * MIB).unwrap());
        if streams_overlap() {
            assert!(!end.is_complete(), "something waited for the old stream");
            assert_ne!(kept[kept.len() - 1].block.address(), address);
        }
        assert_eq!(card.wrong_words(), 0);
    }
    println!("{same_handles} of 5 new streams got the old one's handle");
}

fn each_thread_has_its_own_per_thread_stream(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = || card.lane_on(&allocator, card.context.per_thread_stream());
    let first = lane();
    let filled = first.fill(256 * MIB).unwrap();
    let address = filled.block.address();
    first.stall(500);
    first.check_and_free(filled);
    let second = || {
        assert!(matches!(first.fill(8), Err(Error::InvalidStream(_))));
        let lane = lane();
        let filled = lane.fill(256 * MIB).unwrap();
        lane.stall(1000);
        lane.check(&filled);
        filled
    };
    let orphan = thread::scope(|scope| scope.spawn(second).join().unwrap());
    assert!(first.is_busy() || !streams_overlap());
    assert_ne!(orphan.block.address(), address);

    // Its thread has gone, with work still queued.
    allocator.free(orphan.block).unwrap();
    let both = [0; 2].map(|_| first.fill(256 * MIB).unwrap());
    assert_eq!(both[0].block.address(), address);
    both.into_iter().for_each(|filled| first.check_and_free(filled));
    allocator.trim().unwrap();
    assert_eq!((card.wrong_words(), allocator.stats().reserved_bytes.all.current), (0, 0));
}

fn a_trim_under_another_context_waits_for_the_work(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let other = private_context();
    let filled = lane.fill(GIB).unwrap();
    lane.stall(500);
    lane.check(&filled);

    other.bind_to_thread().unwrap();
    allocator.free(filled.block).unwrap();
    assert_eq!(allocator.trim().unwrap(), GIB);
    assert_eq!(current_context(), Some(other.cu_ctx()));
    assert!(!lane.is_busy());
    assert_eq!(card.wrong_words(), 0);
}
