//! Reading a PyTorch memory snapshot or an RMM log as a list of allocations and frees.

mod file;
mod frames;
mod history;
mod input;
mod json;
mod pickle;
mod records;
mod rmm;
mod trace;
mod tree;

use std::collections::HashMap;
use std::path::Path;

use self::file::Format;
use self::records::Records;
pub(super) use self::trace::{DevicePeaks, Refusal};
pub use self::trace::{Operation, Trace};
use self::tree::{Tree, Value};
use super::Progress;
use crate::snapshot::largest_groups;

/// What is wrong with a file, in words for its owner.
type Problem = String;

impl Trace {
    /// Reads the history of `device`, or of the first device that has one.
    pub fn read(path: &Path, device: Option<usize>) -> Result<Self, Problem> {
        let progress = &mut Progress::start();
        let (format, input) = file::read(path, progress)?;
        match format {
            Format::Pickle => {
                let tree = pickle::parse(input, progress)?;
                of_snapshot(&tree, device, |frames| frames::place_in_tree(&tree, frames))
            }
            Format::Json => {
                let bytes = input.into_rest();
                let text = file::as_text(&bytes);
                let tree = json::parse(&text, progress)?;
                let place = |offset| frames::place_in_json(&text[tree.number(offset)? as usize..]);
                of_snapshot(&tree, device, place)
            }
            Format::Rmm(_) if device.is_some_and(|device| device > 0) => {
                Err("is an RMM log, which is of one device: leave out --device".into())
            }
            Format::Rmm(header) => {
                let (records, warning) =
                    rmm::parse(file::as_text(&input.into_rest()).as_bytes(), &header, progress)?;
                let (mut trace, _) = history::to_trace(&records)?;
                trace.warnings.extend(warning);
                Ok(trace)
            }
        }
    }
}

/// `place` names where a block with those frames was allocated.
fn of_snapshot(
    tree: &Tree,
    device: Option<usize>,
    place: impl Fn(Value) -> Option<String>,
) -> Result<Trace, Problem> {
    let (mut trace, frames) = history::to_trace(&Records::extract(tree, device)?)?;
    let mut places = HashMap::new();
    trace.largest_groups = largest_groups(trace.live_at_peak().map(|(block, bytes)| {
        (places.entry(frames[block]).or_insert_with(|| place(frames[block])).clone(), bytes)
    }));
    let others = Records::others(tree, trace.device).filter_map(|it| history::to_trace(&it).ok());
    let peaks = others.map(|(other, _)| DevicePeaks {
        device: other.device.unwrap_or(0),
        requested: other.peak_requested(),
        reserved: other.recorded_peak_reserved().unwrap_or(0),
    });
    trace.other_devices = peaks.filter(|it| it.requested > 0 || it.reserved > 0).collect();
    Ok(trace)
}
