//! Captures a cuBLAS product into a graph, and replays it on new inputs.

#![allow(unsafe_code)]

use std::error::Error;

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::CudaContext;
use cuvmm::{Allocator, Blas};

const M: usize = 1024;
const K: usize = 512;
const N: usize = 64;

const SHAPE: GemmConfig<f32> = GemmConfig {
    transa: CUBLAS_OP_N,
    transb: CUBLAS_OP_N,
    m: M as i32,
    n: N as i32,
    k: K as i32,
    alpha: 1.0,
    lda: M as i32,
    ldb: K as i32,
    beta: 0.0,
    ldc: M as i32,
};

fn main() -> Result<(), Box<dyn Error>> {
    let allocator = Allocator::new(0)?;
    let stream = CudaContext::new(0)?.new_stream()?;
    let memory = allocator.on(&stream)?;
    let blas = Blas::new(CudaBlas::new(stream.clone())?, &memory)?;

    let weights = memory.clone_htod(&vec![0.5f32; M * K])?;
    let mut input = memory.alloc_zeros::<f32>(K * N)?;
    let (graph, output) = memory.capture(|| {
        let mut output = memory.alloc_zeros::<f32>(M * N)?;
        // SAFETY: the shape is that of the three buffers.
        unsafe { blas.gemm(SHAPE, &weights, &input, &mut output) }?;
        Ok::<_, Box<dyn Error>>(output)
    })?;

    for value in [1.0, 2.0, 3.0] {
        stream.memcpy_htod(&vec![value; K * N], &mut input)?;
        // SAFETY: the graph keeps its buffers and its workspace, and `blas` is still here.
        unsafe { graph.launch() }?;
        let product = stream.clone_dtoh(&output)?;
        assert!(product.iter().all(|&entry| entry == 0.5 * value * K as f32));
        println!("input {value}: every entry is {}", product[0]);
    }

    let stats = allocator.stats();
    let [pool, workspace] = [stats.kept_bytes, stats.workspace_bytes].map(|it| it.current >> 20);
    println!("{pool} MiB in the graph's pool, and {workspace} MiB of workspace");
    Ok(())
}
