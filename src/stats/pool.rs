//! One named pool's counters.

use std::collections::BTreeMap;

use super::Gauge;

/// A [`Pool`](crate::Pool)'s part of the [`Stats`](super::Stats) of the same names, and its host
/// memory. The allocator's resets cover these too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Blocks that have not been freed.
    pub allocation: Gauge,
    /// Their bytes, after rounding.
    pub allocated_bytes: Gauge,
    /// The bytes that were asked for, of those and of the freed ones that may still be in use.
    pub requested_bytes: Gauge,
    /// The physical memory that the pool holds. Its limit is on this.
    pub reserved_bytes: Gauge,
    /// While it is asleep, the bytes of its active blocks, which the others then leave out.
    pub sleeping_bytes: Gauge,
    /// The pinned host memory that it has for its contents.
    pub host_bytes: Gauge,
}

impl PoolStats {
    /// Everything under flat names, such as `reserved_bytes.peak`.
    pub fn flat(&self) -> BTreeMap<String, u64> {
        { *self }.each_mut().into_iter().flat_map(|(name, gauge)| gauge.flat(name)).collect()
    }

    pub(crate) fn each_mut(&mut self) -> [(&'static str, &mut Gauge); 6] {
        let Self {
            allocation,
            allocated_bytes,
            requested_bytes,
            reserved_bytes,
            sleeping_bytes,
            host_bytes,
        } = self;
        [
            ("allocation", allocation),
            ("allocated_bytes", allocated_bytes),
            ("requested_bytes", requested_bytes),
            ("reserved_bytes", reserved_bytes),
            ("sleeping_bytes", sleeping_bytes),
            ("host_bytes", host_bytes),
        ]
    }
}
