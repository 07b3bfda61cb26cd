//! Making an allocator.

use std::sync::Arc;

use super::{Allocator, Shared};
use crate::backing::Backing;
use crate::config::{Backend, Config, Slack};
#[cfg(feature = "sim")]
use crate::driver::sim::SimDriver;
use crate::driver::{Device, Driver, cuda};
use crate::error::{Error, Result};

/// The settings of an [`Allocator`] to be.
///
/// ```no_run
/// use cuvmm::{Allocator, Slack};
///
/// let allocator =
///     Allocator::builder().device(1).limit(20 << 30).slack(Slack::Fraction(0.05)).build()?;
/// # Ok::<(), cuvmm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    config: Config,
    #[cfg(feature = "sim")]
    sim: Option<SimDriver>,
}

impl Builder {
    /// The device's ordinal. The default is 0.
    pub fn device(mut self, ordinal: usize) -> Self {
        self.config.device = ordinal;
        self
    }

    /// Insists on a backend. The default is [`Backend::Vmm`] where it works, else the fallback.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.config.backend = Some(backend);
        self
    }

    /// The most physical memory to hold, in bytes. By default only the device sets a limit.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.config.limit = Some(bytes);
        self
    }

    /// Trades memory for fewer moves. It has no effect on the fallback.
    pub fn slack(mut self, slack: Slack) -> Self {
        self.config.slack = slack;
        self
    }

    /// The size of the chunks behind requests over 1 MiB, which is rounded up to whole granules.
    ///
    /// Smaller chunks waste less, and cost more driver calls. By default the size follows the
    /// memory in use and the room that there is. It has no effect on the fallback.
    pub fn chunk_size(mut self, bytes: usize) -> Self {
        self.config.chunk_size = Some(bytes);
        self
    }

    /// Uses a simulated driver instead of the real one (feature `sim`).
    #[cfg(feature = "sim")]
    pub fn simulated(mut self, sim: &SimDriver) -> Self {
        self.sim = Some(sim.clone());
        self
    }

    /// Opens the device's primary context and chooses the backend. No memory is held yet.
    pub fn build(self) -> Result<Allocator> {
        let device = Device::open(self.driver()?, self.config.device)?;
        if let Some((name, problem)) = self.config.problem(device.total_bytes) {
            return Err(Error::InvalidSetting { name, problem });
        }
        let shared = Shared::new(Backing::open(device, &self.config)?, &self.config);
        #[cfg(feature = "sim")]
        let shared = Shared { sim: self.sim, ..shared };
        Ok(Allocator(Arc::new(shared)))
    }

    fn driver(&self) -> Result<Arc<dyn Driver>> {
        #[cfg(feature = "sim")]
        if let Some(sim) = &self.sim {
            return Ok(Arc::new(sim.clone()));
        }
        cuda::load()
    }
}
