//! `cuvmm info`: what the allocator would find on this machine.

mod hosts;

use super::Failure;
use super::arguments::{DriverChoice, TargetArguments};
use super::target::{describe_backend, refusal};
use crate::allocator::Builder;
use crate::backend::Version;
use crate::driver::sim::SimConfig;
use crate::driver::{Device, Granularity};
use crate::error::{Error, Result};
use crate::units::Readable;

pub(super) fn describe(arguments: &TargetArguments) -> Result<String, Failure> {
    let devices = describe_devices(arguments)?;
    Ok(match arguments.driver {
        DriverChoice::Auto | DriverChoice::Cuda => format!("{devices}\n\n{}", hosts::describe()),
        DriverChoice::Sim | DriverChoice::SimLegacy => devices,
    })
}

fn describe_devices(arguments: &TargetArguments) -> Result<String, Failure> {
    let builder = arguments.driver.attach(SimConfig::default(), arguments.builder()?);
    let found = builder.driver().and_then(|driver| {
        let count = Device::count(&*driver)?;
        Ok((driver.version()?, count))
    });
    let (version, count) = match found {
        Ok(found) => found,
        Err(error) if arguments.driver == DriverChoice::Auto => {
            return Ok(format!("driver   none, because {error}\ndevices  0"));
        }
        Err(error) => return Err(refusal(error)),
    };
    let (name, version) = (arguments.driver.name(), Version(version));
    let mut lines =
        vec![format!("driver   {name}, for CUDA {version}"), format!("devices  {count}")];
    for ordinal in 0..count {
        lines.push(format!("\ndevice {ordinal}"));
        // One device that is busy or broken doesn't hide the others.
        let facts = match facts(builder.clone().device(ordinal)) {
            Err(error @ Error::InvalidSetting { .. }) => return Err(refusal(error)),
            facts => facts.unwrap_or_else(|error| vec![("unusable", error.to_string())]),
        };
        lines.extend(facts.iter().map(|(name, fact)| format!("  {name:<13}{fact}")));
    }
    Ok(lines.join("\n"))
}

fn facts(builder: Builder) -> Result<Vec<(&'static str, String)>> {
    let allocator = builder.build()?;
    let device = allocator.open_device();
    let (total, free) = (Readable(device.total_bytes), Readable(device.free_bytes()?));
    let granularity = match allocator.granule() {
        None => "none".to_owned(),
        Some(used) => {
            let least =
                device.call(|driver| driver.granularity(device.ordinal, Granularity::Minimum))?;
            format!("{} recommended, {} minimum", Readable(used), Readable(least))
        }
    };
    Ok(vec![
        ("name", device.call(|driver| driver.device_name(device.ordinal))?),
        ("memory", format!("{total}, of which {free} are free")),
        ("granularity", granularity),
        ("backend", describe_backend(&allocator)),
        ("settings", allocator.settings()),
    ])
}
