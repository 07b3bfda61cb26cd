//! The caller's pointers and handles.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::status::{Failure, Result};

/// # Safety
/// `pointer` must be null, or a C string that outlives the result.
pub(crate) unsafe fn c_text<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    if pointer.is_null() {
        return Err(Failure::invalid(format!("the {name} is null")));
    }
    // SAFETY: passed on to the caller.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

/// # Safety
/// As for [`c_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<Cow<'a, str>> {
    // SAFETY: passed on to the caller.
    unsafe { c_text(pointer, name) }.map(CStr::to_string_lossy)
}

/// # Safety
/// `output` must be null or writable.
pub(crate) unsafe fn put<T>(output: *mut T, value: T) {
    if !output.is_null() {
        // SAFETY: passed on to the caller.
        unsafe { output.write(value) };
    }
}

/// A handle for `output`, which can't be done without. It is never 0, and never given again.
pub(crate) fn new_handle(output: *mut u64, of: &str) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if output.is_null() {
        return Err(Failure::invalid(format!("the place for the {of}'s handle is null")));
    }
    Ok(NEXT.fetch_add(1, Ordering::Relaxed))
}
