//! Two inference sessions of the `ort` crate that take their device memory from cuvmm.
//!
//! `cargo run --example onnxruntime -- LIBONNXRUNTIME_SO MODEL_ONNX N...`, for a model with one
//! `f32` input of the shape `N...`.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::error::Error;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use cuvmm::{Allocator, Block, Stream};
use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
use ort::sys::{OrtAllocator, OrtMemoryInfo};
use ort::value::Tensor;

/// `cudaStreamLegacy`. A free names no stream, so all the work must be on one that we know, and
/// ONNX Runtime copies weights on this one whatever it is told.
const LEGACY_STREAM: *mut () = ptr::without_provenance_mut(1);

/// ONNX Runtime hands back the pointer to `functions`, which is that of the whole.
#[repr(C)]
struct Bridge {
    functions: OrtAllocator,
    info: MemoryInfo<'static>,
    allocator: Allocator,
    stream: Stream,
    blocks: Mutex<HashMap<u64, Block>>,
}

unsafe extern "system" fn alloc(this: *mut OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: `register` gave it a `Bridge` that is never freed.
    let bridge = unsafe { &*this.cast::<Bridge>() };
    let outcome = bridge.allocator.allocate(bytes, &bridge.stream);
    let Ok(block) = outcome.inspect_err(|error| eprintln!("{error}")) else {
        return ptr::null_mut();
    };
    let address = block.address();
    bridge.blocks.lock().unwrap_or_else(PoisonError::into_inner).insert(address, block);
    ptr::without_provenance_mut(address as usize)
}

unsafe extern "system" fn free(this: *mut OrtAllocator, pointer: *mut c_void) {
    // SAFETY: as in `alloc`.
    let bridge = unsafe { &*this.cast::<Bridge>() };
    let mut blocks = bridge.blocks.lock().unwrap_or_else(PoisonError::into_inner);
    blocks.remove(&(pointer.addr() as u64)).map(|block| bridge.allocator.free(block));
}

unsafe extern "system" fn reserve(this: *const OrtAllocator, bytes: usize) -> *mut c_void {
    // SAFETY: as in `alloc`.
    unsafe { alloc(this.cast_mut(), bytes) }
}

unsafe extern "system" fn info(this: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: as in `alloc`.
    unsafe { &*this.cast::<Bridge>() }.info.ptr()
}

fn register(environment: &Environment, allocator: &Allocator) -> ort::Result<()> {
    let device = allocator.device() as i32;
    let bridge = Box::into_raw(Box::new(Bridge {
        functions: OrtAllocator {
            version: ort::sys::ORT_API_VERSION,
            Alloc: Some(alloc),
            Free: Some(free),
            Info: Some(info),
            Reserve: Some(reserve),
        },
        info: MemoryInfo::new(
            AllocationDevice::CUDA,
            device,
            AllocatorType::Device,
            MemoryType::Default,
        )?,
        allocator: allocator.clone(),
        stream: allocator.default_stream(),
        blocks: Mutex::default(),
    }));
    // SAFETY: both pointers are valid, and the second stays so for good.
    unsafe {
        let status = (ort::api().RegisterAllocator)(environment.ptr().cast_mut(), bridge.cast());
        ort::Error::result_from_status(status)
    }
}

fn open(environment: &Environment, model: &str) -> ort::Result<Session> {
    // SAFETY: the legacy stream is never destroyed.
    let cuda = unsafe { ort::ep::CUDA::default().with_compute_stream(LEGACY_STREAM) };
    Session::builder(environment)?
        .with_execution_providers([cuda.build().error_on_failure()])?
        .with_env_allocators()?
        .commit_from_file(model)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [library, model, shape @ ..] = &arguments[..] else {
        return Err("give the path of libonnxruntime.so, a model, and its input's shape".into());
    };
    let shape = shape.iter().map(|size| size.parse()).collect::<Result<Vec<usize>, _>>()?;

    let (environment, allocator) = (ort::init_from(library)?.build()?, Allocator::new(0)?);
    register(&environment, &allocator)?;
    let report = |when: &str| {
        let stats = allocator.stats();
        let (live, held) = (stats.requested_bytes.all.current, stats.reserved_bytes.all.current);
        println!("{when}: {live} bytes live, {held} held");
    };

    let mut sessions = [open(&environment, model)?, open(&environment, model)?];
    report("two sessions");
    for session in &mut sessions {
        let ones = Tensor::from_array((shape.clone(), vec![1.0f32; shape.iter().product()]))?;
        let outputs = session.run(ort::inputs![ones])?;
        report(&format!("a run that gave {:?}", outputs[0].try_extract_tensor::<f32>()?.1.first()));
    }
    drop(sessions);
    report("no sessions");
    Ok(())
}
