//! What other threads can do while one is in the driver, growing.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use cudarc::driver::CudaContext;
use cuvmm::Allocator;

use crate::child::*;

/// Met when the growth has reached the driver, and again to let it go on.
static MEETING: Barrier = Barrier::new(2);

extern "C" fn pause() {
    MEETING.wait();
    MEETING.wait();
}

#[test]
fn caches_serve_other_threads_during_a_growth_and_a_trim_waits() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let (queue, pool) = (context.new_stream()?, allocator.pool("a").build()?);
        let (stream, memory) = (allocator.stream(&queue)?, allocator.on(&queue)?);
        let other = allocator.stream(&context.new_stream()?)?;
        let _neighbours = [allocator.allocate(8, &stream)?, pool.allocate(8, &stream)?];
        // SAFETY: that is the stand-in's variable, which no other thread uses yet.
        unsafe {
            let driver = libloading::Library::new("libcuda.so")?;
            **driver.get::<*mut extern "C" fn()>("before_next_chunk")? = pause;
        }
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
