//! Choosing the backend.

use std::sync::Arc;

use super::kind::Kind;
use super::memory_calls::{Backing, MapStep, Release, Source};
use super::observers::Mapping;
use crate::backend::{Backend, FallbackReason, Version};
use crate::driver::{Attribute, ChunkFlags, Device, Driver, Granularity, Outcome};
use crate::error::{DriverError, Error, Result, code};
use crate::settings::Settings;
use crate::types::{ChunkKind, SizePool};
use crate::units::{BLOCK_ALIGN, MAX_BYTES};

/// Driver 10.2.
const FIRST_VMM_VERSION: u32 = 10020;
const FIRST_HOST_CHUNK_VERSION: u32 = 12020;

pub(crate) fn select(device: &Arc<Device>, settings: &Settings) -> Result<Kind> {
    let kind = match settings.backend {
        Some(Backend::Fallback) => fallback(device, FallbackReason::Requested),
        _ => best_kind(device, settings.limit(device.total_bytes))?,
    };
    match (settings.backend, kind) {
        (Some(Backend::Vmm), Kind::Fallback { reason, .. }) => Err(Error::VmmUnavailable(reason)),
        _ if settings.overflow.is_some() => require_host_chunks(device, kind).map(|()| kind),
        _ => Ok(kind),
    }
}

/// Why there can be no chunks on the host, by the driver's word.
pub(crate) fn obstacle_to_host_chunks(device: &Device, kind: Kind) -> Outcome<Option<String>> {
    let version = device.call(|driver| driver.version())?;
    Ok(match kind {
        Kind::Fallback { reason, .. } => {
            Some(format!("the allocator is on its fallback: {reason}"))
        }
        _ if version < FIRST_HOST_CHUNK_VERSION => Some(format!(
            "it needs a driver for CUDA 12.2, and this one is for {}",
            Version(version)
        )),
        _ if device.has(Attribute::Integrated)? => {
            Some("the device's memory is the host's already".into())
        }
        _ => None,
    })
}

/// For the setting `overflow`. A job is not to learn hours later that it doesn't work.
pub(crate) fn require_host_chunks(device: &Arc<Device>, kind: Kind) -> Result<()> {
    let why = match (obstacle_to_host_chunks(device, kind)?, kind.granule()) {
        (None, Some(granule)) => match try_every_call(device, granule, ChunkFlags::HOST) {
            Err(error) if matches!(error.code, code::NOT_SUPPORTED | code::INVALID_VALUE) => {
                format!("the driver maps no host memory for this device ({error})")
            }
            other => return Ok(other?),
        },
        (why, _) => why.unwrap_or_default(),
    };
    Err(Error::setting("overflow", format!("can't be used: {why}")))
}

/// The best backend by the driver's word, which takes no context.
pub(crate) fn declared_backend(driver: &dyn Driver, ordinal: usize) -> Outcome<Backend> {
    Ok(declared_obstacle(driver, ordinal)?.map_or(Backend::Vmm, |_| Backend::Fallback))
}

fn fallback(device: &Device, reason: FallbackReason) -> Kind {
    let granule = device.call(|driver| match declared_obstacle(driver, device.ordinal)? {
        None => granule(driver, device.ordinal).map(Some),
        Some(_) => Ok(None),
    });
    Kind::Fallback { reason, granule: granule.ok().flatten() }
}

fn best_kind(device: &Arc<Device>, limit: Option<usize>) -> Outcome<Kind> {
    if let Some(reason) = device.call(|driver| declared_obstacle(driver, device.ordinal))? {
        return Ok(Kind::Fallback { reason, granule: None });
    }
    let tried = device.call(|driver| granule(driver, device.ordinal)).and_then(|granule| {
        if limit.is_none_or(|limit| granule <= limit) {
            try_every_call(device, granule, ChunkFlags::default())?;
        }
        Ok(Kind::Vmm { granule })
    });
    match tried {
        Err(DriverError { call, code: code::NOT_SUPPORTED }) => {
            Ok(fallback(device, FallbackReason::CallUnsupported(call)))
        }
        other => other,
    }
}

fn declared_obstacle(driver: &dyn Driver, ordinal: usize) -> Outcome<Option<FallbackReason>> {
    let version = driver.version()?;
    Ok(if version < FIRST_VMM_VERSION {
        Some(FallbackReason::OldDriver(version))
    } else if let Some(name) = driver.missing_vmm_symbol() {
        Some(FallbackReason::MissingSymbol(name))
    } else {
        (!driver.has(ordinal, Attribute::Vmm)?).then_some(FallbackReason::DeviceUnsupported)
    })
}

/// The recommended granularity, which NCCL needs, or else the minimum.
fn granule(driver: &dyn Driver, ordinal: usize) -> Outcome<usize> {
    let minimum = driver.granularity(ordinal, Granularity::Minimum)?;
    let recommended = driver.granularity(ordinal, Granularity::Recommended)?;
    let is_usable = |bytes: usize| bytes.is_power_of_two() && bytes < MAX_BYTES;
    if !is_usable(minimum) {
        // It could not serve as a reservation's alignment.
        let call = "cuMemGetAllocationGranularity";
        return Err(DriverError { call, code: code::NOT_SUPPORTED });
    }
    let preferred = if is_usable(recommended) { recommended } else { minimum };
    Ok(preferred.max(minimum).max(BLOCK_ALIGN))
}

/// Takes one granule through its whole life. Some virtual GPUs claim support and then refuse.
fn try_every_call(device: &Arc<Device>, granule: usize, flags: ChunkFlags) -> Outcome {
    let mut trial = Backing::new(device.clone(), Kind::Vmm { granule });
    let outcome = trial.reserve(granule, granule, granule).and_then(|span| {
        let (pool, reservation) = (SizePool::GENERAL_LARGE, span.start);
        let mapping = Mapping { span, pool: pool.id(), reservation };
        let source = Source::New(pool.class(), flags);
        let mapped = trial.map(&[MapStep { mapping, source }]).map(|chunks| {
            let kind = ChunkKind { class: pool.class(), on_host: flags.on_host };
            trial.release(Release::Chunk(mapping, chunks[0], kind));
        });
        trial.release(Release::Reservation(span));
        mapped.and_then(|()| trial.flush())
    });
    match outcome {
        // A full device is no sign that support is lacking.
        Err(DriverError { code: code::OUT_OF_MEMORY, .. }) => Ok(()),
        other => other,
    }
}
