//! Allocates, launches a kernel and reads the result back. It needs NVRTC, from the CUDA toolkit.

#![allow(unsafe_code)]

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::compile_ptx;
use cuvmm::Allocator;

const KERNEL: &str = r#"extern "C" __global__ void square(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] *= x[i];
}"#;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let allocator = Allocator::new(0)?;
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let square = context.load_module(compile_ptx(KERNEL)?)?.load_function("square")?;

    let memory = allocator.on(&stream)?;
    let mut numbers = memory.clone_htod(&[1.0f32, 2.0, 3.0])?;
    let mut launch = stream.launch_builder(&square);
    // SAFETY: the arguments are the kernel's, and it stays within the three numbers.
    unsafe { launch.arg(&mut numbers).arg(&3).launch(LaunchConfig::for_num_elems(3)) }?;
    println!("{:?}", stream.clone_dtoh(&numbers)?); // [1.0, 4.0, 9.0]
    Ok(())
}
