//! Blocks that are known by their addresses alone. Their table shares the pools' lock, so that an
//! operation takes just one.

use super::Hosted;
use crate::allocator::{Export, Stream};
use crate::block::Block;
use crate::driver::RawStream;
use crate::error::Result;
use crate::pools::{Grant, Request};
use crate::streams::StreamKey;
use crate::units::{Address, BLOCK_ALIGN};

/// What became of a free by address.
pub enum Freed {
    /// The block has been freed.
    Done,
    /// No live block starts there.
    Unknown,
    /// The devices with these bits use it too. It is the caller's to [free](Hosted::free_after).
    NotYet(Block, u64),
}

/// Those that give `None` or `false` have found no live block at the address.
impl Hosted {
    /// The address of a block from the general pools, if a cache has one for a stream that is known
    /// and in no capture. Otherwise the caller must allocate in the usual way.
    ///
    /// # Safety
    /// `handle` must be a live stream.
    #[allow(unsafe_code)]
    #[inline]
    pub unsafe fn allocate_cached(&self, bytes: usize, handle: usize) -> Option<u64> {
        let (device, raw) = (self.open_device(), RawStream(handle));
        if raw == RawStream::PER_THREAD || !(1..=device.total_bytes).contains(&bytes) {
            return None;
        }
        let key = StreamKey::here(raw);
        if device.is_capturing(key.raw).unwrap_or(true) {
            return None;
        }
        let mut pools = self.lock_amid_growth();
        let request = Request::new(bytes, BLOCK_ALIGN, pools.find_stream(key)?);
        let Grant { id, address } = pools.allocate_cached(request)?;
        pools.pointers.insert(address, id);
        Some(address.0)
    }

    /// Gives up one of this allocator's blocks for its address.
    pub fn keep(&self, block: Block) -> u64 {
        if self.owns(&block) && !block.is_empty() {
            self.lock_amid_growth().pointers.insert(block.address, block.id());
        }
        block.address()
    }

    /// [`Allocator::free`](crate::Allocator::free).
    #[inline]
    pub fn free_at(&self, address: u64) -> Freed {
        let (mut pools, address) = (self.lock_amid_growth(), Address(address));
        let Some((id, far_devices)) = pools.pointers.remove(address) else {
            return Freed::Unknown;
        };
        if far_devices != 0 {
            return Freed::NotYet(
                self.block(Grant { id, address }, pools.requested(id)),
                far_devices,
            );
        }
        pools.free(id);
        Freed::Done
    }

    /// The bytes that were asked for.
    pub fn len_at(&self, address: u64) -> Option<usize> {
        let pools = self.lock_amid_growth();
        pools.pointers.find(Address(address)).map(|id| pools.requested(id))
    }

    /// [`Allocator::record_stream`](crate::Allocator::record_stream), for a stream of any device
    /// below 64.
    pub fn record_stream_at(&self, address: u64, stream: &Stream) -> bool {
        let mut pools = self.lock_amid_growth();
        let Some(id) = pools.pointers.find(Address(address)) else { return false };
        match stream.id_in(self) {
            Ok(own) => pools.record_stream(id, own),
            Err(_) => pools.pointers.add_far_device(id, stream.allocator.device()),
        }
        true
    }

    /// [`Allocator::export`](crate::Allocator::export).
    pub fn export_at(&self, address: u64) -> Option<Result<Export>> {
        let mut pools = self.lock();
        let id = pools.pointers.find(Address(address))?;
        Some(self.export_from(&mut pools, id))
    }
}
