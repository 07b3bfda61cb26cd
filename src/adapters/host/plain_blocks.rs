//! Serving a program by the terms of `cuMemAlloc`: any stream may use a block at once, and its free
//! waits for the device.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Mutex;

use super::devices::Devices;
use super::hosted::Hosted;
use crate::driver::RawStream;
use crate::error::Result;
use crate::sync::locked;

/// One device's. They are blocks of a stream that never has work, and come back to it only after a wait for
/// the device, so no work uses what it is given.
pub struct PlainBlocks(Mutex<State>);

struct State {
    stream: Option<RawStream>,
    live: BTreeSet<u64>,
    /// Freed while a capture stood in the way of the wait.
    waiting: Vec<u64>,
}

const EMPTY: State = State { stream: None, live: BTreeSet::new(), waiting: Vec::new() };

#[allow(unsafe_code)]
impl PlainBlocks {
    /// There are none.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self(Mutex::new(EMPTY))
    }

    /// Gives the address of `bytes`, which are more than none.
    pub fn allocate(&self, host: &Hosted, bytes: usize) -> Result<u64> {
        let mut state = locked(&self.0);
        let stream = match state.stream {
            Some(stream) => stream,
            None => *state.stream.insert(host.open_device().call(|it| it.create_stream())?),
        };
        drop(state);
        // SAFETY: the stream lasts until a reset, before which it is forgotten.
        let address = unsafe { host.allocate_interposed(bytes, stream.0) }?;
        locked(&self.0).live.insert(address);
        Ok(address)
    }

    /// Stops counting the address as a plain block, and says whether it was one.
    pub fn remove(&self, address: u64) -> bool {
        locked(&self.0).live.remove(&address)
    }

    /// Frees a block that has been [removed](Self::remove), once the device has run all its work.
    pub fn free(&self, devices: &Devices, host: &Hosted, address: u64) -> Result<()> {
        let mut freed = mem::take(&mut locked(&self.0).waiting);
        freed.push(address);
        let has_waited = devices.wait_for_all(host.device());
        if matches!(has_waited, Ok(true)) {
            freed.into_iter().for_each(|address| _ = devices.free(host, address));
        } else {
            locked(&self.0).waiting.extend(freed);
        }
        has_waited.map(drop)
    }

    /// Frees them all, as a reset does.
    ///
    /// # Safety
    /// [`Devices::prepare_for_reset`] must come next.
    pub unsafe fn clear(&self, devices: &Devices, host: &Hosted) {
        let State { live, waiting, .. } = mem::replace(&mut *locked(&self.0), EMPTY);
        live.into_iter().chain(waiting).for_each(|address| _ = devices.free(host, address));
    }
}
