//! The settings: their values here, and their text in `parse`.

mod divisions;
mod parse;
mod values;

use std::fmt;
use std::path::Path;

pub(crate) use self::divisions::Divisions;
#[cfg(all(feature = "cli", unix))]
pub(crate) use self::parse::items;
pub(crate) use self::parse::{from_environment, parse};
#[cfg(feature = "cli")]
pub(crate) use self::values::size;
use crate::backend::Backend;
use crate::error::{Error, Result};
use crate::units::{MAX_BYTES, MIB};

pub(crate) const VARIABLE: &str = "CUVMM_CONF";

/// PyTorch's least `max_split_size_mb`, and the most that a block which is not split may waste.
pub(crate) const UNSPLIT_WASTE: usize = 20 * MIB;

/// How much idle memory the allocator may hold to spare itself mapping chunks again.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Slack {
    /// Up to this share of the peak of live bytes, from 0 to 1, plus 32 MiB. At 0 there is no
    /// slack: the peak rises only when no free chunk can serve.
    Fraction(f64),
    /// Any amount: no chunk is mapped twice. Idle ones are still released when memory runs out.
    Unlimited,
}

impl Default for Slack {
    /// Half a per cent.
    fn default() -> Self {
        Self::Fraction(0.005)
    }
}

/// One setting with a new value, not yet checked.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    Backend(Option<Backend>),
    ExpandableSegments(bool),
    Limit(Option<usize>),
    MemoryFraction(f64),
    Slack(Slack),
    ChunkSize(Option<usize>),
    Divisions(Box<Divisions>),
    CollectionThreshold(Option<f64>),
    MaxSplitMib(Option<usize>),
    History(usize),
    Backtraces(bool),
    Exportable(bool),
    Overflow(Option<usize>),
    SnapshotOnOom(Option<String>),
    /// A key of PyTorch's that has no meaning here.
    Foreign(&'static str),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub backend: Option<Backend>,
    limit: Option<usize>,
    memory_fraction: Option<f64>,
    pub slack: Slack,
    pub chunk_size: Option<usize>,
    pub divisions: Divisions,
    pub collection_threshold: Option<f64>,
    max_split_mib: Option<usize>,
    /// The most entries to keep.
    pub history: usize,
    pub backtraces: bool,
    pub is_exportable: bool,
    /// The most bytes on the host. It is never 0.
    pub overflow: Option<usize>,
    pub snapshot_on_oom: Option<String>,
    foreign: Vec<&'static str>,
}

impl Settings {
    pub fn apply(&mut self, change: Change) -> Result<()> {
        change.check()?;
        match change {
            Change::Backend(backend) => self.backend = backend,
            Change::ExpandableSegments(true) => {
                self.backend = self.backend.filter(|&backend| backend == Backend::Vmm);
            }
            Change::ExpandableSegments(false) => self.backend = Some(Backend::Fallback),
            Change::Limit(bytes) => self.limit = bytes,
            Change::MemoryFraction(share) => self.memory_fraction = (share < 1.0).then_some(share),
            Change::Slack(slack) => self.slack = slack,
            Change::ChunkSize(bytes) => self.chunk_size = bytes,
            Change::Divisions(divisions) => self.divisions = *divisions,
            Change::CollectionThreshold(share) => self.collection_threshold = share,
            Change::MaxSplitMib(mib) => self.max_split_mib = mib,
            Change::History(entries) => self.history = entries,
            Change::Backtraces(is_on) => self.backtraces = is_on,
            Change::Exportable(is_on) => self.is_exportable = is_on,
            Change::Overflow(bytes) => {
                self.overflow = bytes.filter(|&it| it > 0).map(|it| it.min(MAX_BYTES));
            }
            Change::SnapshotOnOom(path) => self.snapshot_on_oom = path,
            Change::Foreign(key) if self.foreign.contains(&key) => {}
            Change::Foreign(key) => self.foreign.push(key),
        }
        Ok(())
    }

    /// What can be checked only once the device is known.
    pub fn check_for(&self, device_bytes: usize) -> Result<()> {
        match self.chunk_size {
            Some(bytes) if bytes > device_bytes => Err(Error::setting(
                "chunk_size",
                format!("must be at most the device's {device_bytes} bytes, not {bytes}"),
            )),
            _ => Ok(()),
        }
    }

    /// The lower of the two settings that limit physical memory.
    pub fn limit(&self, device_bytes: usize) -> Option<usize> {
        let by_fraction = self.memory_fraction.map(|share| (device_bytes as f64 * share) as usize);
        self.limit.into_iter().chain(by_fraction).min()
    }

    /// A text that lifts whichever of those two are below `bytes`.
    pub fn raising_limit(&self, bytes: usize, device_bytes: usize) -> String {
        let size = self
            .limit
            .filter(|&it| it < bytes)
            .map(|_| format!("limit:{}MiB", bytes.div_ceil(MIB)));
        let thousandths = (bytes as f64 / device_bytes as f64 * 1000.0).floor() + 1.0;
        let share = self.memory_fraction.filter(|it| ((device_bytes as f64 * it) as usize) < bytes);
        let share = share
            .map(|_| format!("per_process_memory_fraction:{}", thousandths.min(1000.0) / 1000.0));
        Vec::from_iter(size.into_iter().chain(share)).join(",")
    }

    pub fn max_split_bytes(&self) -> Option<usize> {
        self.max_split_mib.map(|mib| mib.saturating_mul(MIB))
    }

    /// A sentence for each setting that was given and has no effect on this backend.
    pub fn ignored(&self, backend: Backend) -> Vec<String> {
        let is_fallback = backend == Backend::Fallback;
        let inert = [
            (
                self.max_split_mib.is_some() && !is_fallback,
                "max_split_size_mb",
                "it is for the fallback",
            ),
            (self.slack != Slack::default() && is_fallback, "slack", "the fallback moves nothing"),
            (self.chunk_size.is_some() && is_fallback, "chunk_size", "the fallback has no chunks"),
            (self.backtraces && self.history == 0, "backtraces", "`history` is 0"),
        ];
        let inert = inert.into_iter().filter(|it| it.0).map(|(_, key, why)| (key, why));
        let foreign = self.foreign.iter().map(|&key| (key, "it is for PyTorch's own allocator"));
        foreign.chain(inert).map(|(key, why)| format!("`{key}` is ignored: {why}")).collect()
    }
}

/// Every setting, so that the text gives the same whatever it is applied to.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn or(value: Option<impl ToString>, absent: &str) -> String {
            value.map_or(absent.to_owned(), |value| value.to_string())
        }
        let slack = if let Slack::Fraction(share) = self.slack { Some(share) } else { None };
        let items = [
            ("backend", or(self.backend, "auto")),
            ("limit", or(self.limit.map(values::exact_size), "none")),
            ("slack", or(slack, "unlimited")),
            ("chunk_size", or(self.chunk_size.map(values::exact_size), "auto")),
            ("history", self.history.to_string()),
            ("backtraces", self.backtraces.to_string()),
            ("exportable", self.is_exportable.to_string()),
            ("roundup_power2_divisions", self.divisions.to_string()),
            ("per_process_memory_fraction", or(self.memory_fraction, "1")),
            ("garbage_collection_threshold", or(self.collection_threshold, "none")),
            ("max_split_size_mb", or(self.max_split_mib, "none")),
            ("overflow", or(self.overflow.map(values::exact_size), "none")),
            ("snapshot_on_oom", or(self.snapshot_on_oom.as_ref(), "none")),
        ];
        f.write_str(&items.map(|(key, value)| format!("{key}:{value}")).join(","))
    }
}

impl Change {
    pub fn has_key_of(&self, other: &Self) -> bool {
        std::mem::discriminant(self) == std::mem::discriminant(other)
    }

    fn check(&self) -> Result<()> {
        let not_a_share = |share: f64| format!("must be a fraction from 0 to 1, not {share}");
        let (key, problem) = match *self {
            Self::MemoryFraction(share) if !(0.0..=1.0).contains(&share) => {
                ("per_process_memory_fraction", not_a_share(share))
            }
            Self::Slack(Slack::Fraction(share)) if !(0.0..=1.0).contains(&share) => {
                ("slack", not_a_share(share))
            }
            Self::CollectionThreshold(Some(share)) if !(0.0 < share && share < 1.0) => (
                "garbage_collection_threshold",
                format!("must be above 0 and below 1, not {share}"),
            ),
            Self::ChunkSize(Some(0)) => ("chunk_size", "must be more than 0".into()),
            Self::MaxSplitMib(Some(mib)) if mib < UNSPLIT_WASTE / MIB => (
                "max_split_size_mb",
                format!("must be at least {}, not {mib}", UNSPLIT_WASTE / MIB),
            ),
            Self::Backtraces(true) if cfg!(not(feature = "backtrace")) => (
                "backtraces",
                "needs the feature `backtrace`, which only a Rust program can turn on".into(),
            ),
            Self::SnapshotOnOom(Some(ref path)) => match path_problem(path) {
                Some(problem) => ("snapshot_on_oom", format!("can't be {path:?}: {problem}")),
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        Err(Error::setting(key, problem))
    }
}

/// The settings' text must parse back, and a job is not to learn at its end that it has no snapshot.
fn path_problem(text: &str) -> Option<&'static str> {
    let path = Path::new(text);
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    if text.contains([',', ';', '#', '[', ']', '\n', '\r', '\0']) {
        Some("a setting's value has no comma, semicolon, `#`, bracket or line break")
    } else if path.file_name().is_none() || path.is_dir() || text.ends_with('/') {
        Some("it is a folder, so add a file's name")
    } else if !folder.is_dir() {
        Some(if text.starts_with('~') {
            "write the home folder out"
        } else {
            "there is no such folder"
        })
    } else {
        None
    }
}
