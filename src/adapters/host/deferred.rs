//! What a host has given up, and can't go back to its allocator yet.

use std::mem;
use std::sync::Mutex;

use super::captures::Captures;
use crate::allocator::Allocator;
use crate::block::Block;
use crate::error::Result;
use crate::heap::fast_path;
use crate::sync::locked;

/// One device's. Nothing goes back before the work that may use it is behind a fence, or has run.
#[derive(Default)]
pub(super) struct DeferredFrees {
    /// Each with the other devices that use it, one of which could not be fenced.
    blocks: Mutex<Vec<(Block, Vec<Allocator>)>>,
    /// Their launches may be queued on any stream.
    graphs: Mutex<Vec<Captures>>,
    /// So may their uses.
    growables: Mutex<Vec<Block>>,
    /// A second thread must not run out of memory while the first still waits for the graphs.
    reclaiming: Mutex<()>,
}

impl DeferredFrees {
    pub fn add_block(&self, block: Block, peers: Vec<Allocator>) {
        locked(&self.blocks).push((block, peers));
    }

    pub fn add_graphs(&self, graphs: Captures) {
        locked(&self.graphs).push(graphs);
    }

    pub fn add_growable(&self, block: Block) {
        locked(&self.growables).push(block);
    }

    /// Frees the blocks whose peers can be fenced now, and says whether there were any.
    pub fn free_blocks(&self, owner: &Allocator) -> bool {
        let mut blocks = locked(&self.blocks);
        let count = blocks.len();
        blocks.retain(|(block, peers)| {
            let fences = peers.iter().map(|peer| peer.lock().fence_everything().ok().flatten());
            let Some(fences) = fences.collect() else { return true };
            fast_path::free_after(&mut owner.lock(), block.id(), fences);
            false
        });
        blocks.len() < count
    }

    /// For a trim or a shortage: it may wait for the device. Says whether anything came back.
    #[cold]
    pub fn reclaim(&self, owner: &Allocator) -> Result<bool> {
        let _alone = locked(&self.reclaiming);
        let graphs = mem::take(&mut *locked(&self.graphs));
        let growables = mem::take(&mut *locked(&self.growables));
        let has_nothing = graphs.is_empty() && growables.is_empty();
        let has_waited = if has_nothing { Ok(false) } else { owner.wait_for_device() };
        if matches!(has_waited, Ok(true)) {
            drop(graphs);
            growables.into_iter().try_for_each(|block| owner.free(block))?;
        } else {
            locked(&self.growables).extend(growables);
            locked(&self.graphs).extend(graphs);
        }
        Ok(self.free_blocks(owner) | has_waited?)
    }
}
