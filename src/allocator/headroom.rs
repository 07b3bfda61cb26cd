//! What follows a free while the job holds the memory that other libraries need.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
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
            self.give_headroom_back(heap);
        }
    }

    /// A free never waits, and may be the program's last call before another library's. So if queued work
    /// is in the way, a thread tries again until the fences have passed. That thread records no event, which
    /// could meet the edge of a capture that we don't know of.
    #[cold]
    fn give_headroom_back(&self, mut heap: Guard<'_, Heap>) {
        let is_polling = &self.0.is_polling_for_headroom;
        if is_polling.load(Ordering::SeqCst) {
            return headroom::fence_frees(&mut heap);
        }
        drop(heap);
        let must_poll =
            self.heap().try_executor().is_none_or(|mut it| headroom::give_back(&mut it, true));
        // Simulated work runs only when its test says so.
        #[cfg(feature = "sim")]
        let must_poll = must_poll && self.simulator().is_none();
        if must_poll && !is_polling.swap(true, Ordering::SeqCst) {
            let shared = Arc::downgrade(&self.0);
            let poll = move || {
                while shared.upgrade().map(Self).is_some_and(|it| it.poll_for_headroom()) {
                    thread::sleep(POLLING_PERIOD);
                }
            };
            if thread::Builder::new().name("cuvmm-headroom".into()).spawn(poll).is_err() {
                is_polling.store(false, Ordering::SeqCst);
            }
        }
    }

    /// Says whether to go on. The polling ends under the heap's lock, so that no free counts on it in vain.
    fn poll_for_headroom(&self) -> bool {
        self.heap().try_executor().is_none_or(|mut executor| {
            let goes_on = headroom::is_due(&executor) && headroom::give_back(&mut executor, false);
            self.0.is_polling_for_headroom.store(goes_on, Ordering::SeqCst);
            goes_on
        })
    }
}
