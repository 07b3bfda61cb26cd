//! Saying which blocks are cold, and changing what is behind live addresses.

use super::Allocator;
use crate::block::Block;
use crate::driver::cuda::require_parent;
use crate::error::{Error, Result};
use crate::heap::replacement;
use crate::heap::slow_path::rebalance;

impl Allocator {
    /// Marks a block as seldom used, or takes the mark away. The next [`rebalance`](Self::rebalance) sends
    /// a cold block to the host, as far as [`overflow`](super::Builder::overflow) allows. The mark ends
    /// with the block.
    pub fn set_cold(&self, block: &Block, is_cold: bool) -> Result<()> {
        require_parent()?;
        if !self.owns(block) {
            return Err(Error::InvalidBlock("it belongs to another allocator"));
        }
        if !block.is_empty() {
            replacement::mark_cold(&mut self.lock(), block.id(), is_cold);
        }
        Ok(())
    }

    /// `others` waits for the work of other devices.
    pub(crate) fn rebalance_after(&self, others: impl FnOnce() -> Result<()>) -> Result<()> {
        require_parent()?;
        others()?;
        let _no_capture_begins = self.between_device_waits();
        rebalance::rebalance(&mut self.executor()?)
    }
}
