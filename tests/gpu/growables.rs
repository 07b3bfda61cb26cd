//! Buffers that grow in place, under kernels, cuBLAS and other streams.

#![allow(unsafe_code)]

use cuvmm::Allocator;

use crate::card::*;

#[test]
#[ignore = "needs a GPU"]
fn steps_pass_between_a_growable_and_blocks_behind_queued_work() -> Fallible {
    let card = Card::take();
    let allocator = Allocator::builder().limit(512 * MIB).chunk_size(8 * MIB).build()?;
    let (lane, other) = (card.lane(&allocator), card.lane(&allocator));
    let mut buffer = allocator.on(&lane.queue)?.growable_with_step::<u8>(GIB, 8 * MIB)?;
    buffer.record_stream(&other.queue)?;
    for _ in 0..3 {
        buffer.resize(400 * MIB)?;
        let seed = card.write_at(&lane.queue, buffer.address(), buffer.len());
        other.queue.join(&lane.queue)?;
        other.stall(30);
        card.check_at(&other.queue, buffer.address(), buffer.len(), seed);
        buffer.resize(0)?;
        assert!(other.is_busy(), "the host has waited");
        lane.cycle(500 * MIB);
    }
    assert_eq!(card.wrong_words(), 0);
    Ok(())
}

#[test]
#[cfg(feature = "cublas")]
#[ignore = "needs a GPU"]
fn cublas_sums_it_across_its_steps() -> Fallible {
    use cudarc::cublas::{Asum, AsumConfig, CudaBlas};

    let card = Card::take();
    let queue = card.queue();
    let (blas, mut column) =
        (CudaBlas::new(queue.clone())?, Allocator::new(0)?.on(&queue)?.growable(64 * MIB)?);
    for len in [MIB / 2, 3 * MIB] {
        column.resize(len)?;
        queue.memcpy_htod(&[2.0f32; 8], &mut column.slice_mut(len - 8..)?)?;
    }
    let mut sum = 0.0;
    // SAFETY: the count is the column's length.
    unsafe { blas.asum(AsumConfig { n: column.len() as i32, incx: 1 }, &column, &mut sum) }?;
    assert_eq!(sum, 32.0);
    Ok(())
}
