//! Simulated streams.

use crate::allocator::{Allocator, Register, Stream, StreamSource};
use crate::driver::sim::SimStream;
use crate::error::{Error, Result};
use crate::streams::StreamOwner;

impl StreamSource for SimStream {}

impl Register for SimStream {
    fn register(&self, allocator: &Allocator) -> Result<Stream> {
        let raw = allocator.simulator().and_then(|sim| self.raw_on(sim, allocator.device()));
        allocator
            .register(raw.ok_or_else(Error::foreign_stream)?, Some(StreamOwner::new(self.owner())))
    }
}
