//! Reading and changing the settings.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::ptr;

use crate::arguments::text;
use crate::devices::{self, DEVICES};
use crate::status::{Failure, Status, c_string, guarded, status_of};

/// Changes settings, from a text like that of CUVMM_CONF. If one is refused, none changes. The
/// backend can be chosen only before the device's allocator has been made.
///
/// # Safety
/// `settings` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_configure(device: c_int, settings: *const c_char) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let settings = unsafe { text(settings, "text of the settings") }?;
        Ok(devices::make(device, &settings)?.configure(&settings)?)
    })
}

/// Sets the most of the device's memory to hold, and trims what is above it. SIZE_MAX is no limit.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_set_limit(device: c_int, bytes: usize) -> Status {
    status_of(|| {
        let limit = if bytes == usize::MAX { "none".into() } else { format!("{bytes}B") };
        Ok(devices::open(device)?.configure(&format!("limit:{limit}"))?)
    })
}

/// Every setting in force, or null on failure. The text is valid until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_settings(device: c_int) -> *const c_char {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    let settings = guarded(|| {
        let text = c_string(&match devices::find(device)? {
            Some(allocator) => allocator.settings(),
            None => DEVICES.empty_snapshot(devices::ordinal(device)?)?.settings,
        });
        let kept = LAST.try_with(|last| {
            last.replace(text);
            last.borrow().as_ptr()
        });
        kept.map_err(|_| Failure::invalid("a thread that is exiting can't keep the text"))
    });
    settings.unwrap_or(ptr::null())
}
