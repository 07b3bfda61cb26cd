//! The allocator's counters.

/// The counters at one moment: `requested ≤ allocated ≤ physical`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes that callers asked for and have not freed.
    pub requested: Gauge,
    /// The same, with each block rounded up to 512 bytes.
    pub allocated: Gauge,
    /// Bytes of device memory held, live or not.
    pub physical: Gauge,
    /// The part of `physical` that is in the private pools of graphs.
    pub graph_pools: Gauge,
    /// The part of `requested` that is in cuBLAS workspaces.
    pub workspaces: Gauge,
    /// What the driver has been asked to do.
    pub chunks: ChunkCounts,
}

/// A quantity that goes up and down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gauge {
    /// Its value now.
    pub current: usize,
    /// The most that it has been.
    pub peak: usize,
}

impl Gauge {
    #[inline]
    pub(crate) fn add(&mut self, amount: usize) {
        self.current += amount;
        self.peak = self.peak.max(self.current);
    }

    #[inline]
    pub(crate) fn sub(&mut self, amount: usize) {
        self.current -= amount;
    }
}

/// Driver calls that succeeded, one for each chunk.
///
/// A move is one map and one unmap. On the fallback, a segment counts as a chunk that is created
/// and released, and never mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkCounts {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped at an address.
    pub mapped: u64,
    /// Chunks unmapped from an address.
    pub unmapped: u64,
    /// Chunks given back to the driver.
    pub released: u64,
}
