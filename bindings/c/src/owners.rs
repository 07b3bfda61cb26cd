//! Which allocator a pointer is from, without asking any.
//!
//! Most processes use one device, so the first one's blocks are not listed.

use std::ptr;
use std::sync::LazyLock;

use allocator::host::Hosted;
use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use crate::devices::DEVICES;

/// By address, which is unique across devices.
static OWNERS: LazyLock<DashMap<u64, &Hosted, FxBuildHasher>> = LazyLock::new(DashMap::default);

#[inline]
pub(crate) fn note(address: u64, owner: &'static Hosted) {
    if DEVICES.has_several()
        && address != 0
        && !DEVICES.first().is_some_and(|it| ptr::eq(it, owner))
    {
        OWNERS.insert(address, owner);
    }
}

/// The only allocator that may have a block at the address.
pub(crate) fn find(address: u64) -> Option<&'static Hosted> {
    OWNERS.get(&address).map(|owner| *owner).or_else(|| DEVICES.first())
}

/// The same, for a block that is about to be freed.
#[inline]
pub(crate) fn take(address: u64) -> Option<&'static Hosted> {
    let listed = if DEVICES.has_several() { OWNERS.remove(&address) } else { None };
    listed.map(|(_, owner)| owner).or_else(|| DEVICES.first())
}
