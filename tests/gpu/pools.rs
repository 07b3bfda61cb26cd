//! Named pools, their sleep, and exports within one process.

#![allow(unsafe_code)]

use cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_MAPPED;
use cudarc::driver::{DriverError, PushKernelArg};
use cuvmm::{Allocator, Backend, Contents, Error, Pool, Rdma};

use crate::card::*;

on_both_backends!(what_a_pool_has_freed_is_there_for_the_others);

fn sleep(pool: &Pool) {
    // SAFETY: no other thread uses the pool, and the contents are saved.
    unsafe { pool.sleep(Contents::Save) }.unwrap();
}

fn fill_in(card: &Card, pool: &Pool, lane: &Lane, bytes: usize) -> Filled {
    card.write(&lane.queue, pool.allocate(bytes, &lane.stream).unwrap())
}

fn what_a_pool_has_freed_is_there_for_the_others(backend: Backend) {
    let (card, allocator) = (Card::take(), allocator(backend));
    let (lane, pool) = (card.lane(&allocator), allocator.pool("a").build().unwrap());
    let eighth = card.free_bytes() / 8 / MIB * MIB;
    lane.check_and_free(fill_in(&card, &pool, &lane, 6 * eighth));
    lane.cycle(7 * eighth);
    lane.check_and_free(fill_in(&card, &pool, &lane, 7 * eighth));
    assert_eq!(card.wrong_words(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_with_any_flags_come_through_a_sleep_and_a_waking_that_fails() {
    let (card, allocator) = (Card::take(), allocator(Backend::Vmm));
    let (lane, plain) = (card.lane(&allocator), allocator.pool("a"));
    for terms in [plain.clone(), plain.exportable(true).rdma(Rdma::Preferred).keep_in_place(true)] {
        let (pool, free) = (terms.build().unwrap(), card.free_bytes());
        lane.stall(100);
        let [small, freed, large] =
            [4096, 300 * MIB, 600 * MIB + 8].map(|it| fill_in(&card, &pool, &lane, it));
        sleep(&pool);
        sleep(&pool);
        assert!(free.abs_diff(card.free_bytes()) <= 8 * MIB);
        allocator.free(freed.block).unwrap();

        let rival = lane.fill(card.free_bytes() - 400 * MIB).unwrap();
        assert!(matches!(pool.wake(), Err(Error::OutOfMemory(_))));
        lane.check_and_free(rival);
        pool.wake().and_then(|()| pool.wake()).unwrap();
        [small, large].into_iter().for_each(|filled| lane.check_and_free(filled));
        assert_eq!(card.wrong_words(), 0);
        drop(pool);
        allocator.trim().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_use_of_a_sleeping_buffer_is_an_error_and_harms_nothing() -> Fallible {
    let (card, allocator) = (Card::take(), allocator(Backend::Vmm));
    let (queue, pool) = (card.queue(), allocator.pool("weights").build()?);
    let (memory, mut awake) = (pool.on(&queue)?, allocator.on(&queue)?.alloc_zeros::<u64>(4)?);
    let mut buffer = memory.clone_htod(&[1u64, 2, 3, 4])?;
    let (graph, mut output) = allocator.on(&queue)?.capture(|| -> Fallible<_> {
        let mut output = allocator.on(&queue)?.alloc_zeros::<u64>(4)?;
        queue.memcpy_dtod(&buffer, &mut output)?;
        Ok(output)
    })?;
    sleep(&pool);
    // SAFETY: here and below, the graph uses only buffers.
    assert!(matches!(unsafe { graph.launch() }, Err(Error::Asleep(name)) if name == "weights"));
    sleep(graph.pool());

    let refused = |outcome: Result<(), DriverError>| {
        assert!(outcome.is_err());
        assert_eq!(card.context.check_err(), Err(DriverError(CUDA_ERROR_NOT_MAPPED)));
    };
    refused(queue.clone_dtoh(&buffer).map(drop));
    refused(queue.memcpy_htod(&[9], &mut buffer.slice_mut(3..)?));
    refused(queue.memcpy_dtod(&buffer.as_view(), &mut awake));
    refused(card.queue().memset_zeros(&mut output));
    assert!(matches!(buffer.with_cuda_slice(|_| ()), Err(Error::Asleep(_))));
    assert!(matches!(memory.alloc_zeros::<u8>(1), Err(Error::Asleep(_))));
    let mut launch = queue.launch_builder(&card.pattern);
    // SAFETY: the kernel would write the four words.
    let launched = unsafe { launch.arg(&mut buffer).arg(&4u64).arg(&7u64).arg(&0u64).launch(WIDE) };
    assert_eq!(launched.map(drop), Err(DriverError(CUDA_ERROR_NOT_MAPPED)));

    pool.wake().and_then(|()| graph.pool().wake())?;
    // SAFETY: as above.
    unsafe { graph.launch() }?;
    assert_eq!(queue.clone_dtoh(&output)?, [1, 2, 3, 4]);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn an_import_outlives_the_allocator_that_exported_it() -> Fallible {
    let card = Card::take();
    let (exporter, importer) = (Allocator::new(0)?, Allocator::new(0)?);
    let (lane, free) = (card.lane(&importer), card.free_bytes());
    let memory = exporter.pool("shared").exportable(true).build()?.on(&lane.queue)?;
    let buffer = memory.clone_htod(&Vec::from_iter(0..4 * MIB as u64))?;
    let export = buffer.export()?;
    let import = importer.import(export.description(), &export.descriptors(), &lane.stream)?;
    drop((export, buffer, memory, exporter));

    lane.stall(100);
    let arguments = [import.address(), import.len() as u64 / 8, 0, card.wrong];
    let mut launch = lane.queue.launch_builder(&card.pattern);
    arguments.iter().for_each(|argument| _ = launch.arg(argument));
    // SAFETY: the kernel reads the import's words, and counts the wrong ones.
    unsafe { launch.launch(WIDE) }?;
    drop(import);
    assert!(lane.is_busy());
    importer.trim()?;
    assert_eq!(card.wrong_words(), 0);
    assert!(free.abs_diff(card.free_bytes()) <= 4 * MIB);
    Ok(())
}
