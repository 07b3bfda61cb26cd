//! Typed buffers that grow in place, and the methods that cudarc's slices have too.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};
use cuvmm::{Allocator, Error, StreamAllocator};

use crate::child::*;
use crate::ordering::Gate;

fn on_a_stream(work: impl FnOnce(StreamAllocator) -> Fallible) {
    in_children(Driver::Current, 1, || {
        work(Allocator::new(0)?.on(&CudaContext::new(0)?.new_stream()?)?)
    });
}

#[test]
fn new_elements_are_zeros_however_they_come() {
    on_a_stream(|memory| {
        let stream = memory.cuda_stream();
        drop(memory.clone_htod(&vec![7u8; 16 * MIB])?);
        let mut buffer = memory.growable_with_step::<[u8; 3]>(4 * MIB, 1)?;
        let shrinkings: [fn(&mut cuvmm::Growable<_>) -> _; 2] =
            [|it| it.truncate(1), |it| it.resize(1)];
        for shrink in shrinkings {
            buffer.resize(MIB)?;
            assert!(stream.clone_dtoh(&buffer.slice(1..)?)?.iter().all(|it| *it == [0; 3]));
            stream.memcpy_htod(&vec![[1; 3]; MIB], &mut buffer)?;
            shrink(&mut buffer)?;
        }
        buffer.resize(2)?;
        assert_eq!(
            (stream.clone_dtoh(&buffer)?, buffer.capacity()),
            (vec![[1; 3], [0; 3]], 2 * MIB / 3)
        );
        assert!(matches!(buffer.reserve(usize::MAX), Err(Error::PastMaximum { .. })));
        Ok(())
    });
}

#[test]
fn bytes_that_could_not_be_zeroed_as_they_were_cut_off_are_zeroed_as_they_return() {
    on_a_stream(|memory| {
        let (stream, mut buffer) = (memory.cuda_stream(), memory.growable::<u8>(MIB)?);
        buffer.resize(4)?;
        stream.memcpy_htod(&[1, 2, 3, 4], &mut buffer)?;
        stream.context().record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_NOT_MAPPED)));
        buffer.resize(1)?;
        buffer.resize(4)?;
        assert_eq!(stream.clone_dtoh(&buffer)?, [1, 0, 0, 0]);
        Ok(())
    });
}

#[test]
fn only_what_has_memory_can_be_sliced() {
    on_a_stream(|memory| {
        let (stream, mut cache) = (memory.cuda_stream(), memory.growable::<u32>(64 * MIB)?);
        cache.resize(4)?;
        [4..6, 100..102, 102..104].into_iter().try_for_each(|slot| cache.back(slot))?;
        stream.memcpy_htod(&[1, 2, 3, 4], &mut cache.slice_mut(100..104)?)?;
        cache.release(100..102)?;
        let can_slice = |range| cache.slice(range).is_ok();
        assert_eq!(
            [0..6, 0..7, 101..104, 102..104, MIB..MIB + 1].map(can_slice),
            [true, false, false, true, false]
        );
        assert_eq!(cache.slice(..)?.len(), 4);
        cache.back(100..102)?;
        assert_eq!(stream.clone_dtoh(&cache.slice(100..104)?)?, [0, 0, 3, 4]);
        Ok(())
    });
}

#[test]
fn a_shrinking_comes_after_another_streams_read_and_the_host_does_not_wait() {
    on_a_stream(|memory| {
        let (home, other) = (memory.cuda_stream(), memory.cuda_stream().context().new_stream()?);
        let mut copy = memory.allocator().on(&other)?.alloc_zeros::<u8>(1)?;
        let mut buffer = memory.growable::<u8>(64 * MIB)?;
        buffer.resize(8 * MIB)?;
        home.memcpy_htod(&[1], &mut buffer.slice_mut(7 * MIB..)?)?;
        let gate = Gate::on(&other);
        other.memcpy_dtod(&buffer.slice(7 * MIB..=7 * MIB)?, &mut copy)?;
        buffer.resize(0)?;
        buffer.resize(8 * MIB)?;
        gate.open();
        assert_eq!(other.clone_dtoh(&copy)?, [1]);
        Ok(())
    });
}

#[test]
fn a_graph_keeps_it_from_shrinking_and_keeps_its_memory_after_it() {
    on_a_stream(|memory| {
        let (stream, allocator) = (memory.cuda_stream(), memory.allocator());
        let (mut buffer, mut copy) =
            (memory.growable::<u8>(64 * MIB)?, memory.alloc_zeros::<u8>(1)?);
        buffer.resize(1)?;
        stream.memcpy_htod(&[5], &mut buffer)?;
        let mut capture = |buffer: &cuvmm::Growable<u8>| {
            memory.capture(|| Fallible::Ok(stream.memcpy_dtod(&buffer.slice(..1)?, &mut copy)?))
        };
        let graph = capture(&buffer)?;
        buffer.resize(8 * MIB)?;
        assert!(matches!(buffer.resize(1), Err(Error::Growable(_))) && buffer.len() == 8 * MIB);
        drop(graph);
        buffer.resize(1)?;

        let (graph, ()) = capture(&buffer)?;
        drop(buffer);
        allocator.trim()?;
        // SAFETY: the graph uses only buffers.
        unsafe { graph.launch() }?;
        assert_eq!(stream.clone_dtoh(&copy)?, [5]);
        drop((graph, copy));
        allocator.trim()?;
        assert_eq!(allocator.stats().address_bytes.current, 0);
        Ok(())
    });
}

#[test]
fn a_buffer_is_cloned_split_and_transmuted_and_its_errors_become_cudarcs() {
    on_a_stream(|memory| {
        let (stream, words) = (memory.cuda_stream(), memory.clone_htod(&[1u16, 2, 3])?);
        let (mut copy, (_, tail)) = (words.try_clone()?, words.split_at(1)?);
        // SAFETY: any bytes are integers.
        unsafe {
            stream.memcpy_htod(&[9u8], &mut copy.transmute_mut(1).ok_or("too short")?)?;
            assert!(
                [copy.transmute::<u32>(2), copy.transmute(usize::MAX)].iter().all(Option::is_none)
            );
        }
        assert_eq!(stream.clone_dtoh(&copy)?, [9, 2, 3]);
        assert_eq!(stream.clone_dtoh(&memory.clone_dtod(&tail)?)?, [2, 3]);
        let ported = || Ok::<_, DriverError>(memory.alloc_zeros::<u8>(1 << 40)?.len());
        assert_eq!(ported(), Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)));
        Ok(())
    });
}
