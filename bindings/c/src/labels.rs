//! Each thread's labels for the history.

use std::cell::RefCell;
use std::ffi::c_char;

use allocator::host::Hosted;

use crate::arguments::text;
use crate::status::{Failure, Status, status_of};

thread_local!(static LABELS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) });

/// Runs `work` under this thread's labels. A thread that is exiting has none.
#[inline]
pub(crate) fn labelled<T>(allocator: &Hosted, work: impl FnOnce() -> T) -> T {
    if allocator.takes_labels() { with_last_label(allocator, work) } else { work() }
}

#[cold]
fn with_last_label<T>(allocator: &Hosted, work: impl FnOnce() -> T) -> T {
    match LABELS.try_with(|labels| labels.borrow().last().cloned()) {
        Ok(Some(label)) => allocator.labelled(label, work),
        _ => work(),
    }
}

/// Until it is popped, or hidden by a later one, the label names this thread's allocations and frees
/// in snapshots. That takes the setting `history`.
///
/// # Safety
/// `label` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_push_label(label: *const c_char) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let label = unsafe { text(label, "label") }?.into_owned();
        let pushed = LABELS.try_with(|labels| labels.borrow_mut().push(label));
        pushed.map_err(|_| Failure::invalid("a thread that is exiting can't have a label"))
    })
}

/// Ends this thread's latest label.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pop_label() -> Status {
    status_of(|| {
        let popped = LABELS.try_with(|labels| labels.borrow_mut().pop()).ok().flatten();
        popped.map(drop).ok_or_else(|| Failure::invalid("this thread has no label"))
    })
}
