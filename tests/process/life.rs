//! The end of a process, and its forks.

use std::sync::mpsc;
use std::{mem, process, thread};

use cudarc::driver::{CudaContext, sys};
use cuvmm::{Allocator, Contents, Error, MappedRange, Observer, ObserverResult};

use crate::child::*;

/// Runs the function on the stand-in and, as an ignored test, on the real driver.
macro_rules! on_both_drivers {
    ($($test:ident, $count:literal times;)*) => {$(
        mod $test {
            use super::*;

            #[test]
            fn stand_in() {
                in_children(Driver::Current, $count, || $test(Driver::Current));
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                in_children(Driver::Real, $count, || $test(Driver::Real));
            }
        }
    )*};
}

on_both_drivers! {
    an_exit_with_live_blocks_and_pending_work_is_clean, 100 times;
    a_forked_child_frees_nothing_and_gets_errors, 1 times;
}

fn an_exit_with_live_blocks_and_pending_work_is_clean(driver: Driver) -> Fallible {
    static LAST: std::sync::Mutex<Option<(Allocator, cuvmm::Block)>> = std::sync::Mutex::new(None);
    extern "C" fn drop_last() {
        if let Some((allocator, block)) = LAST.lock().unwrap().take() {
            allocator.free(block).unwrap();
        }
    }
    // SAFETY: it is a plain function. It comes first, so it runs after the driver's own.
    unsafe { libc::atexit(drop_last) };
    let last = Allocator::new(0)?;
    *LAST.lock()? = Some((last.clone(), last.allocate(MIB, &last.default_stream())?));
    drop(last);

    let (allocator, stream) = (Allocator::new(0)?, CudaContext::new(0)?.new_stream()?);
    let (memory, (started, start)) = (allocator.on(&stream)?, mpsc::channel());
    thread::spawn(move || {
        let stream = allocator.default_stream();
        while let Ok(block) = allocator.allocate(8 * MIB, &stream) {
            let _ = (allocator.free(block), allocator.trim(), started.send(()));
        }
    });
    start.recv()?;
    let mut live = memory.alloc_zeros::<u8>(if driver == Driver::Real { 1024 } else { 1 } * MIB)?;
    if driver == Driver::Current {
        static NEVER_SET: u32 = 0;
        let flag = (&raw const NEVER_SET).addr() as u64;
        // cudarc's name for it differs by version.
        type Wait = unsafe extern "C" fn(sys::CUstream, u64, u32, u32) -> u32;
        // SAFETY: the signature is the stand-in's, which reads the host's word.
        unsafe {
            let driver = libloading::Library::new("libcuda.so")?;
            assert_eq!(
                driver.get::<Wait>("cuStreamWaitValue32_v2")?(stream.cu_stream(), flag, 1, 0),
                0
            );
        }
    }
    (0..100).try_for_each(|_| stream.memset_zeros(&mut live))?;
    drop(memory.alloc_zeros::<u8>(8 * MIB)?);
    process::exit(0)
}

/// Keeps its thread inside the allocator's lock until it is told to go on.
struct Gate(mpsc::Sender<()>, mpsc::Receiver<()>);

impl Observer for Gate {
    fn mapped(&mut self, _: &MappedRange) -> ObserverResult {
        let _ = (self.0.send(()), self.1.recv());
        Ok(())
    }

    fn unmapping(&mut self, _: &MappedRange) -> ObserverResult {
        Ok(())
    }
}

/// The stand-in aborts if the child calls it.
fn a_forked_child_frees_nothing_and_gets_errors(_: Driver) -> Fallible {
    let (allocator, queue) = (Allocator::new(0)?, CudaContext::new(0)?.new_stream()?);
    let (stream, pool) = (allocator.stream(&queue)?, allocator.pool("a").exportable(true).build()?);
    let buffer = pool.on(&queue)?.clone_htod(&[1u8, 2, 3])?;
    let (block, other) = (allocator.allocate(MIB, &stream)?, queue.context().new_stream()?);
    other.clone_dtoh(&buffer)?;
    let ((entered, is_inside), (go_on, gate)) = (mpsc::channel(), mpsc::channel());
    let holder = allocator.clone();
    let holder = thread::spawn(move || drop(holder.observe(Gate(entered, gate))));
    is_inside.recv()?;

    // SAFETY: the child ends without returning, and glibc's heap works in it.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refusals = [
            allocator.allocate(512, &stream).map(drop),
            pool.allocate(512, &stream).map(drop),
            allocator.record_stream(&block, &stream),
            allocator.stream(&queue).map(drop),
            allocator.trim().map(drop),
            allocator.configure("limit:1GiB"),
            allocator.capture(&stream, || Ok(())).map(drop),
            buffer.export().map(drop),
            // SAFETY: it does nothing.
            unsafe { pool.sleep(Contents::Save) },
            Allocator::new(0).map(drop),
        ];
        let is_right = refusals.iter().all(|it| matches!(it, Err(Error::Forked)))
            && allocator.free(block).is_ok();
        drop((buffer, pool, stream, allocator));
        mem::forget((queue, other));
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!is_right)) };
    }
    let mut status = -1;
    // SAFETY: writes to a local.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    drop(go_on);
    holder.join().unwrap();
    assert_eq!(queue.clone_dtoh(&buffer)?, [1, 2, 3]);
    Ok(())
}
