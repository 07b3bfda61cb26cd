//! The promise that a rebalance needs, which nothing lets us check.

use crate::allocator::Allocator;
use crate::error::Result;

impl Allocator {
    /// Waits for the device, and then changes the memory behind live blocks, which keep their addresses and
    /// contents. Call it between the steps of a job.
    ///
    /// - Blocks that have [overflowed](crate::Builder::overflow) come back, as far as there is room.
    /// - [Cold](Self::set_cold) blocks go to the host.
    /// - A chunk with unused granules is replaced by the granules that are in use, which frees the rest.
    ///
    /// It leaves alone the chunks of exported blocks, of graphs, and of pools that are observed, exportable,
    /// RDMA-capable, asleep or kept in place. On the fallback it only waits. It fails during a capture that
    /// it can see, and would break any other.
    ///
    /// A failure loses no contents. Only after [`Error::Unmapped`](crate::Error::Unmapped) must the call be
    /// repeated.
    ///
    /// # Safety
    ///
    /// - During the call, no other thread may queue work on the allocator's memory, and no other device or
    ///   context may have any.
    /// - No library may have registered the memory unseen, as NCCL, MPI and RDMA libraries can. It would
    ///   go on using the old chunks.
    /// - After `Error::Unmapped`, no block may be used until a later call has succeeded.
    #[allow(unsafe_code)]
    pub unsafe fn rebalance(&self) -> Result<()> {
        self.rebalance_after(|| Ok(()))
    }
}
