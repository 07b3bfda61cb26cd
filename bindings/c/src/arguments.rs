//! The caller's pointers.

use std::borrow::Cow;
use std::ffi::{CStr, c_char};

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
