//! Saying what is wrong with an export that another process has sent.

use crate::description::Description;
use crate::driver::Device;
use crate::error::{DriverError, Error, Result, code};

/// `count` descriptors came with it.
pub(super) fn check(
    described: &Description,
    count: usize,
    own: &Device,
    granule: usize,
) -> Result<()> {
    let (Description { device, chunks, .. }, uuid) = (described, own.uuid()?);
    let problem = if *device != uuid {
        let ordinal = own.ordinal;
        format!(
            "it is on the device with the UUID {device:032x}, and device {ordinal} has {uuid:032x}"
        )
    } else if chunks.len() != count {
        format!("it has {} chunks, and {count} descriptors came with it", chunks.len())
    } else if chunks.iter().sum::<usize>() > own.total_bytes {
        "it is larger than the device".into()
    } else if !chunks.iter().all(|len| len.is_multiple_of(granule)) {
        format!("a chunk's size is not a multiple of {granule}")
    } else {
        return Ok(());
    };
    Err(Error::InvalidExport(problem))
}

/// The driver alone can tell what a descriptor stands for, and it maps only whole chunks.
pub(super) fn blame(index: usize, error: DriverError) -> Error {
    let problem = match (error.call, error.code) {
        (_, code::OUT_OF_MEMORY) => return error.into(),
        _ if error.is_fatal() => return error.into(),
        ("cuMemImportFromShareableHandle", _) => "is not that of an exported chunk",
        ("cuMemMap", code::NOT_SUPPORTED | code::INVALID_VALUE) => "is for a chunk of another size",
        _ => return error.into(),
    };
    Error::InvalidExport(format!("descriptor {index} {problem} ({error})"))
}
