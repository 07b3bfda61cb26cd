//! The driver that a command runs on, and an allocator for it.

use super::arguments::{DriverChoice, LARGEST_SIM, ReplayArguments, TargetArguments};
use super::{Failure, Status, Trace};
use crate::allocator::{Allocator, Builder};
use crate::driver::sim::{SimConfig, SimDriver};
use crate::error::{Error, warn};

pub(super) struct Target {
    /// Never `Auto`.
    pub driver: DriverChoice,
    /// Why `Auto` did not come to the GPU.
    pub no_gpu: Option<Error>,
    pub allocator: Allocator,
}

impl Target {
    /// `builder` has the settings.
    pub fn open(driver: DriverChoice, sim: SimConfig, builder: Builder) -> Result<Self, Failure> {
        let build = |driver: DriverChoice| driver.attach(sim, builder.clone()).build();
        let (driver, no_gpu, built) = match (driver, build(driver)) {
            (DriverChoice::Auto, Err(error)) if !is_a_settings_fault(&error) => {
                if !matches!(error, Error::NoDriver(_) | Error::NoDevice) {
                    warn(&format!("the GPU can't be used, so this is a simulation: {error}"));
                }
                (DriverChoice::Sim, Some(error), build(DriverChoice::Sim))
            }
            (DriverChoice::Auto, built) => (DriverChoice::Cuda, None, built),
            (_, built) => (driver, None, built),
        };
        Ok(Self { driver, no_gpu, allocator: built.map_err(refusal)? })
    }
}

impl TargetArguments {
    /// Bad settings are refused here, before any work.
    pub fn builder(&self) -> Result<Builder, Failure> {
        let builder = Allocator::builder().config(&self.config.join("\n"));
        builder.settings().map_err(refusal)?;
        Ok(builder)
    }
}

impl ReplayArguments {
    /// A flag that describes the simulation asks for one.
    pub fn driver(&self) -> Result<DriverChoice, Failure> {
        let flag = self.sim_memory.map(|_| "--sim-memory").or(self.lag.map(|_| "--lag"));
        match (self.target.driver, flag) {
            (DriverChoice::Cuda, Some(flag)) => Err(Failure(
                Status::BadInput,
                format!("{flag} is for the simulated drivers: leave it out, or --driver cuda"),
            )),
            (DriverChoice::Auto, Some(_)) => Ok(DriverChoice::Sim),
            (driver, _) => Ok(driver),
        }
    }

    /// Unless a size is asked for, the card is larger than usual where the recording's was.
    pub fn sim(&self, trace: &Trace) -> SimConfig {
        const USUAL: usize = 80 << 30;
        let seen = [trace.recorded_peak_reserved(), trace.refusal.map(|it| it.available)];
        let seen = seen.into_iter().flatten().fold(trace.peak_requested(), usize::max);
        let roomy = |bytes: usize| (bytes + bytes / 20).next_multiple_of(1 << 30).min(LARGEST_SIM);
        let own = if seen > USUAL { roomy(seen.min(LARGEST_SIM)) } else { USUAL };
        SimConfig::default().device_bytes(self.sim_memory.unwrap_or(own))
    }
}

impl DriverChoice {
    pub fn attach(self, sim: SimConfig, builder: Builder) -> Builder {
        let config = match self {
            Self::Auto | Self::Cuda => return builder,
            Self::Sim => sim,
            Self::SimLegacy => sim.driver_version(10010),
        };
        builder.simulated(&SimDriver::new(config))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Auto | Self::Cuda => "cuda",
            Self::Sim => "sim",
            Self::SimLegacy => "sim-legacy",
        }
    }
}

fn is_a_settings_fault(error: &Error) -> bool {
    matches!(error, Error::InvalidSetting { .. } | Error::VmmUnavailable(_))
}

pub(super) fn refusal(error: Error) -> Failure {
    let context = if is_a_settings_fault(&error) { "" } else { "--driver can't be used: " };
    Failure(Status::BadInput, format!("{context}{error}"))
}

/// The backend, and why it is that one.
pub(super) fn describe_backend(allocator: &Allocator) -> String {
    let why = allocator.fallback_reason().map(|reason| reason.to_string());
    let why = why.unwrap_or("the driver and the device have virtual memory management".into());
    format!("{}, because {why}", allocator.backend())
}
