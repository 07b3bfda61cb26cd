//! A stream that we make for ourselves, to own blocks whose program names none that we may keep.

use std::sync::Mutex;

use crate::driver::{Device, RawStream};
use crate::error::Result;
use crate::sync::locked;

/// It is made at its first use, and lasts until the context is reset.
#[derive(Default)]
pub(super) struct OwnStream(Mutex<Option<RawStream>>);

impl OwnStream {
    pub fn get(&self, device: &Device) -> Result<RawStream> {
        let mut slot = locked(&self.0);
        Ok(match *slot {
            Some(stream) => stream,
            None => *slot.insert(device.call(|driver| driver.create_stream())?),
        })
    }

    pub fn forget(&self) {
        *locked(&self.0) = None;
    }
}
