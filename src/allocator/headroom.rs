//! What follows a free while the job holds the memory that other libraries need.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::Allocator;
use crate::heap::Heap;
use crate::heap::slow_path::headroom;
use crate::sync::Guard;

const POLLING_PERIOD: Duration = Duration::from_millis(1);

impl Allocator {
    /// Ends the lock under which a block was freed.
    #[inline(always)]
    pub(crate) fn end_free(&self, heap: Guard<'_, Heap>) {
        if headroom::is_due(&heap) {
            drop(heap);
            self.give_headroom_back();
        }
    }

    /// A free never waits, and may be the program's last call before another library's. So if queued work
    /// is in the way, a thread tries again until that has run.
    #[cold]
    fn give_headroom_back(&self) {
        let is_polling = &self.0.is_polling_for_headroom;
        if is_polling.load(Ordering::SeqCst) || self.try_giving_headroom_back() {
            return;
        }
        // Simulated work runs only when its test says so.
        #[cfg(feature = "sim")]
        if self.simulator().is_some() {
            return;
        }
        if !is_polling.swap(true, Ordering::SeqCst) {
            let shared = Arc::downgrade(&self.0);
            let poll = move || loop {
                std::thread::sleep(POLLING_PERIOD);
                if shared.upgrade().map(Self).is_none_or(|it| it.poll_for_headroom()) {
                    break;
                }
            };
            if std::thread::Builder::new().name("cuvmm-headroom".into()).spawn(poll).is_err() {
                is_polling.store(false, Ordering::SeqCst);
            }
        }
    }

    /// Says whether the polling has ended. It ends under the heap's lock, so that no free counts on it in vain.
    fn poll_for_headroom(&self) -> bool {
        self.try_giving_headroom_back();
        let heap = self.lock();
        self.0.is_polling_for_headroom.store(headroom::is_due(&heap), Ordering::SeqCst);
        !headroom::is_due(&heap)
    }

    /// Says whether nothing more is due.
    fn try_giving_headroom_back(&self) -> bool {
        self.heap().try_executor().is_some_and(|mut executor| {
            if headroom::is_due(&executor) {
                headroom::give_back(&mut executor);
            }
            !headroom::is_due(&executor)
        })
    }
}
