//! The numbers that callers hold in place of our values.

use std::collections::BTreeMap;
use std::sync::Mutex;

use allocator::host;

use crate::devices;
use crate::status::{Failure, Result, locked};

/// A handle for `output`. It is never 0, and never given again.
pub(crate) fn new_handle(output: *mut u64, of: &str) -> Result<u64> {
    require_place(output, of).map(|()| host::new_id())
}

/// A handle is an output that can't be done without.
pub(crate) fn require_place(output: *mut u64, of: &str) -> Result {
    if output.is_null() {
        return Err(Failure::invalid(format!("the place for the {of}'s handle is null")));
    }
    Ok(())
}

/// Drops what a handle stands for, after the table's lock. In a forked child it does nothing.
pub(crate) fn end_handle<T>(table: &Mutex<BTreeMap<u64, T>>, handle: u64, of: &str) -> Result {
    if devices::is_forked() {
        return Ok(());
    }
    let ended = locked(table).remove(&handle);
    ended.map(drop).ok_or_else(|| Failure::invalid(format!("there is no {of} {handle}")))
}
