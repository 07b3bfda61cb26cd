//! The statistics, by their flat names.

use std::ffi::{c_char, c_int, c_void};

use allocator::{Breakdown, Stats};

use crate::arguments::{put, text};
use crate::status::{Failure, Result, Status, c_string, status_of};
use crate::{devices, pools};

/// Gets one statistic. The name is valid during the call.
pub type StatVisitor =
    Option<unsafe extern "C" fn(context: *mut c_void, name: *const c_char, value: u64)>;

fn stats(device: c_int) -> Result<Stats> {
    Ok(devices::find(device)?.map(|allocator| allocator.stats()).unwrap_or_default())
}

/// # Safety
/// `visitor` and `context` must be the caller's.
unsafe fn visit(
    stats: impl IntoIterator<Item = (String, u64)>,
    visitor: StatVisitor,
    context: *mut c_void,
) -> Result {
    let visitor = visitor.ok_or_else(|| Failure::invalid("the visitor is null"))?;
    for (name, value) in stats {
        // SAFETY: passed on to the caller. The name outlives the call.
        unsafe { visitor(context, c_string(&name).as_ptr(), value) };
    }
    Ok(())
}

/// One statistic, such as "reserved_bytes.all.peak". All are 0 for a device that has not been used.
///
/// # Safety
/// `name` must be a C string, and `value` writable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_stat(device: c_int, name: *const c_char, value: *mut u64) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let name = unsafe { text(name, "statistic's name") }?;
        let unknown = || Failure::invalid(format!("there is no statistic {name:?}"));
        let found = stats(device)?.get(&name).ok_or_else(unknown)?;
        // SAFETY: the caller's promise.
        unsafe { put(value, found) };
        Ok(())
    })
}

/// Calls `visitor` for every statistic, as they were at one moment. No lock is held meanwhile.
///
/// # Safety
/// `visitor` must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_visit_stats(
    device: c_int,
    visitor: StatVisitor,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { visit(stats(device)?.flat(), visitor, context) })
}

/// Like cuvmm_visit_stats, for where the physical memory is now. Each byte is in one of "requested",
/// "rounding", "pending", "partly_used", "kept_free" and "releasable".
///
/// # Safety
/// `visitor` must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_visit_breakdown(
    device: c_int,
    visitor: StatVisitor,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        let Breakdown { requested, rounding, pending, partly_used, kept_free, releasable, .. } =
            stats(device)?.breakdown;
        let parts = [
            ("requested", requested),
            ("rounding", rounding),
            ("pending", pending),
            ("partly_used", partly_used),
            ("kept_free", kept_free),
            ("releasable", releasable),
        ];
        // SAFETY: the caller's promise.
        unsafe {
            visit(parts.map(|(name, bytes)| (name.to_owned(), bytes as u64)), visitor, context)
        }
    })
}

/// Like cuvmm_visit_stats, for a pool's own, such as "reserved_bytes.peak".
///
/// # Safety
/// `visitor` must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pool_visit_stats(
    pool: u64,
    visitor: StatVisitor,
    context: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise.
    status_of(|| unsafe { visit(pools::find(pool)?.pool.stats().flat(), visitor, context) })
}

/// Sets the peak of every statistic to its current value.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_reset_peak_stats(device: c_int) -> Status {
    status_of(|| devices::find(device).map(|found| found.map_or((), |it| it.reset_peak_stats())))
}

/// Sets every total to 0.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_reset_accumulated_stats(device: c_int) -> Status {
    status_of(|| {
        devices::find(device).map(|found| found.map_or((), |it| it.reset_accumulated_stats()))
    })
}
