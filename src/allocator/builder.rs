//! Making an allocator.

use std::sync::Arc;

use super::{Allocator, Shared};
use crate::backend::Backend;
use crate::backing;
#[cfg(feature = "sim")]
use crate::driver::sim::SimDriver;
use crate::driver::{Device, Driver, cuda};
use crate::error::{Error, Result};
use crate::heap::slow_path::pools;
use crate::settings::{self, Change, Divisions, Settings, Slack};

/// The settings of an [`Allocator`] to be.
///
/// They start from the environment's `CUVMM_CONF`, a text like that of [`config`](Self::config).
/// Each call here overrides that, and earlier calls. [`build`](Self::build) reports bad values.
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
    device: usize,
    steps: Vec<Step>,
    #[cfg(feature = "sim")]
    sim: Option<SimDriver>,
}

#[derive(Clone, Debug)]
enum Step {
    Change(Change),
    Text(String),
    Divisions(Vec<(usize, usize)>, usize),
}

impl Builder {
    /// The device's ordinal. The default is 0.
    pub fn device(self, ordinal: usize) -> Self {
        Self { device: ordinal, ..self }
    }

    /// Settings in PyTorch's syntax, such as `limit:20GiB,roundup_power2_divisions:4`.
    ///
    /// The keys are the names of the methods here, but for `device` and `…_by_size`. PyTorch's other
    /// keys are [ignored](Allocator::ignored_settings), and any more are refused.
    pub fn config(self, text: &str) -> Self {
        self.then(Step::Text(text.into()))
    }

    /// Insists on a backend. The default is [`Backend::Vmm`] where it works, else the fallback.
    pub fn backend(self, backend: Backend) -> Self {
        self.change(Change::Backend(Some(backend)))
    }

    /// PyTorch's way to choose the backend: `false` picks the fallback.
    pub fn expandable_segments(self, is_expandable: bool) -> Self {
        self.change(Change::ExpandableSegments(is_expandable))
    }

    /// The most of the device's memory to hold, in bytes. By default only the device sets a limit.
    pub fn limit(self, bytes: usize) -> Self {
        self.change(Change::Limit(Some(bytes)))
    }

    /// The most host memory to put behind blocks, in bytes, once the device or the limit has no more. The
    /// default is none. Kernels and copies work on such blocks as on any others, but far more slowly.
    ///
    /// It needs a driver for CUDA 12.2, and is refused on the fallback.
    pub fn overflow(self, bytes: usize) -> Self {
        self.change(Change::Overflow(Some(bytes)))
    }

    /// Saves a snapshot whenever a request fails for lack of memory, over the one before. The process's id
    /// is put before the file's extension.
    pub fn snapshot_on_oom(self, path: &str) -> Self {
        self.change(Change::SnapshotOnOom(Some(path.into())))
    }

    /// A limit as a share of the device's memory, from 0 to 1. The lower of the two limits holds.
    pub fn per_process_memory_fraction(self, share: f64) -> Self {
        self.change(Change::MemoryFraction(share))
    }

    /// Above this share of the limit, or else of the device, each growth gives idle memory back.
    pub fn garbage_collection_threshold(self, share: f64) -> Self {
        self.change(Change::CollectionThreshold(Some(share)))
    }

    /// Trades memory for fewer driver calls. It has no effect on the fallback.
    pub fn slack(self, slack: Slack) -> Self {
        self.change(Change::Slack(slack))
    }

    /// The size of the chunks in the pool for requests over 1 MiB, which is rounded up to whole granules.
    ///
    /// Smaller chunks waste less, and cost more driver calls. By default the size follows the
    /// memory in use and the room that there is. It has no effect on the fallback.
    pub fn chunk_size(self, bytes: usize) -> Self {
        self.change(Change::ChunkSize(Some(bytes)))
    }

    /// Rounds each request up to one of this many equal steps between two powers of two: with 4,
    /// 1200 MiB become 1280. It must be a power of two, and 1, the default, rounds nothing.
    pub fn roundup_power2_divisions(self, steps: usize) -> Self {
        self.roundup_power2_divisions_by_size(&[], steps)
    }

    /// The same by size, as `[MIB:STEPS,MIB:STEPS,>:ABOVE]` in a text.
    ///
    /// Each size in MiB, a power of two, is for the requests from itself up to its double. The
    /// first is for all smaller ones too, and `above` for those beyond the last.
    pub fn roundup_power2_divisions_by_size(self, steps: &[(usize, usize)], above: usize) -> Self {
        self.then(Step::Divisions(steps.into(), above))
    }

    /// On the fallback, a segment of this many MiB or more is never split. The least is 20.
    pub fn max_split_size_mb(self, mib: usize) -> Self {
        self.change(Change::MaxSplitMib(Some(mib)))
    }

    /// Keeps this many of the latest allocations, frees and mappings, for
    /// [snapshots](Allocator::snapshot). The default is 0, which costs nothing.
    pub fn history(self, entries: usize) -> Self {
        self.change(Change::History(entries))
    }

    /// Takes a backtrace for each allocation and free in the history (feature `backtrace`).
    pub fn backtraces(self, is_on: bool) -> Self {
        self.change(Change::Backtraces(is_on))
    }

    /// Makes every chunk [exportable](Allocator::export) and RDMA-capable, as far as the device
    /// can. NCCL and RDMA libraries can then register any block. It has no effect on the fallback.
    pub fn exportable(self, is_exportable: bool) -> Self {
        self.change(Change::Exportable(is_exportable))
    }

    /// Uses a simulated driver instead of the real one (feature `sim`).
    #[cfg(feature = "sim")]
    pub fn simulated(mut self, sim: &SimDriver) -> Self {
        self.sim = Some(sim.clone());
        self
    }

    /// Opens the device's primary context and chooses the backend. No memory is held yet.
    pub fn build(self) -> Result<Allocator> {
        self.build_quietly().inspect(|allocator| allocator.warn_of_ignored(&[]))
    }

    pub(crate) fn build_quietly(self) -> Result<Allocator> {
        let settings = self.settings()?;
        let device = Device::open(self.driver()?, self.device)?;
        settings.check_for(device.total_bytes)?;
        let kind = backing::select(&device, &settings)?;
        let flags = settings.is_exportable.then(|| pools::all_flags(kind, &device)).transpose()?;
        let shared = Shared::new(device, kind, settings);
        shared.heap.lock().set_general_flags(flags.unwrap_or_default());
        #[cfg(feature = "sim")]
        let shared = Shared { sim: self.sim, ..shared };
        Ok(Allocator(Arc::new(shared)))
    }

    fn change(self, change: Change) -> Self {
        self.then(Step::Change(change))
    }

    fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }

    /// These come after the environment's settings, and before the builder's.
    pub(crate) fn starting_with(mut self, changes: &[Change]) -> Self {
        self.steps.splice(..0, changes.iter().cloned().map(Step::Change));
        self
    }

    pub(crate) fn settings(&self) -> Result<Settings> {
        let mut changes = settings::from_environment()?;
        for step in &self.steps {
            match step {
                Step::Change(change) => changes.push(change.clone()),
                Step::Text(text) => changes.extend(settings::parse(text)?),
                Step::Divisions(by_size, above) => {
                    let refuse = |why| Error::setting("roundup_power2_divisions", why);
                    let divisions = Divisions::new(by_size, Some(*above)).map_err(refuse)?;
                    changes.push(Change::Divisions(divisions.into()));
                }
            }
        }
        let mut settings = Settings::default();
        changes.into_iter().try_for_each(|change| settings.apply(change))?;
        Ok(settings)
    }

    pub(crate) fn driver(&self) -> Result<Arc<dyn Driver>> {
        #[cfg(feature = "sim")]
        if let Some(sim) = &self.sim {
            return Ok(Arc::new(sim.clone()));
        }
        cuda::load()
    }
}
