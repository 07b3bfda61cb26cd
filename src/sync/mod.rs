//! Locks and threads: std's, or under `--cfg shuttle` those of the model checker.

#[cfg_attr(shuttle, path = "checked_lock.rs")]
mod lock;
mod shared_slot;

#[cfg(shuttle)]
use shuttle as source;
#[cfg(not(shuttle))]
use std as source;

pub(crate) use self::lock::{Guard, Lock};
pub(crate) use self::shared_slot::SharedSlot;
#[cfg(feature = "sim")]
pub(crate) use self::source::sync::Condvar;
pub(crate) use self::source::sync::{Mutex, MutexGuard, RwLock};
pub(crate) use self::source::{thread, thread_local};

/// For std's mutex, in what the model checker doesn't run. A panic must not make later calls fail too.
pub(crate) fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
