//! Warning of a Python that lacks the package, where PyTorch and CuPy keep their own allocators.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::driver::real_dlsym;
use crate::options::{OPTIONS, tell};

static IS_SETTLED: AtomicBool = AtomicBool::new(false);

/// The package has started in this process.
pub fn note_python_package() {
    IS_SETTLED.store(true, Relaxed);
}

/// The package starts with Python, so by the time of this call it would have.
pub(crate) fn warn_if_unserved() {
    if IS_SETTLED.swap(true, Relaxed) || !OPTIONS.has_switch {
        return;
    }
    // SAFETY: the name is a C string.
    if !unsafe { real_dlsym()(libc::RTLD_DEFAULT, c"Py_IsInitialized".as_ptr()) }.is_null() {
        tell(
            "warning: this Python has not loaded the package cuvmm, so PyTorch and CuPy keep their \
             own allocators: install it there with pip, and don't start Python with -S",
        );
    }
}
