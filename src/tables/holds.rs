//! What keeps a block out of use after its free.
//!
//! While a block is live, other streams are recorded as its users. At the free, each becomes a hold
//! behind a fence on that stream. A graph that captured the block has a hold too, and so has an
//! export.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::types::{BlockId, StreamId};

#[derive(Default)]
struct Entry {
    users: SmallVec<[StreamId; 2]>,
    holds: usize,
    /// How many of those are exports.
    exports: usize,
    /// Once the block is pending, the handle of its stream, which may be closed by now.
    handle: u64,
}

/// A block is listed just while it has a user or a hold.
#[derive(Default)]
pub(crate) struct Holds {
    blocks: HashMap<BlockId, Entry>,
    /// By stream, the number of blocks that it is a user of.
    uses: Vec<usize>,
    exports_so_far: u64,
}

impl Holds {
    pub fn contains(&self, block: BlockId) -> bool {
        self.blocks.contains_key(&block)
    }

    pub fn add_user(&mut self, block: BlockId, stream: StreamId) {
        let users = &mut self.blocks.entry(block).or_default().users;
        if !users.contains(&stream) {
            users.push(stream);
            self.uses.resize(self.uses.len().max(stream.0 as usize + 1), 0);
            self.uses[stream.0 as usize] += 1;
        }
    }

    pub fn users(&self, block: BlockId) -> SmallVec<[StreamId; 2]> {
        self.blocks.get(&block).map(|entry| entry.users.clone()).unwrap_or_default()
    }

    pub fn is_user(&self, stream: StreamId) -> bool {
        self.uses.get(stream.0 as usize).is_some_and(|&count| count > 0)
    }

    /// Every block with each of its users.
    pub fn uses(&self) -> impl Iterator<Item = (StreamId, BlockId)> {
        self.blocks.iter().flat_map(|(&block, it)| it.users.iter().map(move |&user| (user, block)))
    }

    /// Turns a stream's uses into holds, and gives their blocks.
    pub fn hold_uses_of(&mut self, stream: StreamId) -> SmallVec<[BlockId; 4]> {
        let mut held = SmallVec::new();
        for (&block, entry) in self.blocks.iter_mut().filter(|(_, it)| it.users.contains(&stream)) {
            entry.users.retain(|&mut user| user != stream);
            entry.holds += 1;
            self.uses[stream.0 as usize] -= 1;
            held.push(block);
        }
        held
    }

    /// The block has been freed on the stream with this handle. That adds a hold for the stream, and
    /// ends the uses, whose streams it gives.
    pub fn free(&mut self, block: BlockId, handle: u64) -> SmallVec<[StreamId; 2]> {
        let entry = self.blocks.entry(block).or_default();
        (entry.handle, entry.holds) = (handle, entry.holds + 1);
        entry.users.iter().for_each(|user| self.uses[user.0 as usize] -= 1);
        std::mem::take(&mut entry.users)
    }

    pub fn add(&mut self, block: BlockId) {
        self.blocks.entry(block).or_default().holds += 1;
    }

    /// If that was the last hold and there is no user, it gives the handle that came with the free.
    pub fn release(&mut self, block: BlockId) -> Option<u64> {
        let entry = self.blocks.get_mut(&block)?;
        entry.holds -= 1;
        if entry.holds > 0 || !entry.users.is_empty() {
            return None;
        }
        self.blocks.remove(&block).map(|entry| entry.handle)
    }

    /// Says that one of the block's holds is an export, or no longer is.
    pub fn mark_export(&mut self, block: BlockId, is_export: bool) {
        self.exports_so_far += u64::from(is_export);
        if let Some(Entry { exports, .. }) = self.blocks.get_mut(&block) {
            *exports = if is_export { *exports + 1 } else { *exports - 1 };
        }
    }

    pub fn exports_so_far(&self) -> u64 {
        self.exports_so_far
    }

    /// Each with its number of exports.
    pub fn exported(&self) -> impl Iterator<Item = (BlockId, usize)> {
        self.blocks.iter().map(|(&block, it)| (block, it.exports)).filter(|it| it.1 > 0)
    }

    /// The handle that came with a pending block's free.
    pub fn handle(&self, block: BlockId) -> u64 {
        self.blocks.get(&block).map_or(0, |entry| entry.handle)
    }

    pub fn handles(&self) -> Vec<(BlockId, u64)> {
        self.blocks.iter().map(|(&block, entry)| (block, entry.handle)).collect()
    }

    pub fn count(&self, block: BlockId) -> usize {
        self.blocks.get(&block).map_or(0, |entry| entry.holds)
    }
}
