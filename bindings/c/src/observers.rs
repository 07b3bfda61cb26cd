//! Hearing of a pool's mappings.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Mutex;

use allocator::{MappedRange, Observer, ObserverResult, Registration};

use crate::arguments::put;
use crate::handles::{end_handle, new_handle};
use crate::pools;
use crate::status::{Failure, Status, locked, status_of};

/// Hears of one chunk: with `is_mapped` 1 after it is mapped, and with 0 before it is unmapped.
pub type ChunkObserver = Option<
    unsafe extern "C" fn(context: *mut c_void, is_mapped: c_int, start: *mut c_void, bytes: usize),
>;

static REGISTRATIONS: Mutex<BTreeMap<u64, Registration>> = Mutex::new(BTreeMap::new());

struct Foreign {
    function: unsafe extern "C" fn(*mut c_void, c_int, *mut c_void, usize),
    context: *mut c_void,
}

// SAFETY: the caller of `cuvmm_pool_observe` promises that any thread may use the context.
unsafe impl Send for Foreign {}

impl Foreign {
    fn tell(&self, is_mapped: bool, range: &MappedRange) {
        for chunk in range.chunks() {
            let start = ptr::without_provenance_mut(chunk.start as usize);
            let bytes = (chunk.end - chunk.start) as usize;
            // SAFETY: it is the caller's function and context.
            unsafe { (self.function)(self.context, is_mapped.into(), start, bytes) };
        }
    }
}

/// One function for both changes, as C has it. It gets whether the range is mapped, and can't fail.
pub(crate) fn observer_from(tell: impl Fn(bool, &MappedRange) + Send + 'static) -> impl Observer {
    struct Both<F>(F);

    impl<F: Fn(bool, &MappedRange) + Send + 'static> Observer for Both<F> {
        fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
            self.0(true, range);
            Ok(())
        }

        fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
            self.0(false, range);
            Ok(())
        }
    }
    Both(tell)
}

/// Tells `observer` of the pool's chunks: at once of those that are mapped, and then of each change,
/// a sleep and a waking too. The registration keeps the pool's terms in force until it is ended.
///
/// # Safety
/// `observer` runs on any thread, and holds up all growth. It must not throw, call cuvmm, or wait
/// for a thread that may. `registration` must be writable, and not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_observe(
    pool: u64,
    observer: ChunkObserver,
    context: *mut c_void,
    registration: *mut u64,
) -> Status {
    status_of(|| {
        let function = observer.ok_or_else(|| Failure::invalid("the observer is null"))?;
        let handle = new_handle(registration, "registration")?;
        let foreign = Foreign { function, context };
        let observer = observer_from(move |is_mapped, range| foreign.tell(is_mapped, range));
        let made = pools::find(pool)?.pool.observe(observer);
        locked(&REGISTRATIONS).insert(handle, made);
        // SAFETY: the caller's promise.
        unsafe { put(registration, handle) };
        Ok(())
    })
}

/// The observer hears that every chunk is going, and then no more.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_end_observation(registration: u64) -> Status {
    status_of(|| end_handle(&REGISTRATIONS, registration, "registration"))
}
