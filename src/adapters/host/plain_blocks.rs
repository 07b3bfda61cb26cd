//! Which blocks were allocated by the terms of `cuMemAlloc`.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Mutex;

use crate::sync::locked;

/// One device's, by address. Each is live or waiting, and never both.
#[derive(Default)]
pub(super) struct PlainBlocks {
    live: Mutex<BTreeSet<u64>>,
    /// Freed, and the device has not been waited for since.
    waiting: Mutex<Vec<u64>>,
}

impl PlainBlocks {
    pub fn insert(&self, address: u64) {
        locked(&self.live).insert(address);
    }

    /// Says whether it was live.
    pub fn remove(&self, address: u64) -> bool {
        locked(&self.live).remove(&address)
    }

    pub fn keep_waiting(&self, addresses: Vec<u64>) {
        locked(&self.waiting).extend(addresses);
    }

    pub fn take_waiting(&self) -> Vec<u64> {
        mem::take(&mut locked(&self.waiting))
    }

    pub fn take_all(&self) -> impl Iterator<Item = u64> {
        mem::take(&mut *locked(&self.live)).into_iter().chain(self.take_waiting())
    }
}
