//! Typed buffers in cudarc's calls.

#![allow(unsafe_code)]

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;

use cudarc::driver::{CudaStream, DeviceRepr, PushKernelArg};
use cuvmm::{Allocator, Backend, Buffer, Error, StreamAllocator};

use crate::card::*;

on_both_backends!(
    buffers_and_views_go_into_copies_and_kernels,
    a_loan_is_never_freed_by_cudarc,
    a_buffer_keeps_its_allocator_and_its_stream,
);

const WORDS: usize = 1 << 20;

fn holds(queue: &Arc<CudaStream>, buffer: &Buffer<u64>, value: u64) -> bool {
    queue.clone_dtoh(buffer).unwrap().iter().all(|&word| word == value)
}

fn filled(memory: &StreamAllocator, value: u64) -> Buffer<u64> {
    memory.clone_htod(&vec![value; WORDS]).unwrap()
}

fn buffers_and_views_go_into_copies_and_kernels(backend: Backend) {
    let card = Card::take();
    let queue = card.queue();
    let memory = allocator(backend).on(&queue).unwrap();
    let dirty = memory.clone_htod(&[9u64; 8]).unwrap().address();
    let mut buffer = memory.alloc_zeros::<u64>(8).unwrap();
    assert_eq!((buffer.address(), queue.clone_dtoh(&buffer).unwrap()), (dirty, vec![0; 8]));

    let write = [8u64, 10, 0];
    let mut launch = queue.launch_builder(&card.pattern);
    // SAFETY: here and below, the kernel touches as many words as its memory has.
    unsafe { launch.arg(&mut buffer).arg(&write[0]).arg(&write[1]).arg(&write[2]).launch(WIDE) }
        .unwrap();
    let (mut low, mut high) = buffer.split_at_mut(4).unwrap();
    queue.memcpy_dtod(&low.slice(1..3).unwrap(), &mut high.slice_mut(2..).unwrap()).unwrap();
    queue.memset_zeros(&mut low.slice_mut(..1).unwrap()).unwrap();
    queue.memcpy_htod(&[7], &mut low.slice_mut(3..=3).unwrap()).unwrap();
    let mut launch = queue.launch_builder(&card.pattern);
    // SAFETY: as above.
    unsafe { launch.arg(&mut high).arg(&2u64).arg(&50u64).arg(&0u64).launch(WIDE) }.unwrap();
    assert_eq!(queue.clone_dtoh(&buffer).unwrap(), [0, 11, 12, 7, 50, 51, 11, 12]);

    let view = buffer.slice(5..).unwrap();
    let mut launch = queue.launch_builder(&card.pattern);
    // SAFETY: as above.
    unsafe { launch.arg(&view).arg(&3u64).arg(&10u64).arg(&card.wrong).launch(WIDE) }.unwrap();
    assert_eq!(card.wrong_words(), 1);
}

fn a_loan_is_never_freed_by_cudarc(backend: Backend) {
    let card = Card::take();
    let (queue, other) = (card.queue(), card.queue());
    let memory = allocator(backend).on(&queue).unwrap();
    let (mut buffer, ones) = (filled(&memory, 2), filled(&memory, 1));
    let at_start = card.free_bytes();

    let copy = buffer.with_cuda_slice(|slice| queue.clone_dtoh(&slice.slice(..2))).unwrap();
    assert_eq!(copy.unwrap(), [2, 2]);
    let panicking =
        AssertUnwindSafe(|| buffer.with_cuda_slice(|_| panic::resume_unwind(Box::new(()))));
    assert!(panic::catch_unwind(panicking).is_err());

    card.stall(&other, 300);
    buffer.with_cuda_view_mut(|mut view| other.memcpy_dtod(&ones, &mut view)).unwrap().unwrap();
    assert!(holds(&queue, &buffer, 1));
    // SAFETY: the slice stays in its place.
    unsafe { buffer.with_cuda_slice_mut(|slice| queue.memset_zeros(slice)) }.unwrap().unwrap();
    assert!(holds(&queue, &buffer, 0));
    card.context.synchronize().unwrap();
    assert!(card.free_bytes() <= at_start);
}

fn a_buffer_keeps_its_allocator_and_its_stream(backend: Backend) {
    let card = Card::take();
    let (reader, queue) = (card.queue(), card.queue());
    let (at_start, weak) = (card.free_bytes(), Arc::downgrade(&queue));
    let buffer = filled(&allocator(backend).on(&queue).unwrap(), 3);
    drop(queue);
    assert!(holds(&reader, &buffer, 3) && weak.strong_count() > 0);
    thread::spawn(|| drop(buffer)).join().unwrap();
    assert_eq!((weak.strong_count(), card.free_bytes()), (0, at_start));
}

#[test]
#[ignore = "needs a GPU"]
fn odd_sizes_and_alignments_work_or_are_refused() {
    #[repr(C, align(4096))]
    struct Page([u8; 4096]);
    // SAFETY: it is plain bytes.
    unsafe impl DeviceRepr for Page {}

    let card = Card::take();
    let queue = card.queue();
    let memory = Allocator::new(0).unwrap().on(&queue).unwrap();
    for empty in [memory.alloc_zeros::<u32>(0), memory.clone_htod::<u32>(&[])] {
        assert_eq!(queue.clone_dtoh(&empty.unwrap()).unwrap(), [0u32; 0]);
    }
    assert_eq!(memory.allocator().stats().reserved_bytes.all.peak, 0);
    assert!(matches!(memory.alloc_zeros::<u64>(usize::MAX / 4), Err(Error::OutOfMemory(_))));
    let byte = memory.alloc_zeros::<u8>(1).unwrap();
    assert!(matches!(byte.slice(..2), Err(Error::OutOfRange { end: 2, len: 1, .. })));
    // SAFETY: it is never read.
    assert_eq!(unsafe { memory.alloc::<Page>(1) }.unwrap().address() % 4096, 0);
}

/// Drops a buffer that a stalled stream has yet to copy, and fills another at once. Says whether
/// the host got that far without waiting.
fn drop_under_a_copy(card: &Card, memory: &StreamAllocator, user: Arc<CudaStream>) -> bool {
    let (source, mut copy) = (filled(memory, 1), filled(memory, 0));
    card.context.synchronize().unwrap();
    card.stall(&user, 300);
    user.memcpy_dtod(&source, &mut copy).unwrap();
    let end = user.record_event(None).unwrap();
    drop((user, source));

    let _next = memory.alloc_zeros::<u64>(WORDS).unwrap();
    memory.cuda_stream().synchronize().unwrap();
    let is_unhindered = !end.is_complete();
    card.context.synchronize().unwrap();
    assert!(holds(memory.cuda_stream(), &copy, 1));
    is_unhindered
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_on_another_stream_is_recorded_by_itself() {
    let card = Card::take();
    let (allocator, context) = (Allocator::new(0).unwrap(), &card.context);
    let (memory, known) = (allocator.on(&card.queue()).unwrap(), card.lane(&allocator));
    for is_tracking in [true, false] {
        if !is_tracking {
            // SAFETY: `drop_under_a_copy` orders the streams itself.
            unsafe { context.disable_event_tracking() };
        }
        for user in [known.queue.clone(), context.default_stream(), context.per_thread_stream()] {
            assert!(drop_under_a_copy(&card, &memory, user));
        }
        let is_unhindered = drop_under_a_copy(&card, &memory, card.queue());
        assert!(is_unhindered == is_tracking || !streams_overlap());
    }
    allocator.trim().unwrap();
    assert_eq!(allocator.stats().reserved_bytes.all.current, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn uses_that_clash_are_ordered_between_any_two_streams() {
    let card = Card::take();
    let (home, context) = (card.queue(), &card.context);
    let memory = Allocator::new(0).unwrap().on(&home).unwrap();
    let queues = [home.clone(), card.queue(), card.queue(), context.default_stream()];
    for (first, second) in queues.iter().flat_map(|it| queues.iter().map(move |other| (it, other)))
    {
        let [ones, twos, mut shared, mut early, mut late] =
            [1, 2, 0, 0, 0].map(|value| filled(&memory, value));
        // A read after a write, and then a write after a read.
        card.stall(first, 30);
        first.memcpy_dtod(&ones, &mut shared).unwrap();
        second.memcpy_dtod(&shared, &mut early).unwrap();
        card.stall(first, 30);
        first.memcpy_dtod(&shared, &mut late).unwrap();
        second.memcpy_dtod(&twos, &mut shared).unwrap();
        assert!(holds(&home, &early, 1) && holds(&home, &late, 1) && holds(&home, &shared, 2));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_on_another_stream_is_recorded_by_a_call() {
    let card = Card::take();
    let (home, user) = (card.queue(), card.queue());
    let memory = Allocator::new(0).unwrap().on(&home).unwrap();
    let buffer = memory.clone_htod(&[5u64, 6, 7]).unwrap();
    buffer.record_stream(&user).unwrap();
    user.join(&home).unwrap();
    card.stall(&user, 300);
    let mut launch = user.launch_builder(&card.pattern);
    // SAFETY: the kernel reads three words.
    unsafe { launch.arg(&buffer).arg(&3u64).arg(&5u64).arg(&card.wrong).launch(WIDE) }.unwrap();
    drop(buffer);

    let _next = memory.alloc_zeros::<u64>(3).unwrap();
    home.synchronize().unwrap();
    assert!(is_busy(&user));
    assert_eq!(card.wrong_words(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_read_of_one_half_does_not_vouch_for_a_later_write_to_the_other() {
    let card = Card::take();
    let (home, reader) = (card.queue(), card.queue());
    let mut buffer = Allocator::new(0).unwrap().on(&home).unwrap().clone_htod(&[1u64; 2]).unwrap();
    let (low, mut high) = buffer.split_at_mut(1).unwrap();
    high.with_cuda_view_mut(|mut view| {
        assert_eq!(reader.clone_dtoh(&low).unwrap(), [1]);
        card.stall(&home, 200);
        home.memset_zeros(&mut view).unwrap();
    })
    .unwrap();
    assert_eq!(reader.clone_dtoh(&buffer).unwrap(), [1, 0]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_join_makes_a_copy_to_another_context_safe() {
    let card = Card::take();
    let (home, far) = (card.queue(), private_context().new_stream().unwrap());
    let memory = Allocator::new(0).unwrap().on(&home).unwrap();
    let source = filled(&memory, 1);
    let copy = far.clone_dtod(&source).unwrap();
    home.join(&far).unwrap();
    drop(source);
    let _next = memory.alloc_zeros::<u64>(WORDS).unwrap();
    assert!(far.clone_dtoh(&copy).unwrap().iter().all(|&word| word == 1));
}
