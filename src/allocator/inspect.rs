//! Seeing where the memory is: statistics, snapshots and observers.

use std::fmt::Display;
use std::panic::Location;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::{Allocator, Pool, Shared};
use crate::error::{Error, Result};
use crate::heap::inspect::{self, HeapCopy};
use crate::heap::slow_path::observers;
use crate::observer::Observer;
use crate::snapshot::{Snapshot, with_label};
use crate::stats::Stats;
use crate::sync::SharedSlot;

impl Allocator {
    /// The counters. Reading them costs the same at any size, and calls no driver.
    pub fn stats(&self) -> Stats {
        inspect::stats(&self.lock())
    }

    /// Sets the peak of every statistic to its current value.
    pub fn reset_peak_stats(&self) {
        self.lock().recorder().reset_peaks();
    }

    /// Sets every total to 0: each gauge's `allocated` and `freed`, the counts and the time.
    pub fn reset_accumulated_stats(&self) {
        self.lock().recorder().reset_totals();
    }

    /// Every segment and block, and the [history](super::Builder::history). It calls no driver.
    pub fn snapshot(&self) -> Snapshot {
        let copy = HeapCopy::of(&self.lock());
        copy.into_snapshot()
    }

    /// Runs `work`, and gives the label to what it allocates and frees on this thread. Labels nest,
    /// and show as frames in a snapshot. With no history, the label is not even formatted.
    #[track_caller]
    pub fn labelled<T>(&self, label: impl Display, work: impl FnOnce() -> T) -> T {
        if !self.has_history() {
            return work();
        }
        with_label(label.to_string(), Some(Location::caller()), work)
    }

    /// Registers an observer, which at once hears of all that is mapped.
    ///
    /// When the result or the allocator is dropped, it hears that all is going, and is dropped too.
    pub fn observe(&self, observer: impl Observer) -> Registration {
        self.register_observer(Box::new(observer), None)
    }

    #[inline]
    pub(crate) fn has_history(&self) -> bool {
        self.0.has_history.load(Ordering::Relaxed)
    }

    pub(super) fn register_observer(
        &self,
        observer: Box<dyn Observer>,
        pool: Option<Pool>,
    ) -> Registration {
        let failure =
            observers::add(&mut self.heap().executor(), observer, pool.as_ref().map(Pool::id));
        Registration { allocator: Arc::downgrade(&self.0), failure, _pool: pool }
    }
}

/// Keeps an [`Observer`] registered. Unless it is a pool's, it does not keep the allocator alive.
///
/// If another thread is dropping the allocator just as this is dropped, that thread makes the
/// observer's last calls, perhaps a little later.
#[derive(Debug)]
#[must_use = "the observer leaves when this is dropped"]
pub struct Registration {
    allocator: Weak<Shared>,
    failure: SharedSlot<String>,
    _pool: Option<Pool>,
}

impl Registration {
    /// The observer's first error or panic since the last call, as an [`Error::Observer`].
    pub fn check(&self) -> Result<()> {
        self.failure.lock().take().map_or(Ok(()), |why| Err(Error::Observer(why)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(allocator) = self.allocator.upgrade().map(Allocator) {
            // It may own streams or buffers, so it is dropped after the lock.
            let _observer = allocator
                .executor_for_drop()
                .map(|mut it| observers::remove(&mut it, &self.failure));
        }
    }
}
