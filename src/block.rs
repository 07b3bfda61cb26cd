//! The caller's handle to allocated memory.

use crate::units::Address;

/// Device memory from [`Allocator::allocate`](crate::Allocator::allocate).
///
/// A block is a plain handle. It can't be copied, so it can't be freed twice. Dropping it frees
/// nothing: its memory then stays allocated until the allocator is dropped.
#[derive(Debug)]
#[must_use = "a block's memory stays allocated until it is given to `Allocator::free`"]
pub struct Block {
    pub(crate) address: Address,
    pub(crate) len: usize,
    /// Where the allocator finds the block without a search. Means nothing in an empty block.
    pub(crate) slot: u32,
    pub(crate) allocator: u64,
}

impl Block {
    /// The `CUdeviceptr`: a multiple of 512, and 0 for an empty block.
    ///
    /// It is valid until the block is freed or the allocator is dropped.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address.0
    }

    /// The number of bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether zero bytes were asked for.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}
