//! The blocks of other processes that are mapped here.

use std::collections::BTreeMap;
use std::sync::Mutex;

use allocator::Import;

use crate::status::locked;

/// By address, each with its device.
pub(crate) static IMPORTS: Mutex<BTreeMap<usize, (usize, Import)>> = Mutex::new(BTreeMap::new());

/// The device and the bytes of the import that starts here.
#[cold]
pub(crate) fn describe(address: usize) -> Option<(usize, usize)> {
    locked(&IMPORTS).get(&address).map(|(device, import)| (*device, import.len()))
}
