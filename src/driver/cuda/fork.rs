//! Noticing that this process is the child of a fork.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Whether the driver was started before a fork that made this process. It is then out of use, and
/// any lock may be held for good.
#[inline]
pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// Comes before the driver is started. Until then, a child can start its own.
#[cfg(unix)]
pub(super) fn watch_for_forks() {
    extern "C" fn note_fork() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Ordering::Relaxed) {
        call_in_children(note_fork);
    }
}

/// The handler may do only what a signal's may.
#[cfg(unix)]
pub(crate) fn call_in_children(handler: extern "C" fn()) {
    type Handler = Option<extern "C" fn()>;
    unsafe extern "C" {
        fn pthread_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> i32;
    }
    // SAFETY: the signature is POSIX's, and the handler is a safe function.
    unsafe { pthread_atfork(None, None, Some(handler)) };
}

#[cfg(not(unix))]
pub(super) fn watch_for_forks() {}
