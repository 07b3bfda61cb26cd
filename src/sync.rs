//! Locks and threads: std's, or under `--cfg shuttle` those of the model checker.

#[cfg(shuttle)]
use shuttle as source;
#[cfg(not(shuttle))]
use std as source;

#[cfg(feature = "sim")]
pub(crate) use self::source::sync::Condvar;
pub(crate) use self::source::sync::{Mutex, MutexGuard, RwLock};
pub(crate) use self::source::{thread, thread_local};
