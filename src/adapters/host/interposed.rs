//! Serving a program that believes it calls the driver, by the terms of `cuMemAllocAsync`.
//!
//! Its blocks are always of the general pool, and are marked, so that a host's own blocks in the same
//! process are never taken for them.

use std::ops::Range;

use super::devices::Devices;
use super::hosted::Hosted;
use crate::driver::{RawContext, RawStream};
use crate::error::{Error, Result};
use crate::heap::slow_path::trim;
use crate::heap::{fast_path, stream_life};
use crate::streams::StreamKey;
use crate::types::Allocation;
use crate::units::Address;

#[allow(unsafe_code)]
impl Hosted {
    /// Whether the handle is that of the device's primary context.
    #[inline]
    pub fn owns_context(&self, handle: usize) -> bool {
        self.open_device().owns(RawContext(handle))
    }

    /// Gives the address of `bytes`, which are more than none. A stream in a capture is an
    /// [`Error::Capture`].
    ///
    /// # Safety
    /// As for [`Self::stream_of`].
    #[inline]
    pub unsafe fn allocate_interposed(&self, bytes: usize, handle: usize) -> Result<u64> {
        if let Some((mut heap, request)) = self.lock_for_request(bytes, RawStream(handle)) {
            fast_path::collect_handed_over(&mut heap, request.stream);
            if let Some(Allocation { id, address }) = fast_path::allocate_cached(&mut heap, request)
            {
                heap.addresses.insert(address, id);
                heap.addresses.mark_interposed(id);
                return Ok(address.0);
            }
        }
        if self.open_device().is_capturing(StreamKey::here(RawStream(handle)).raw)? {
            return Err(Error::Capture("its memory is the driver's to give"));
        }
        // SAFETY: passed on to the caller.
        let block = self.allocate(bytes, &*unsafe { self.stream_of(handle) }?)?;
        let addresses = &mut self.lock().addresses;
        addresses.insert(block.address, block.id());
        addresses.mark_interposed(block.id());
        Ok(block.address())
    }

    /// Frees a block in the order of a stream of this device, and says whether there was one. That
    /// stream can reuse it at once, whichever it was allocated on.
    ///
    /// # Safety
    /// As for [`Self::stream_of`]. The stream is in no capture, and the allocation and every use of the
    /// block come before its next work.
    #[inline]
    pub unsafe fn free_interposed(&self, address: u64, handle: usize) -> Result<bool> {
        let (mut heap, address) = (self.lock(), Address(address));
        let Some(id) = heap.addresses.find_interposed(address) else { return Ok(false) };
        let Some(stream) = heap.find_stream(StreamKey::here(RawStream(handle))) else {
            drop(heap);
            // SAFETY: passed on to the caller. The stream is known for as long as this lives.
            let _known = unsafe { self.stream_of(handle) }?;
            // SAFETY: passed on to the caller.
            return unsafe { self.free_interposed(address.0, handle) };
        };
        heap.addresses.remove(address);
        stream_life::hand_over(&mut heap, id, stream);
        fast_path::free(&mut heap, id);
        self.end_free(heap);
        Ok(true)
    }

    /// [`Self::trim_to`] for the memory that no queued work can use. Like `cuMemPoolTrimTo`, it waits for none.
    pub fn trim_idle_to(&self, target: usize) -> Result<usize> {
        Ok(trim::trim_idle(&mut self.heap().executor(), target)?)
    }
}

#[allow(unsafe_code)]
impl Devices {
    /// The allocator that has an interposed block at the address.
    pub fn interposed_owner(&self, address: u64) -> Option<&Hosted> {
        self.all().find(|it| it.lock().addresses.find_interposed(Address(address)).is_some())
    }

    /// The bytes that were asked for, of the interposed block that has the address. This looks at each.
    pub fn interposed_range(&self, address: u64) -> Option<Range<u64>> {
        self.all().find_map(|host| {
            let heap = host.lock();
            let start = |id| heap.blocks().span(id).start.0;
            let range = |id| start(id)..start(id) + heap.blocks().requested(id) as u64;
            heap.addresses.interposed().map(range).find(|range| range.contains(&address))
        })
    }

    /// Gives up all that a reset of the device's primary context destroys, and the free memory too.
    /// Plain blocks end, and the others outlast it, as those of the driver's pool do.
    ///
    /// # Safety
    /// The reset must come next, and no other thread may use the device meanwhile.
    pub unsafe fn prepare_for_reset(&self, device: usize) {
        let Some(host) = self.get(device) else { return };
        // This fails if a kernel has, which is the usual reason for a reset. No work runs then.
        let _ = host.open_device().call(|driver| driver.wait_for_context());
        host.plain_blocks().take_all().for_each(|address| _ = self.free(host, address));
        // They may have this device's events.
        self.others(device).for_each(|other| _ = other.trim_to(0));
        host.forget_created_streams();
        stream_life::reset(&mut host.lock());
        let _ = host.trim_to(0);
        stream_life::reset(&mut host.lock());
    }
}
