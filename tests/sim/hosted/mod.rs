//! An allocator under a host such as PyTorch, which records few streams and captures by itself.

mod addresses;
mod graph_trees;
mod graphs;
mod interposed;
#[cfg(all(feature = "_ipc", target_os = "linux"))]
mod ipc;
mod model;
mod scopes;
mod settings;
mod streams;

use std::ops::Deref;
use std::sync::Mutex;

use cuvmm::host::{Captures, Devices, Hosted};
use cuvmm::sim::{SimConfig, SimDriver, SimStream};
use cuvmm::{Allocator, Backend, Block, Builder, Pool, Result};

use crate::rig::*;

/// The handles of the default streams.
const NULL: usize = 0;
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// Two devices. It stands for the first.
pub struct HostRig {
    devices: Devices,
    rig: Rig,
    /// A stream must outlive the allocator unless it has been forgotten.
    introduced: Mutex<Vec<SimStream>>,
}

#[allow(unsafe_code)]
impl HostRig {
    fn new(settings: Builder) -> Self {
        let (sim, devices) = (SimDriver::new(SimConfig::default().devices(2)), Devices::new());
        let first = Allocator::clone(devices.open(0, settings.simulated(&sim)).unwrap());
        Self { devices, rig: Rig::around(sim, first), introduced: Mutex::default() }
    }

    fn host(&self) -> &Hosted {
        self.devices.get(0).unwrap()
    }

    /// The second device's allocator.
    fn far(&self) -> &Hosted {
        self.devices.open(1, Allocator::builder().simulated(&self.sim)).unwrap()
    }

    fn lane_on(&self, host: &Hosted) -> Lane {
        let queue = self.sim.stream(host.device()).unwrap();
        self.introduced.lock().unwrap().push(queue.clone());
        introduce(host, queue).unwrap()
    }

    pub fn lane(&self) -> Lane {
        self.lane_on(self.host())
    }

    /// The stream is destroyed with the last clone of the lane.
    fn forget(&self, lane: &Lane) -> Result<()> {
        forget(self.host(), lane)?;
        self.introduced.lock().unwrap().retain(|it| it.handle() != lane.queue.handle());
        Ok(())
    }

    fn allocate_on(&self, bytes: usize, handle: usize) -> Result<u64> {
        // SAFETY: the simulated driver reports the use of a stream that has gone.
        unsafe { self.host().allocate_on(bytes, handle) }
    }

    fn free_at(&self, address: u64) -> bool {
        self.devices.free(self.host(), address)
    }

    fn sleep(&self, pool: &Pool) -> Result<()> {
        // SAFETY: the simulated driver touches no memory.
        unsafe { self.devices.sleep(pool, true) }
    }

    pub fn on(backend: Backend) -> Self {
        Self::new(Allocator::builder().backend(backend))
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

fn captured<T>(pool: &mut Captures, lane: &Lane, work: impl FnOnce() -> T) -> T {
    pool.begin(&lane.stream).unwrap();
    lane.queue.begin_capture();
    let result = work();
    assert!(lane.queue.end_capture());
    pool.end().unwrap();
    result
}

impl Deref for HostRig {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}
