//! A replay's results, for people and for scripts.

use serde_json::json;

use super::Trace;
use super::arguments::{DriverChoice, ReplayArguments};
use super::replay::Measured;
use super::target::{Target, describe_backend};
use crate::error::Error;
use crate::stats::ChunkCounts;
use crate::units::Readable;

pub(super) struct Report<'a> {
    pub arguments: &'a ReplayArguments,
    pub trace: &'a Trace,
    pub target: &'a Target,
    pub measured: &'a Measured,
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
        lines.extend(recorded.map(|recorded| {
            let verdict = if physical <= recorded { "cuvmm saves" } else { "cuvmm holds more by" };
            format!("{verdict:<32}{:>12}", Readable(recorded.abs_diff(physical)))
        }));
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
