//! Reading and changing the settings.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::ptr;
use std::thread::LocalKey;

use crate::arguments::text;
use crate::devices::{self, DEVICES};
use crate::status::{Failure, Result, Status, c_string, guarded, status_of};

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
    kept_in(&LAST, || match devices::find(device)? {
        Some(allocator) => Ok(allocator.settings()),
        None => Ok(DEVICES.empty_snapshot(devices::ordinal(device)?)?.settings),
    })
}

/// A line for each setting that was given and has no effect, or null on failure. It makes the device's
/// allocator. The text is valid until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_ignored_settings(device: c_int) -> *const c_char {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    kept_in(&LAST, || Ok(devices::open(device)?.ignored_settings().join("\n")))
}

/// Why the device's allocator is on its fallback, "" if it is not, or null on failure. It makes that
/// allocator. The text is valid until this thread asks again.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_fallback_reason(device: c_int) -> *const c_char {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    kept_in(&LAST, || {
        Ok(devices::open(device)?.fallback_reason().map(|it| it.to_string()).unwrap_or_default())
    })
}

fn kept_in(
    place: &'static LocalKey<RefCell<CString>>,
    make: impl FnOnce() -> Result<String>,
) -> *const c_char {
    let keep = || {
        let text = c_string(&make()?);
        let kept = place.try_with(|last| {
            last.replace(text);
            last.borrow().as_ptr()
        });
        kept.map_err(|_| Failure::invalid("a thread that is exiting can't keep the text"))
    };
    guarded(keep).unwrap_or(ptr::null())
}
