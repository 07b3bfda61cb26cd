//! A replay's results, for people and for scripts.

use serde_json::json;

use super::Trace;
use super::arguments::{DriverChoice, ReplayArguments};
use super::recording::Refusal;
use super::replay::Measured;
use super::target::{Target, describe_backend};
use crate::error::Error;
use crate::stats::ChunkCounts;
use crate::units::{MIB, Readable};

const TOO_SHORT: &str = "The history is too short to tell what cuvmm would save: most of what was \
    held came before it.\nCall torch.cuda.memory._record_memory_history() at the program's start, \
    with no max_entries,\nand take the snapshot after several steps.";
/// PyTorch's largest segment for a request that it rounds up.
const MOST_ROUNDING: usize = 20 * MIB;

pub(super) struct Report<'a> {
    pub arguments: &'a ReplayArguments,
    pub trace: &'a Trace,
    pub target: &'a Target,
    pub measured: &'a Measured,
    pub smallest_card: Option<usize>,
    /// For the recording's last failed request, if it has one.
    pub lacking: usize,
}

impl Report<'_> {
    pub fn json(&self) -> String {
        let Self { trace, measured, .. } = self;
        let counts = |ChunkCounts { created, mapped, moved, unmapped, released }| {
            json!({
                "created": created,
                "mapped": mapped,
                "moved": moved,
                "unmapped": unmapped,
                "released": released,
            })
        };
        let groups = trace.largest_groups.iter();
        let groups =
            groups.map(|it| json!({ "place": it.place, "blocks": it.blocks, "bytes": it.bytes }));
        let refusal = trace.refusal.map(|it| {
            json!({
                "count": it.count,
                "requested_bytes": it.bytes,
                "available_bytes": it.available,
                "lacking_bytes": self.lacking,
            })
        });
        let devices = trace.other_devices.iter().map(|it| {
            json!({
                "device": it.device,
                "peak_requested_bytes": it.requested,
                "recorded_peak_reserved_bytes": it.reserved,
            })
        });
        let report = json!({
            "driver": self.target.driver.name(),
            "backend": self.target.allocator.backend().to_string(),
            "settings": self.target.allocator.settings(),
            "allocations": trace.allocations,
            "operations": trace.operations.len(),
            "peak_requested_bytes": measured.stats.requested_bytes.all.peak,
            "peak_allocated_bytes": measured.stats.allocated_bytes.all.peak,
            "peak_physical_bytes": measured.peak_physical,
            "peak_overflow_bytes": measured.stats.overflow_bytes.peak,
            "recorded_peak_reserved_bytes": trace.recorded_peak_reserved(),
            "history_is_too_short": trace.is_too_short,
            "smallest_card_bytes": self.smallest_card,
            "largest_groups": Vec::from_iter(groups),
            "recorded_out_of_memory": refusal,
            "other_devices": Vec::from_iter(devices),
            "chunks": counts(measured.chunks),
            "chunks_in_last_pass": counts(measured.chunks_in_last_pass),
            "settled_after": measured.settled_after,
            "warm_ns_per_op": measured.warm_ns_per_op,
        });
        format!("{report:#}")
    }

    pub fn text(&self) -> String {
        let Self { arguments, trace, measured, .. } = self;
        let requested = measured.stats.requested_bytes.all.peak;
        let on_host = measured.stats.overflow_bytes.peak;
        let (recorded, physical) =
            (trace.recorded_peak_reserved(), measured.peak_physical + on_host);
        let counts = |ChunkCounts { created, mapped, moved, unmapped, released }| {
            format!(
                "{created} created, {mapped} mapped, {moved} moved, {unmapped} unmapped, \
                 {released} released"
            )
        };
        let held = |label: &str, bytes: usize| {
            let share = 100.0 * requested as f64 / bytes as f64;
            let share = if bytes > 0 { format!("{share:.1}%") } else { String::new() };
            format!("{label:<32}{:>12}{share:>12}", Readable(bytes))
        };
        let device = trace.device.map(|device| format!("device {device} of ")).unwrap_or_default();
        let mut lines = vec![
            format!("history  {device}{}", arguments.file.display()),
            format!("driver   {}", self.driver_line()),
            format!("backend  {}", describe_backend(&self.target.allocator)),
            format!("settings {}", self.target.allocator.settings()),
            String::new(),
            format!("{:<32}{:>12}{:>12}", "", "peak", "efficiency"),
            format!("{:<32}{:>12}", "requested by the program", Readable(requested)),
        ];
        lines.extend(recorded.map(|recorded| held("held by the recorded allocator", recorded)));
        lines.push(held("held by cuvmm", physical));
        lines.extend(
            (on_host > 0)
                .then(|| format!("{:<32}{:>12}", "  of that, on the host", Readable(on_host))),
        );
        lines.extend(recorded.filter(|_| !trace.is_too_short).map(|recorded| {
            let verdict = if physical <= recorded { "cuvmm saves" } else { "cuvmm holds more by" };
            format!("{verdict:<32}{:>12}", Readable(recorded.abs_diff(physical)))
        }));
        let card = |bytes| format!("{:<32}{:>12}", "smallest card that it fits", Readable(bytes));
        lines.extend(self.smallest_card.map(card));
        lines.extend(self.findings().into_iter().flat_map(|it| [String::new(), it]));
        lines.extend([
            String::new(),
            format!("{} allocations in {} operations", trace.allocations, trace.operations.len()),
            format!("chunks: {}", counts(measured.chunks)),
            format!("no memory call to the driver after operation {}", measured.settled_after),
        ]);
        if let Some(ns) = measured.warm_ns_per_op {
            lines
                .push(format!("chunks in the last pass: {}", counts(measured.chunks_in_last_pass)));
            lines.push(format!("warm: {ns:.0} ns an operation"));
        }
        lines.join("\n")
    }

    /// A paragraph for each thing that the table alone would hide.
    fn findings(&self) -> Vec<String> {
        let Trace { is_too_short, refusal, largest_groups, other_devices, .. } = self.trace;
        let list = |title: &str, items: Vec<String>| {
            (!items.is_empty()).then(|| format!("{title}\n{}", items.join("\n")))
        };
        let devices = other_devices.iter().map(|it| {
            let (requested, held) = (Readable(it.requested), Readable(it.reserved));
            format!("  device {}: {requested} requested and {held} held at the peak", it.device)
        });
        let findings = [
            is_too_short.then(|| TOO_SHORT.to_owned()),
            refusal.map(|failed| self.verdict(failed)),
            list(
                "The largest groups of live blocks at the peak are:",
                largest_groups.iter().map(ToString::to_string).collect(),
            ),
            list("The file has other devices too, which --device chooses:", devices.collect()),
        ];
        findings.into_iter().flatten().collect()
    }

    fn verdict(&self, Refusal { count, bytes, device_free, available, .. }: Refusal) -> String {
        let when = if count > 1 { format!(" {count} times, last") } else { String::new() };
        let mut text = format!(
            "The recording ran out of memory{when} at a request for {}, with {} of the card open to it.\n",
            Readable(bytes),
            Readable(available),
        );
        text += &match self.lacking {
            0 => "Under cuvmm that request would have fitted.".into(),
            lacking => format!(
                "Under cuvmm it would not have fitted either, by about {}.",
                Readable(lacking)
            ),
        };
        if device_free > bytes.saturating_add(MOST_ROUNDING) {
            text += "\nThe card had room for it, so a limit refused it, and the file doesn't say which.";
        }
        text
    }

    fn driver_line(&self) -> String {
        let is_real = self.target.driver == DriverChoice::Cuda;
        let size = Readable(self.target.allocator.open_device().total_bytes);
        let what = if is_real { "a real GPU" } else { "a simulated device" };
        let why = match &self.target.no_gpu {
            None => String::new(),
            Some(Error::NoDriver(_)) => ", because no CUDA driver was found".into(),
            Some(error) => format!(", because {error}"),
        };
        format!("{}: {what} of {size}{why}", self.target.driver.name())
    }
}
