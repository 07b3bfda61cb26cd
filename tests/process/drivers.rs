//! A current driver, one that lacks the virtual memory functions, and a toolkit's stub.

use cudarc::driver::CudaContext;
use cuvmm::{Allocator, Backend, Contents, Error, FallbackReason};

use crate::child::*;

/// Buffers on two streams, a request that takes their gaps, a graph and a trim.
fn use_buffers(allocator: &Allocator) -> Fallible {
    let context = CudaContext::new(0)?;
    let (stream, other, free) =
        (context.new_stream()?, context.new_stream()?, context.mem_get_info()?.0);
    let memory = allocator.on(&stream)?;
    let [gap, ones, last] = [0, 1, 2].map(|value| memory.clone_htod(&vec![value; 32 * MIB]));
    let (ones, mut copy) = (ones?, memory.alloc_zeros::<u8>(32 * MIB)?);
    other.memcpy_dtod(&ones, &mut copy)?;
    drop((gap, last));
    let wide = memory.alloc_zeros::<u8>(64 * MIB)?;
    assert_eq!(allocator.stats().chunks.moved > 0, allocator.backend() == Backend::Vmm);

    let (graph, output) = memory.capture(|| -> Fallible<_> {
        let mut output = memory.alloc_zeros::<u8>(3)?;
        stream.memcpy_dtod(&copy.slice(..2)?, &mut output)?;
        Ok(output)
    })?;
    // SAFETY: the graph uses only buffers, and no other stream does any more.
    unsafe { graph.launch() }?;
    assert_eq!(stream.clone_dtoh(&output)?, [1, 1, 0]);
    drop((graph, output, wide, ones, copy));
    allocator.trim()?;
    assert_eq!(context.mem_get_info()?.0, free);
    Ok(())
}

#[test]
fn a_current_driver_serves_buffers_on_either_backend() {
    in_children(Driver::Current, 1, || {
        assert_eq!(Allocator::new(0)?.backend(), Backend::Vmm);
        let backends = [Backend::Vmm, Backend::Fallback];
        backends
            .into_iter()
            .try_for_each(|it| use_buffers(&Allocator::builder().backend(it).build()?))
    });
}

#[test]
fn a_sleeping_buffer_is_refused_and_comes_back() {
    in_children(Driver::Current, 1, || {
        let (stream, pool) =
            (CudaContext::new(0)?.new_stream()?, Allocator::new(0)?.pool("a").build()?);
        let buffer = pool.on(&stream)?.clone_htod(&[1u8, 2, 3])?;
        // SAFETY: no other thread uses the pool, and the contents are saved.
        unsafe { pool.sleep(Contents::Save) }?;
        assert!(matches!(buffer.with_cuda_slice(|_| ()), Err(Error::Asleep(_))));
        assert_eq!(cudarc::driver::DevicePtr::device_ptr(&buffer, &stream).0, 0);
        assert!(stream.synchronize().is_err());
        pool.wake()?;
        assert_eq!(stream.clone_dtoh(&buffer)?, [1, 2, 3]);
        Ok(())
    });
}

#[test]
fn driver_10_1_gets_the_fallback() {
    in_children(Driver::Old, 1, || {
        let allocator = Allocator::new(0)?;
        assert_eq!(allocator.fallback_reason(), Some(FallbackReason::OldDriver(10010)));
        let block = allocator.allocate(64 * MIB, &allocator.default_stream())?;
        let (graph, ()) = allocator.capture(&per_thread(&allocator)?, || Ok::<_, Error>(()))?;
        drop(graph);
        allocator.free(block)?;
        assert_eq!(allocator.trim()?, 64 * MIB);
        Ok(())
    });
}

fn per_thread(allocator: &Allocator) -> cuvmm::Result<cuvmm::Stream> {
    // SAFETY: a default stream is never destroyed.
    unsafe { allocator.raw_stream(std::ptr::without_provenance_mut(2)) }
}

#[test]
fn a_toolkits_stub_is_named() {
    in_children(Driver::Stub, 1, || {
        assert!(matches!(Allocator::new(0), Err(Error::StubDriver)));
        Ok(())
    });
}

#[cfg(feature = "cli")]
#[test]
fn a_replay_says_when_it_simulates_for_a_driver_that_is_there() {
    in_children(Driver::Stub, 1, || {
        let log = tempfile::NamedTempFile::new()?;
        std::fs::write(&log, "Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x200,512,0\n")?;
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_cuvmm"));
        let output = command.args(["replay", "--json"]).arg(log.path()).output()?;
        let warning = String::from_utf8(output.stderr)?;
        assert!(output.status.success(), "{warning}");
        assert!(
            warning.contains("so this is a simulation") && warning.contains("stub"),
            "{warning}"
        );
        Ok(())
    });
}
