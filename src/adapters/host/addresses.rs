//! Blocks that are known by their addresses alone. Their table shares the heap's lock, so that an
//! operation takes just one.

use super::hosted::Hosted;
use super::scopes;
use crate::allocator::{Allocator, Export, Stream};
use crate::block::Block;
use crate::driver::RawStream;
use crate::error::{Error, Result};
use crate::heap::{Heap, fast_path, free, replacement};
use crate::streams::StreamKey;
use crate::sync::Guard;
use crate::types::{Allocation, Request};
use crate::units::{Address, BLOCK_ALIGN};

/// Those that give `None` or `false` have found no live block at the address.
#[allow(unsafe_code)]
impl Hosted {
    /// Allocates under this thread's [scopes](super::Scope), and gives the address, or 0 for no
    /// bytes. In a capture the block is from the capture's pool.
    ///
    /// # Safety
    /// As for [`Self::stream_of`].
    #[inline]
    pub unsafe fn allocate_on(&self, bytes: usize, handle: usize) -> Result<u64> {
        let is_plain = !self.has_history() && !scopes::may_have_pool();
        if is_plain
            && let Some((mut heap, request)) = self.lock_for_request(bytes, RawStream(handle))
            && let Some(Allocation { id, address }) = fast_path::allocate_cached(&mut heap, request)
        {
            heap.addresses.insert(address, id);
            return Ok(address.0);
        }
        // SAFETY: passed on to the caller.
        self.allocate_in_full(bytes, &*unsafe { self.stream_of(handle) }?)
    }

    /// The bytes that were asked for.
    pub fn len_at(&self, address: u64) -> Option<usize> {
        let heap = self.lock();
        heap.addresses.find(Address(address)).map(|id| heap.blocks().requested(id))
    }

    /// [`Allocator::record_stream`], for a stream of any of the [devices](super::Devices).
    pub fn record_stream_at(&self, address: u64, stream: &Stream) -> bool {
        let mut heap = self.lock();
        let Some(id) = heap.addresses.find(Address(address)) else { return false };
        match stream.id_in(self) {
            Ok(own) => free::record_stream(&mut heap, id, own),
            Err(_) => heap.addresses.add_peer(id, stream.allocator.device()),
        }
        true
    }

    /// [`Allocator::set_cold`].
    pub fn set_cold_at(&self, address: u64, is_cold: bool) -> bool {
        let mut heap = self.lock();
        let found = heap.addresses.find(Address(address));
        found.inspect(|&id| replacement::mark_cold(&mut heap, id, is_cold)).is_some()
    }

    /// [`Allocator::export`].
    pub fn export_at(&self, address: u64) -> Option<Result<Export>> {
        let heap = self.lock();
        let id = heap.addresses.find(Address(address))?;
        Some(self.hold_for_export(heap, id).and_then(|hold| hold.into_export()))
    }

    /// `peers` gives the allocators of the devices with these bits.
    #[inline]
    pub(super) fn free_at(&self, address: u64, peers: impl FnOnce(u64) -> Vec<Allocator>) -> bool {
        self.with_current_label(|| {
            let (mut heap, address) = (self.lock(), Address(address));
            let Some((id, devices)) = heap.addresses.remove(address) else { return false };
            if devices == 0 {
                fast_path::free(&mut heap, id);
                self.end_free(heap);
            } else {
                let block = self.block(Allocation { id, address }, heap.blocks().requested(id));
                drop(heap);
                self.free_after(block, peers(devices));
            }
            true
        })
    }

    /// A request that the caches may serve: one of a size that could fit, on a stream that is known and
    /// in no capture.
    #[inline(always)]
    pub(super) fn lock_for_request(
        &self,
        bytes: usize,
        raw: RawStream,
    ) -> Option<(Guard<'_, Heap>, Request)> {
        let device = self.open_device();
        if !(1..=device.total_bytes).contains(&bytes) {
            return None;
        }
        let key = StreamKey::here(raw);
        if device.is_capturing(key.raw).unwrap_or(true) {
            return None;
        }
        let mut heap = self.lock();
        let request = Request::new(bytes, BLOCK_ALIGN, heap.find_stream(key)?);
        Some((heap, request))
    }

    #[inline(never)]
    fn allocate_in_full(&self, bytes: usize, stream: &Stream) -> Result<u64> {
        self.listed(|| self.allocate_in_current_pool(bytes, stream))
    }

    /// Allocates under this thread's label, and lists the block by its address.
    pub(super) fn listed(&self, allocate: impl FnOnce() -> Result<Block>) -> Result<u64> {
        let block = self.with_current_label(allocate)?;
        if !block.is_empty() {
            self.lock().addresses.insert(block.address, block.id());
        }
        Ok(block.address())
    }

    fn allocate_in_current_pool(&self, bytes: usize, stream: &Stream) -> Result<Block> {
        if scopes::may_have_pool()
            && let Some(pool) = scopes::current_pool(self.device())?
        {
            match pool.allocate(bytes, stream) {
                Err(Error::Capture(_)) => {}
                outcome => return outcome,
            }
        }
        self.allocate(bytes, stream)
    }
}
