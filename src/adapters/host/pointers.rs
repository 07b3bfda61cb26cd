//! Blocks that are known by their addresses alone. Their table shares the heap's lock, so that an
//! operation takes just one.

use super::Hosted;
use crate::allocator::{Export, Stream};
use crate::block::Block;
use crate::driver::RawStream;
use crate::error::Result;
use crate::heap::{fast_path, free};
use crate::streams::StreamKey;
use crate::types::{Allocation, Request};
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
        let mut heap = self.lock();
        let request = Request::new(bytes, BLOCK_ALIGN, heap.find_stream(key)?);
        let Allocation { id, address } = fast_path::allocate_cached(&mut heap, request)?;
        heap.addresses.insert(address, id);
        Some(address.0)
    }

    /// Gives up one of this allocator's blocks for its address.
    pub fn keep(&self, block: Block) -> u64 {
        if self.owns(&block) && !block.is_empty() {
            self.lock().addresses.insert(block.address, block.id());
        }
        block.address()
    }

    /// [`Allocator::free`](crate::Allocator::free).
    #[inline]
    pub fn free_at(&self, address: u64) -> Freed {
        let (mut heap, address) = (self.lock(), Address(address));
        let Some((id, far_devices)) = heap.addresses.remove(address) else {
            return Freed::Unknown;
        };
        if far_devices != 0 {
            return Freed::NotYet(
                self.block(Allocation { id, address }, heap.blocks().requested(id)),
                far_devices,
            );
        }
        fast_path::free(&mut heap, id);
        Freed::Done
    }

    /// The bytes that were asked for.
    pub fn len_at(&self, address: u64) -> Option<usize> {
        let heap = self.lock();
        heap.addresses.find(Address(address)).map(|id| heap.blocks().requested(id))
    }

    /// [`Allocator::record_stream`](crate::Allocator::record_stream), for a stream of any device
    /// below 64.
    pub fn record_stream_at(&self, address: u64, stream: &Stream) -> bool {
        let mut heap = self.lock();
        let Some(id) = heap.addresses.find(Address(address)) else { return false };
        match stream.id_in(self) {
            Ok(own) => free::record_stream(&mut heap, id, own),
            Err(_) => heap.addresses.add_peer(id, stream.allocator.device()),
        }
        true
    }

    /// [`Allocator::export`](crate::Allocator::export).
    pub fn export_at(&self, address: u64) -> Option<Result<Export>> {
        let mut heap = self.heap().executor();
        let id = heap.addresses.find(Address(address))?;
        Some(self.export_from(&mut heap, id))
    }
}
