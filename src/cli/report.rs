//! A replay's results, for people and for scripts.

use serde_json::json;

use super::Trace;
use super::arguments::{DriverChoice, ReplayArguments};
use super::replay::{Measured, Target};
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
        let ChunkCounts { created, mapped, unmapped, released } = measured.chunks;
        let report = json!({
            "driver": self.driver_name(),
            "backend": self.target.allocator.backend().to_string(),
            "allocations": trace.allocations,
            "operations": trace.operations.len(),
            "peak_requested_bytes": measured.stats.requested.peak,
            "peak_allocated_bytes": measured.stats.allocated.peak,
            "peak_physical_bytes": measured.peak_physical,
            "recorded_peak_reserved_bytes": trace.recorded_peak_reserved,
            "chunks":
                { "created": created, "mapped": mapped, "unmapped": unmapped, "released": released },
            "settled_after": measured.settled_after,
            "warm_ns_per_op": measured.warm_ns_per_op,
        });
        format!("{report:#}")
    }

    pub fn text(&self) -> String {
        let Self { arguments, trace, measured, .. } = self;
        let requested = measured.stats.requested.peak;
        let (recorded, physical) = (trace.recorded_peak_reserved, measured.peak_physical);
        let ChunkCounts { created, mapped, unmapped, released } = measured.chunks;
        let held = |label: &str, bytes: usize| {
            let share = 100.0 * requested as f64 / bytes as f64;
            let share = if bytes > 0 { format!("{share:.1}%") } else { String::new() };
            format!("{label:<32}{:>12}{share:>12}", Readable(bytes))
        };
        let mut lines = vec![
            format!("history  device {} of {}", trace.device, arguments.file.display()),
            format!("driver   {}", self.driver_line()),
            format!("backend  {}", self.backend_line()),
        ];
        lines.extend(arguments.limit.map(|limit| format!("limit    {}", Readable(limit))));
        lines.extend([
            String::new(),
            format!("{:<32}{:>12}{:>12}", "", "peak", "efficiency"),
            format!("{:<32}{:>12}", "requested by the program", Readable(requested)),
            held("held by the recorded allocator", recorded),
            held("held by cuvmm", physical),
            format!(
                "{:<32}{:>12}",
                if physical <= recorded { "cuvmm saves" } else { "cuvmm holds more by" },
                Readable(recorded.abs_diff(physical))
            ),
            String::new(),
            format!("{} allocations in {} operations", trace.allocations, trace.operations.len()),
            format!(
                "chunks: {created} created, {mapped} mapped, {unmapped} unmapped, {released} released"
            ),
            format!("no memory call to the driver after operation {}", measured.settled_after),
        ]);
        lines.extend(measured.warm_ns_per_op.map(|ns| format!("warm: {ns:.0} ns an operation")));
        lines.join("\n")
    }

    fn driver_name(&self) -> &'static str {
        match self.target.driver {
            DriverChoice::Cuda => "cuda",
            DriverChoice::Auto | DriverChoice::Sim => "sim",
            DriverChoice::SimLegacy => "sim-legacy",
        }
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
        format!("{}: {what} of {size}{why}", self.driver_name())
    }

    fn backend_line(&self) -> String {
        let allocator = &self.target.allocator;
        let why = allocator.fallback_reason().map(|reason| format!(", because {reason}"));
        format!("{}{}", allocator.backend(), why.unwrap_or_default())
    }
}
