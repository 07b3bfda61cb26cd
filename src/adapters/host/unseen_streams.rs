//! Serving a host whose streams we may not keep: it names none, or destroys them without notice.

use super::devices::Devices;
use super::hosted::Hosted;
use crate::driver::{Event, RawStream};
use crate::error::{Error, Result};
use crate::streams::StreamKey;

#[allow(unsafe_code)]
impl Hosted {
    /// Gives the address of `bytes`, which are more than none, and which any stream may use at once,
    /// as with `cuMemAlloc`.
    pub fn allocate_plain(&self, bytes: usize) -> Result<u64> {
        // That stream has no work, and its blocks come back to it only after a wait for the device.
        let stream = self.idle_stream().get(self.open_device())?;
        // SAFETY: the stream lasts until a reset, before which it is forgotten.
        let address = unsafe { self.allocate_interposed(bytes, stream.0) }?;
        self.plain_blocks().insert(address);
        Ok(address)
    }

    /// Comes before a plain block is [freed on a stream](Self::free_interposed).
    pub fn end_plain(&self, address: u64) {
        self.plain_blocks().remove(address);
    }

    /// [`Self::allocate_interposed`], which keeps no handle. The stream then waits for the work that came
    /// before the earlier [frees](Self::free_unseen).
    ///
    /// # Safety
    /// `handle` must be a live stream of this device.
    pub unsafe fn allocate_unseen(&self, bytes: usize, handle: usize) -> Result<u64> {
        let proxy = self.proxy_for(handle)?;
        // SAFETY: it is a default stream, or lasts until a reset, before which it is forgotten.
        unsafe {
            let address = self.allocate_interposed(bytes, proxy.0)?;
            let ordered = self.order(proxy, RawStream(handle));
            ordered.map(|()| address).inspect_err(|_| _ = self.free_interposed(address, proxy.0))
        }
    }

    /// [`Self::free_interposed`], which keeps no handle. If it fails, the block stays live.
    ///
    /// # Safety
    /// `handle` must be a live stream of this device, and every use of the block come before its next work.
    pub unsafe fn free_unseen(&self, address: u64, handle: usize) -> Result<bool> {
        let proxy = self.proxy_for(handle)?;
        self.order(RawStream(handle), proxy)?;
        // SAFETY: as above, and the uses now come before the proxy's next work too.
        unsafe { self.free_interposed(address, proxy.0) }
    }

    /// A default stream is never destroyed, and so stands for itself.
    fn proxy_for(&self, handle: usize) -> Result<RawStream> {
        let (device, key) = (self.open_device(), StreamKey::here(RawStream(handle)));
        if device.is_capturing(key.raw)? {
            return Err(IN_CAPTURE);
        }
        if key.is_default() { Ok(RawStream(handle)) } else { self.proxy_stream().get(device) }
    }

    fn order(&self, first: RawStream, second: RawStream) -> Result<()> {
        let device = self.open_device();
        if first != second {
            Event::record(device, first)?.ok_or(IN_CAPTURE)?.hold_back(second, device.context)?;
        }
        Ok(())
    }
}

const IN_CAPTURE: Error = Error::Capture("this host's memory can't be allocated or freed in one");

impl Devices {
    /// Frees a [plain](Hosted::allocate_plain) block once the device has run all its work, and says
    /// whether there was one. If a capture is in the way of the wait, it goes with the next.
    pub fn free_plain(&self, owner: &Hosted, address: u64) -> Result<bool> {
        let blocks = owner.plain_blocks();
        if !blocks.remove(address) {
            return Ok(false);
        }
        let mut freed = blocks.take_waiting();
        freed.push(address);
        let has_waited = self.wait_for_all(owner.device());
        if matches!(has_waited, Ok(true)) {
            freed.into_iter().for_each(|address| _ = self.free(owner, address));
        } else {
            blocks.keep_waiting(freed);
        }
        has_waited.and(Ok(true))
    }
}
