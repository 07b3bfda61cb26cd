//! Ranges of a growable as DLPack tensors, for the Python package. None of it is promised.
//!
//! The deleters are here since a consumer may call one with no Python left to run in.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock};

use allocator::host::{HostGrowable, Loan};

use crate::growables::{find, range};
use crate::status::{Result, guarded};

const CUDA_DEVICE: c_int = 2;
const UNSIGNED: u8 = 1;
/// A consumer renames the capsule as it takes the tensor.
const UNUSED: &CStr = c"dltensor";

/// `DLManagedTensor` from `dlpack.h`, with its structs written out, and then what is ours.
#[repr(C)]
pub struct Tensor {
    data: u64,
    device: [c_int; 2],
    dimensions: i32,
    kind_and_bits: [u8; 2],
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
    manager: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    len_and_stride: [i64; 2],
    loan: Loan,
}

/// Python's `PyCapsule_IsValid` and `PyCapsule_GetPointer`.
type IsValid = unsafe extern "C" fn(capsule: *mut c_void, name: *const c_char) -> c_int;
type GetPointer = unsafe extern "C" fn(capsule: *mut c_void, name: *const c_char) -> *mut Tensor;

static CAPSULES: OnceLock<(IsValid, GetPointer)> = OnceLock::new();

/// `HostGrowable::lend`, as a tensor of bytes or null. A `stream` of -1 is none.
///
/// # Safety
/// As for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_lend(
    growable: u64,
    offset: usize,
    bytes: usize,
    stream: isize,
) -> *mut Tensor {
    // SAFETY: the caller's promise.
    guarded(|| unsafe { lend(&find(growable)?, range(offset, bytes), stream) })
        .unwrap_or(ptr::null_mut())
}

/// The same for the range of another tensor, which works after the growable's handle has been destroyed.
///
/// # Safety
/// As for that, and `tensor` must be live and from one of these two functions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_lend_again(
    tensor: *const Tensor,
    stream: isize,
) -> *mut Tensor {
    // SAFETY: the caller's promise.
    let (growable, range) = unsafe { &*tensor }.loan.source();
    // SAFETY: as above.
    guarded(|| unsafe { lend(&growable, range, stream) }).unwrap_or(ptr::null_mut())
}

/// # Safety
/// As for `HostGrowable::lend`.
unsafe fn lend(
    growable: &Arc<HostGrowable>,
    range: Range<usize>,
    stream: isize,
) -> Result<*mut Tensor> {
    let (offset, bytes) = (range.start, range.len());
    // SAFETY: the caller's promise.
    let loan = unsafe { growable.lend(range, usize::try_from(stream).ok()) }?;
    let tensor = Box::into_raw(Box::new(Tensor {
        data: growable.address() + offset as u64,
        device: [CUDA_DEVICE, growable.device() as c_int],
        dimensions: 1,
        kind_and_bits: [UNSIGNED, 8],
        lanes: 1,
        shape: ptr::null(),
        strides: ptr::null(),
        byte_offset: 0,
        manager: ptr::null_mut(),
        deleter: cuvmm_python_end_loan,
        len_and_stride: [bytes as i64, 1],
        loan,
    }));
    // SAFETY: it has just been made, and stays where it is until it is deleted.
    unsafe {
        (*tensor).shape = (&raw const (*tensor).len_and_stride).cast();
        (*tensor).strides = (*tensor).shape.add(1);
    }
    Ok(tensor)
}

/// # Safety
/// `tensor` must be from `cuvmm_python_lend`, and this its last use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_end_loan(tensor: *mut Tensor) {
    // SAFETY: the caller's promise.
    let tensor = unsafe { Box::from_raw(tensor) };
    guarded(|| {
        drop(tensor);
        Ok(())
    });
}

/// Gives the name for a capsule with a tensor. Its destructor is the next function.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_python_capsule_name(is_valid: IsValid, get: GetPointer) -> *const c_char {
    CAPSULES.get_or_init(|| (is_valid, get));
    UNUSED.as_ptr()
}

/// # Safety
/// Only Python may call it, for such a capsule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_end_capsule(capsule: *mut c_void) {
    let Some((is_valid, get)) = CAPSULES.get() else { return };
    // SAFETY: under that name the capsule still owns its tensor.
    unsafe {
        if is_valid(capsule, UNUSED.as_ptr()) != 0 {
            cuvmm_python_end_loan(get(capsule, UNUSED.as_ptr()));
        }
    }
}
