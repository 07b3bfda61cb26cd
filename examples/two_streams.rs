//! One stream uploads batches while another adds them up. It needs NVRTC, from the CUDA toolkit.

#![allow(unsafe_code)]

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::compile_ptx;
use cuvmm::Allocator;

const LEN: u32 = 1 << 20;

const KERNEL: &str = r#"extern "C" __global__ void add(int* total, const int* batch, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) total[i] += batch[i];
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let allocator = Allocator::new(0)?;
    let context = CudaContext::new(0)?;
    let (upload, compute) = (context.new_stream()?, context.new_stream()?);
    let add = context.load_module(compile_ptx(KERNEL)?)?.load_function("add")?;

    let uploads = allocator.on(&upload)?;
    let mut total = allocator.on(&compute)?.alloc_zeros::<i32>(LEN as usize)?;
    for number in 1..=100 {
        let batch = uploads.clone_htod(&vec![number; LEN as usize])?;

        // A launch doesn't tell a buffer which stream it is on, so these two lines do.
        batch.record_stream(&compute)?;
        compute.join(&upload)?;

        let mut launch = compute.launch_builder(&add);
        launch.arg(&mut total).arg(&batch).arg(&LEN);
        // SAFETY: the arguments are the kernel's, and both buffers have `LEN` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(LEN)) }?;
        // The batch is dropped here. Its memory is used again only once the kernel has run.
    }

    // A copy does name its stream, so it waits for `compute` by itself.
    let total = upload.clone_dtoh(&total)?;
    assert!(total.iter().all(|&sum| sum == 5050));
    println!("every sum is 5050, in {} MiB", allocator.stats().reserved_bytes.all.peak >> 20);
    Ok(())
}
