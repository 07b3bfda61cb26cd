//! What other threads can do while one is in the driver, growing.

use std::sync::{Barrier, Once};
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaContext;
use cuvmm::{Allocator, Error};
use libloading::Library;

use crate::child::*;

/// Met when the growth has reached the driver, and again to let it go on.
static MEETING: Barrier = Barrier::new(2);

fn before_each_chunk(action: extern "C" fn() -> bool) -> Fallible {
    // SAFETY: that is the stand-in's variable, which no other thread uses yet.
    unsafe { **Library::new("libcuda.so")?.get::<*mut _>("before_each_chunk")? = action };
    Ok(())
}

extern "C" fn pause_once() -> bool {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| [0; 2].into_iter().for_each(|_| _ = MEETING.wait()));
    true
}

#[test]
fn caches_serve_other_threads_during_a_growth_and_a_trim_waits() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let (queue, pool) = (context.new_stream()?, allocator.pool("a").build()?);
        let (stream, memory) = (allocator.stream(&queue)?, allocator.on(&queue)?);
        let other = allocator.stream(&context.new_stream()?)?;
        let _neighbours = [allocator.allocate(8, &stream)?, pool.allocate(8, &stream)?];
        before_each_chunk(pause_once)?;
        thread::scope(|scope| {
            let grower = scope.spawn(|| allocator.allocate(64 * MIB, &other));
            MEETING.wait();
            let block = allocator.allocate(8, &stream)?;
            allocator.record_stream(&block, &other)?;
            allocator.free(block)?;
            allocator.free(pool.allocate(8, &stream)?)?;
            assert_eq!(queue.clone_dtoh(&memory.alloc_zeros::<u8>(1)?)?, [0]);
            assert_eq!(allocator.stats().reserved_bytes.all.current, 4 * MIB);

            let trimmer = scope.spawn(|| allocator.trim());
            thread::sleep(Duration::from_millis(50));
            assert!(!trimmer.is_finished());
            MEETING.wait();
            assert_eq!((grower.join().unwrap()?.len(), trimmer.join().unwrap()?), (64 * MIB, 0));
            Ok(())
        })
    });
}

extern "C" fn refuse_slowly() -> bool {
    thread::sleep(Duration::from_millis(5));
    false
}

#[test]
fn frees_during_its_growths_do_not_keep_a_request_waiting_for_ever() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let queue = context.new_stream()?;
        let (stream, other) = (allocator.stream(&queue)?, allocator.default_stream());
        let blocks = (0..4096).map(|_| allocator.allocate(8, &stream));
        let mut blocks = blocks.collect::<Result<Vec<_>, _>>()?;
        before_each_chunk(refuse_slowly)?;
        thread::scope(|scope| {
            let grower = scope.spawn(|| allocator.allocate(64 * MIB, &other));
            while !grower.is_finished() {
                allocator.free(blocks.pop().expect("the request outlasted the frees"))?;
                thread::sleep(Duration::from_millis(1));
            }
            assert!(matches!(grower.join().unwrap(), Err(Error::OutOfMemory(_))));
            Ok(())
        })
    });
}
