//! How a failure reaches the caller.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, MutexGuard, PoisonError};

use allocator::Error;

/// How a call went. Later versions may add kinds of failure.
#[repr(i32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Status {
    CuvmmOk = 0,
    /// The request doesn't fit on the device or under the limit.
    CuvmmOutOfMemory = 1,
    /// A pointer, stream, pool, name or setting is wrong. Nothing has changed.
    CuvmmInvalidArgument = 2,
    /// There is no driver, no such device or no path to it, the device or the backend can't do it,
    /// or this is the child of a fork.
    CuvmmUnavailable = 3,
    /// A capture, or the lack of one, stands in the way.
    CuvmmCaptureConflict = 4,
    /// A driver call failed.
    CuvmmDriverError = 5,
    /// A file could not be written.
    CuvmmFileError = 6,
    /// A bug in cuvmm.
    CuvmmInternalError = 7,
    /// The pool must be woken first.
    CuvmmAsleep = 8,
}

pub(crate) struct Failure {
    pub status: Status,
    pub message: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Status::CuvmmInvalidArgument, message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::OutOfMemory(_) => Status::CuvmmOutOfMemory,
            Error::NoDriver(_)
            | Error::StubDriver
            | Error::NoDevice
            | Error::Forked
            | Error::NoSuchDevice { .. }
            | Error::UnreachablePeer { .. }
            | Error::Unsupported(_)
            | Error::VmmUnavailable(_) => Status::CuvmmUnavailable,
            Error::Asleep(_) => Status::CuvmmAsleep,
            Error::Capture(_) => Status::CuvmmCaptureConflict,
            Error::Driver(_) | Error::Unmapped(_) => Status::CuvmmDriverError,
            _ => Status::CuvmmInvalidArgument,
        };
        Self::new(status, error.to_string())
    }
}

thread_local! {
    static LAST_STATUS: Cell<Status> = const { Cell::new(Status::CuvmmOk) };
    static LAST_MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs the body of an exported function, and keeps its failure or its panic for the caller.
#[inline]
pub(crate) fn guarded<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| panic.downcast_ref().copied()).unwrap_or("a panic");
        Err(Failure::new(Status::CuvmmInternalError, format!("a bug in cuvmm: {text}")))
    });
    outcome.map_err(remember).ok()
}

/// Like [`guarded`], for a function that returns its status.
#[inline]
pub(crate) fn status_of(body: impl FnOnce() -> Result) -> Status {
    guarded(body).map_or_else(|| LAST_STATUS.get(), |()| Status::CuvmmOk)
}

/// A panic has been reported where it was caught, and must not make later calls fail too.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

#[cold]
fn remember(Failure { status, message }: Failure) {
    LAST_STATUS.set(status);
    let _ = LAST_MESSAGE.try_with(|last| last.replace(c_string(&message)));
}

/// The kind of this thread's last failure. A call that succeeds doesn't change it.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_last_status() -> Status {
    LAST_STATUS.get()
}

/// That failure in words, or "". The text is valid until this thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_last_error() -> *const c_char {
    LAST_MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(status_of(|| panic!("fixed")), Status::CuvmmInternalError);
        assert_eq!(LAST_MESSAGE.take().as_c_str(), c"a bug in cuvmm: fixed");
        let word = "made\0up";
        assert_eq!(guarded::<()>(|| panic!("{word}")), None);
        assert_eq!(LAST_MESSAGE.take().as_c_str(), c"a bug in cuvmm: made\\0up");
    }
}
