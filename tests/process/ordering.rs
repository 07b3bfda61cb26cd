//! Safe programs that try to get at a buffer's memory out of turn.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, DriverError, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;
use cuvmm::{Allocator, Buffer, StreamAllocator};

use crate::child::*;

/// Stands for a kernel that runs until it is told to end.
pub struct Gate(&'static AtomicU32);

impl Gate {
    pub fn on(stream: &CudaStream) -> Self {
        type Wait = unsafe extern "system" fn(sys::CUstream, *mut u32, u32, u32) -> u32;
        let flag = &*Box::leak(Box::new(AtomicU32::new(0)));
        stream.context().bind_to_thread().unwrap();
        // SAFETY: the signature is the stand-in's, and the flag is never freed.
        unsafe {
            let driver = libloading::Library::new("libcuda.so").unwrap();
            let wait = driver.get::<Wait>("cuStreamWaitValue32_v2").unwrap();
            assert_eq!(wait(stream.cu_stream(), flag.as_ptr(), 1, 0), 0);
        }
        Self(flag)
    }

    pub fn open(&self) {
        self.0.store(1, Ordering::SeqCst);
    }

    fn open_soon(self) {
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            self.open();
        });
    }
}

/// The next owner of `source`'s memory writes it while the copy to `copy` is still held back.
fn assert_copy_survives(
    memory: &StreamAllocator,
    source: Buffer<u8>,
    copy: &Buffer<u8>,
    gate: Gate,
) -> Fallible {
    drop(source);
    let _next = memory.alloc_zeros::<u8>(1)?;
    gate.open();
    memory.cuda_stream().context().synchronize()?;
    assert_eq!(memory.cuda_stream().clone_dtoh(copy)?, [1]);
    Ok(())
}

#[test]
fn a_use_that_cannot_be_ordered_is_refused() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let (home, other) = (context.new_stream()?, context.new_stream()?);
        let source = allocator.on(&home)?.clone_htod(&[1u8])?;
        let mut copy = allocator.on(&other)?.alloc_zeros::<u8>(1)?;
        home.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        assert!(other.memcpy_dtod(&source, &mut copy).is_err());
        assert_eq!(
            context.check_err(),
            Err(DriverError(CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION))
        );
        home.end_capture(
            CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH,
        )?;
        assert_eq!(other.clone_dtoh(&copy)?, [0]);
        drop((source, copy));
        assert_eq!(allocator.stats().allocation.all.current, 0);
        Ok(())
    });
}

#[test]
fn a_loans_reader_is_waited_for_even_where_cudarc_would_not() {
    in_children(Driver::Current, 1, || {
        let context = CudaContext::new(0)?;
        let memory = Allocator::new(0)?.on(&context.default_stream())?;
        for leaves_an_error in [false, true] {
            let reader = if leaves_an_error { context.clone() } else { CudaContext::new(0)? }
                .new_stream()?;
            let (source, mut copy) = (memory.clone_htod(&[1u8])?, memory.alloc_zeros::<u8>(1)?);
            let gate = Gate::on(&reader);
            source.with_cuda_slice(|slice| {
                reader.memcpy_dtod(slice, &mut copy).unwrap();
                if leaves_an_error {
                    context.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
                }
            })?;
            assert_eq!(context.check_err().is_err(), leaves_an_error);
            assert_copy_survives(&memory, source, &copy, gate)?;
        }
        Ok(())
    });
}

#[test]
fn memory_with_a_use_that_nothing_could_fence_outlives_the_allocator() {
    in_children(Driver::Current, 1, || {
        let context = CudaContext::new(0)?;
        // SAFETY: the test orders its own work.
        unsafe { context.disable_event_tracking() };
        let (home, unknown) = (context.new_stream()?, context.new_stream()?);
        let mut copy = Allocator::new(0)?.on(&unknown)?.alloc_zeros::<u8>(1)?;
        let memory = Allocator::new(0)?.on(&home)?;
        let (source, gate) = (memory.clone_htod(&[1u8])?, Gate::on(&unknown));
        memory.capture(|| -> Fallible { Ok(unknown.memcpy_dtod(&source, &mut copy)?) })?;
        drop((source, memory));
        gate.open();
        assert_eq!(unknown.clone_dtoh(&copy)?, [1]);
        Ok(())
    });
}

#[test]
fn work_that_arrives_as_a_capture_begins_has_run_inside_it() {
    in_children(Driver::Current, 1, || {
        let context = CudaContext::new(0)?;
        let (home, reader) = (context.new_stream()?, context.new_stream()?);
        let (memory, first) = (Allocator::new(0)?.on(&home)?, Gate::on(&home));
        let same = memory.clone();
        let late = thread::spawn(move || {
            thread::sleep(Duration::from_millis(100));
            let second = Gate::on(same.cuda_stream());
            let ones = same.clone_htod(&[1u8]).unwrap();
            first.open();
            second.open_soon();
            ones
        });
        let read = || -> Fallible<_> { Ok(reader.clone_dtoh(&late.join().unwrap())?) };
        assert_eq!(memory.capture(read)?.1, [1]);
        Ok(())
    });
}

#[test]
fn a_use_from_a_threads_last_destructor_is_waited_for() {
    struct Last(Cell<Option<Box<dyn FnOnce()>>>);

    impl Drop for Last {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }

    thread_local!(static LAST: Last = const { Last(Cell::new(None)) });
    in_children(Driver::Current, 1, || {
        let context = CudaContext::new(0)?;
        let memory = Allocator::new(0)?.on(&context.new_stream()?)?;
        let source = Arc::new(memory.clone_htod(&[1u8])?);
        let copy = Allocator::new(0)?.on(&context.default_stream())?.alloc_zeros::<u8>(1)?;
        let ((sender, gates), to, from) =
            (std::sync::mpsc::channel(), copy.address(), source.clone());
        let exiting = move || {
            let (stream, early) = (context.per_thread_stream(), from.clone());
            let at_exit = move || {
                let ((address, _after), gate) = (from.device_ptr(&stream), Gate::on(&stream));
                // SAFETY: each buffer has a byte.
                unsafe {
                    cudarc::driver::result::memcpy_dtod_async(to, address, 1, stream.cu_stream())
                }
                .unwrap();
                sender.send(gate).unwrap();
            };
            // Destructors run in reverse, so this one comes after the allocator's.
            LAST.with(|last| last.0.set(Some(Box::new(at_exit))));
            context.per_thread_stream().clone_dtoh(&*early).unwrap();
        };
        thread::spawn(exiting).join().unwrap();
        assert_copy_survives(&memory, Arc::into_inner(source).unwrap(), &copy, gates.recv()?)
    });
}

#[test]
fn an_exports_descriptors_are_closed_on_exec() {
    in_children(Driver::Current, 1, || {
        let allocator = Allocator::new(0)?;
        let pool = allocator.pool("a").exportable(true).build()?;
        let export = allocator.export(&pool.allocate(MIB, &allocator.default_stream())?)?;
        // SAFETY: it only reads the flags of an open descriptor.
        let flags = unsafe { libc::fcntl(export.descriptors()[0].as_raw_fd(), libc::F_GETFD) };
        assert_eq!(flags, libc::FD_CLOEXEC);
        Ok(())
    });
}

#[test]
fn a_capture_keeps_each_buffer_that_it_uses_from_any_stream() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let (memory, far) =
            (allocator.on(&context.new_stream()?)?, allocator.on(&context.new_stream()?)?);
        let (own, lent) = (memory.clone_htod(&[1u8])?, far.clone_htod(&[2u8])?);
        let (argument, mut output) = (far.clone_htod(&[3u8])?, memory.alloc_zeros::<u8>(2)?);
        let (graph, ()) = memory.capture(|| -> Fallible {
            memory.cuda_stream().memcpy_dtod(&own, &mut output.slice_mut(..1)?)?;
            memory.cuda_stream().memcpy_dtod(&lent, &mut output.slice_mut(1..)?)?;
            // A loan's events would cross the capture's edge.
            assert!(matches!(argument.with_cuda_slice(|_| ()), Err(cuvmm::Error::Capture(_))));
            thread::scope(|scope| scope.spawn(|| argument.with_cuda_slice(|_| ())).join())
                .unwrap()?;
            Ok(())
        })?;
        drop((own, lent, argument));
        assert_eq!(allocator.stats().pending_bytes.current, 2 * 512);
        let _next = [&memory, &far].map(|it| it.clone_htod(&[9u8; 2048]));
        // SAFETY: the graph uses only buffers, and no other stream does any more.
        unsafe { graph.launch() }?;
        assert_eq!(memory.cuda_stream().clone_dtoh(&output)?, [1, 2]);
        Ok(())
    });
}

#[test]
fn a_capture_keeps_the_kernel_arguments_of_its_own_thread() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let kernel = context.load_module(Ptx::from_src(""))?.load_function("any")?;
        let (memory, far) =
            (allocator.on(&context.new_stream()?)?, allocator.on(&context.new_stream()?)?);
        let (ours, theirs) = (far.alloc_zeros::<u8>(512)?, far.alloc_zeros::<u8>(1024)?);
        let (_graph, ()) = memory.capture(|| -> Fallible {
            memory.cuda_stream().launch_builder(&kernel).arg(&ours);
            let elsewhere = || _ = far.cuda_stream().launch_builder(&kernel).arg(&theirs);
            thread::scope(|scope| scope.spawn(elsewhere).join()).unwrap();
            Ok(())
        })?;
        drop((ours, theirs));
        assert_eq!(allocator.stats().pending_bytes.current, 512);
        Ok(())
    });
}

#[test]
fn a_buffer_outlasts_a_copy_on_a_stream_that_the_allocator_does_not_know() {
    in_children(Driver::Current, 1, || {
        let (context, allocator) = (CudaContext::new(0)?, Allocator::new(0)?);
        let (memory, other) = (allocator.on(&context.new_stream()?)?, context.new_stream()?);
        let source = memory.clone_htod(&[1u8])?;
        let mut copy = memory.alloc_zeros::<u8>(1)?;
        let gate = Gate::on(&other);
        other.memcpy_dtod(&source, &mut copy)?;
        assert_copy_survives(&memory, source, &copy, gate)
    });
}
