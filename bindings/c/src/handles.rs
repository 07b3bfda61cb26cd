//! The numbers that callers hold in place of our values.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::devices;
use crate::status::{Failure, Result, locked};

/// A handle for `output`, which can't be done without. It is never 0, and never given again.
pub(crate) fn new_handle(output: *mut u64, of: &str) -> Result<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if output.is_null() {
        return Err(Failure::invalid(format!("the place for the {of}'s handle is null")));
    }
    Ok(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Drops what a handle stands for, after the table's lock. In a forked child it does nothing.
pub(crate) fn end_handle<T>(table: &Mutex<BTreeMap<u64, T>>, handle: u64, of: &str) -> Result {
    if devices::is_forked() {
        return Ok(());
    }
    let ended = locked(table).remove(&handle);
    ended.map(drop).ok_or_else(|| Failure::invalid(format!("there is no {of} {handle}")))
}
