//! How small a card a recording would fit, found by replaying it on simulated ones.

use super::arguments::{DriverChoice, LARGEST_SIM, ReplayArguments};
use super::recording::Refusal;
use super::target::refusal;
use super::{Failure, Status, Trace, replay};
use crate::allocator::Builder;
use crate::driver::sim::SimConfig;
use crate::units::MIB;

const GRANULE: usize = 2 * MIB;
/// What would make the card's size matter less, or leave traces of a trial.
const TRIAL_SETTINGS: &str =
    "limit:none,per_process_memory_fraction:1,overflow:none,history:0,snapshot_on_oom:none";

pub(super) struct Trials<'a> {
    pub arguments: &'a ReplayArguments,
    /// It has the user's settings.
    pub builder: Builder,
}

impl Trials<'_> {
    /// To within 1%, or a granule. `held` is the peak of a replay. `None` if no simulated card is large enough.
    pub fn smallest_card(&self, trace: &Trace, held: usize) -> Result<Option<usize>, Failure> {
        let least = trace.peak_requested().min(2 * LARGEST_SIM);
        let step = (least / 100 / GRANULE).max(1) * GRANULE;
        // Up to one step above the least is near enough, and nearly always fits.
        let least = least / GRANULE * GRANULE;
        self.search(trace, held.clamp(least, least + step).max(GRANULE), step)
    }

    /// How much larger the card would have to be for the recording's failed request: 0 if it fits.
    pub fn lacking(&self, trace: &Trace, failed: &Refusal) -> Result<usize, Failure> {
        let trace = trace.up_to(failed);
        let least = trace.peak_requested();
        let first = least.max(failed.available).max(GRANULE);
        let step = ((first - failed.available) / 20 / GRANULE).max(1) * GRANULE;
        Ok(self
            .search(&trace, first, step)?
            .unwrap_or(least.max(LARGEST_SIM))
            .saturating_sub(failed.available))
    }

    /// Over the sizes from `first` on, by doubling and then by halving.
    fn search(&self, trace: &Trace, first: usize, step: usize) -> Result<Option<usize>, Failure> {
        let (mut low, mut high) = (0, 0);
        loop {
            match first.saturating_add(high * step) {
                size if size > LARGEST_SIM => return Ok(None),
                size if self.fits(trace, size)? => break,
                _ => (low, high) = (high + 1, 2 * high + 1),
            }
        }
        while low < high {
            match low.midpoint(high) {
                middle if self.fits(trace, first + middle * step)? => high = middle,
                middle => low = middle + 1,
            }
        }
        Ok(Some(first + high * step))
    }

    fn fits(&self, trace: &Trace, card: usize) -> Result<bool, Failure> {
        let is_legacy = self.arguments.target.driver == DriverChoice::SimLegacy;
        let driver = if is_legacy { DriverChoice::SimLegacy } else { DriverChoice::Sim };
        let builder = self.builder.clone().config(TRIAL_SETTINGS);
        let builder = driver.attach(SimConfig::default().device_bytes(card), builder);
        // The user's `chunk_size` may be too large for this card.
        let allocator = match builder.build_quietly() {
            Err(crate::Error::InvalidSetting { .. }) => return Ok(false),
            built => built.map_err(refusal)?,
        };
        match replay::try_once(&allocator, trace, self.arguments) {
            Err(Failure(Status::OutOfMemory, _)) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
