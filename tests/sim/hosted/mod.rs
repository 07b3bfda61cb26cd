//! An allocator under a host such as PyTorch, which records few streams and captures by itself.

mod addresses;
mod graphs;
mod model;
mod streams;

use std::ops::Deref;

use cuvmm::host::{Captures, Hosted};
use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Block, Builder};

use crate::rig::*;

struct HostRig {
    host: Hosted,
    rig: Rig,
}

impl HostRig {
    fn new(device: SimConfig, settings: Builder) -> Self {
        let sim = SimDriver::new(device);
        let host = Hosted::new(settings.simulated(&sim)).unwrap();
        Self { rig: Rig::around(sim, host.clone()), host }
    }

    fn on(backend: Backend) -> Self {
        Self::new(SimConfig::default(), Allocator::builder().backend(backend))
    }

    fn captures(&self) -> Captures {
        Captures::new(self.pool("graph").build().unwrap())
    }

    /// A block of `home`, which is idle, that `user` is still reading and was not recorded for.
    fn lent(&self, bytes: usize, home: &Lane, user: &Lane) -> Block {
        let block = self.take(bytes, home);
        home.queue.finish();
        user.queue.check(block.address(), bytes, block.address());
        block
    }
}

impl Deref for HostRig {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}
