//! Functions with the signatures of ONNX Runtime's external allocator.
//!
//! With one, it does all its work on the legacy default stream. It names no device, and allocates on
//! threads whose current device is not the inference session's.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io::{self, Write};
use std::ptr;

use crate::blocks;
use crate::devices::{self, CUVMM_CURRENT_DEVICE, CUVMM_MAX_DEVICES, DEVICES};
use crate::status::{Result, guarded};

/// The signature of cuvmm_ort_alloc.
pub type OrtAlloc = Option<extern "C" fn(bytes: usize) -> *mut c_void>;

/// The host knows nothing of the last error, so the cause goes to standard error too.
fn aloud<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    guarded(|| body().inspect_err(|it| drop(writeln!(io::stderr(), "cuvmm: {}", it.message))))
}

thread_local! {
    /// Unless it is negative, it overrides the device that a function is bound to.
    pub(crate) static CHOSEN_DEVICE: Cell<c_int> = const { Cell::new(-1) };
}

extern "C" fn alloc_on<const DEVICE: c_int>(bytes: usize) -> *mut c_void {
    let device = Some(CHOSEN_DEVICE.get()).filter(|&chosen| chosen >= 0).unwrap_or(DEVICE);
    // SAFETY: the legacy stream is never destroyed.
    aloud(|| unsafe { blocks::allocate(device, bytes, ptr::null_mut()) }).unwrap_or(ptr::null_mut())
}

macro_rules! for_devices {
    ($($eight:literal)*) => { [$(for_devices!(@ $eight: 0 1 2 3 4 5 6 7)),*] };
    (@ $eight:literal: $($one:literal)*) => { [$(Some(alloc_on::<{ 8 * $eight + $one }>)),*] };
}

/// For `gpu_external_alloc`: allocates on the legacy default stream of the current device. With more
/// than one device, use cuvmm_ort_alloc_for. These functions also write failures to standard error.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_ort_alloc(bytes: usize) -> *mut c_void {
    alloc_on::<CUVMM_CURRENT_DEVICE>(bytes)
}

/// A function like cuvmm_ort_alloc that always allocates on `device`, or null on failure.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_ort_alloc_for(device: c_int) -> OrtAlloc {
    const FUNCTIONS: [[OrtAlloc; 8]; CUVMM_MAX_DEVICES / 8] = for_devices!(0 1 2 3 4 5 6 7);
    guarded(|| devices::ordinal(device)).and_then(|ordinal| FUNCTIONS.as_flattened()[ordinal])
}

/// For `gpu_external_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_ort_free(pointer: *mut c_void) {
    aloud(|| blocks::free(pointer));
}

/// For `gpu_external_empty_cache`: trims every device.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_ort_empty_cache() {
    for allocator in DEVICES.all().filter(|_| !devices::is_forked()) {
        aloud(|| Ok(allocator.trim_to(0)?));
    }
}
