//! Settings as text: `key:value,key:value`, as in `PYTORCH_ALLOC_CONF`.

use super::values::{count, fraction, mebibytes, size, switch};
use super::{Change, Divisions, Slack, VARIABLE};
use crate::backend::Backend;
use crate::error::{Error, Result};

/// All the settings together take a few hundred.
const MAX_BYTES: usize = 4096;

type Reader = fn(&str) -> Result<Change, String>;

/// The only key whose value keeps its letter case, and may have a colon.
const PATH_KEY: &str = "snapshot_on_oom";

const KEYS: [(&str, Reader); 14] = [
    ("backend", backend),
    ("limit", |text| optional(text, size).map(Change::Limit)),
    ("overflow", overflow),
    (PATH_KEY, path),
    ("slack", slack),
    ("chunk_size", |text| optional(text, size).map(Change::ChunkSize)),
    ("history", history),
    ("backtraces", |text| switch(text).map(Change::Backtraces)),
    ("exportable", |text| switch(text).map(Change::Exportable)),
    ("roundup_power2_divisions", |text| divisions(text).map(Box::new).map(Change::Divisions)),
    ("per_process_memory_fraction", |text| fraction(text).map(Change::MemoryFraction)),
    ("garbage_collection_threshold", |it| optional(it, fraction).map(Change::CollectionThreshold)),
    ("max_split_size_mb", |text| optional(text, mebibytes).map(Change::MaxSplitMib)),
    ("expandable_segments", |text| switch(text).map(Change::ExpandableSegments)),
];

/// PyTorch's other keys.
const FOREIGN_KEYS: [&str; 16] = [
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
    "graph_capture_record_stream_reuse",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "roundup_bypass_threshold_mb",
    "throw_on_cudamalloc_oom",
];

/// The changes that a text asks for, each of them valid.
pub(crate) fn parse(text: &str) -> Result<Vec<Change>> {
    if text.len() > MAX_BYTES {
        let start: String = text.chars().take(20).collect();
        return Err(Error::setting(start, format!("starts a text of over {MAX_BYTES} bytes")));
    }
    let mut changes: Vec<(&str, Change)> = Vec::new();
    let lines = text.split(['\n', '\r']).map(without_comment);
    for item in items(&Vec::from_iter(lines).join("\n")) {
        let (key, change) = read(item)?;
        change.check()?;
        match changes.iter().find(|(_, earlier)| earlier.contradicts(&change)) {
            Some(&(other, _)) if other == key => {
                return Err(Error::setting(key, "is given twice, with different values"));
            }
            Some(&(other, _)) => return Err(Error::setting(key, format!("contradicts `{other}`"))),
            None => changes.push((key, change)),
        }
    }
    Ok(changes.into_iter().map(|(_, change)| change).collect())
}

/// Those of `CUVMM_CONF`.
pub(crate) fn from_environment() -> Result<Vec<Change>> {
    let text = std::env::var_os(VARIABLE).unwrap_or_default();
    parse(&text.to_string_lossy()).map_err(|error| match error {
        Error::InvalidSetting { name, problem } => {
            Error::setting(name, format!("in {VARIABLE} {problem}"))
        }
        other => other,
    })
}

impl Change {
    fn contradicts(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Foreign(_), _) => false,
            (&Self::Backend(backend), &Self::ExpandableSegments(is_expandable))
            | (&Self::ExpandableSegments(is_expandable), &Self::Backend(backend)) => {
                is_expandable == (backend == Some(Backend::Fallback))
            }
            _ => self.has_key_of(other) && self != other,
        }
    }
}

/// A `#` in the middle of a path stays, so that the path is refused and not cut short.
fn without_comment(line: &str) -> &str {
    let before = line.split('#').next().unwrap_or(line);
    let last = before.rsplit([',', ';']).next().unwrap_or(before).to_lowercase().replace('-', "_");
    if last.contains(PATH_KEY) && bare(&last).len() >= last.trim_start().len() {
        line
    } else {
        before
    }
}

/// Without the variable's name, which a line from a shell or an `.env` file starts with.
fn unassigned(item: &str) -> &str {
    let is_variable = |name: &str| {
        let name = name.to_lowercase();
        let name = name.strip_prefix("export ").unwrap_or(&name).trim();
        name.ends_with("_conf")
            && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    };
    item.split_once('=').filter(|(name, _)| is_variable(name)).map_or(item, |(_, rest)| bare(rest))
}

fn bare(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'“”‘’\u{feff}".contains(c))
}

/// The parts between the separators that are outside brackets.
pub(crate) fn items(text: &str) -> impl Iterator<Item = &str> {
    let mut is_in_list = false;
    let parts = text.split(move |c| {
        is_in_list = c == '[' || is_in_list && c != ']';
        !is_in_list && matches!(c, ',' | ';' | '\n')
    });
    parts.map(bare).map(unassigned).filter(|item| !item.is_empty())
}

fn pair(item: &str) -> Option<(&str, &str)> {
    item.split_once([':', '=']).map(|(key, value)| (bare(key), bare(value)))
}

fn read(item: &str) -> Result<(&'static str, Change)> {
    let (typed, value) = pair(item).unwrap_or((item, ""));
    let typed = &typed.to_lowercase();
    let name = typed.replace('-', "_");
    let lowered = value.to_lowercase();
    let value = if name == PATH_KEY { value } else { &lowered };
    // Only a list has pairs of its own.
    let rest =
        value.strip_prefix('[').map_or(value, |it| it.split_once(']').unzip().1.unwrap_or(""));
    // A path may have those signs, but not after a space.
    let rest = if name == PATH_KEY { rest.split_once(' ').unzip().1.unwrap_or("") } else { rest };
    if rest.contains([':', '=', '[']) {
        return Err(Error::setting(typed, "runs into the next: put a comma between settings"));
    }
    if let Some(key) = FOREIGN_KEYS.into_iter().find(|&key| key == name) {
        // An open list would swallow the settings after it.
        if value.starts_with('[') && !value.ends_with(']') {
            return Err(Error::setting(key, "has a list with no `]` at its end"));
        }
        return Ok((key, Change::Foreign(key)));
    }
    let Some((key, reader)) = KEYS.into_iter().find(|&(key, _)| key == name) else {
        return Err(Error::setting(typed, unknown(&name)));
    };
    if value.is_empty() {
        return Err(Error::setting(key, format!("has no value: write `{key}:VALUE`")));
    }
    let refuse = |why| Error::setting(key, format!("can't be `{}`: {why}", value.escape_debug()));
    Ok((key, reader(value).map_err(refuse)?))
}

fn unknown(name: &str) -> String {
    if name.starts_with(|c: char| c.is_ascii_digit()) {
        return "is a number: a comma ends a setting, so write 0.5 and 1000 without one".into();
    }
    let known = KEYS.map(|(key, _)| key).into_iter().chain(FOREIGN_KEYS);
    if let Some((key, value)) = name.split_once(' ')
        && known.clone().any(|it| it == key)
    {
        return format!("lacks its colon: write `{key}:{}`", value.trim().escape_debug());
    }
    // What is cut short, such as `max_split`, is nearer to its key than to any short one.
    let distance = |key: &&str| (!key.contains(name), edit_distance(name, key));
    format!("is not known; the nearest is `{}`", known.min_by_key(distance).unwrap_or_default())
}

fn edit_distance(from: &str, to: &str) -> usize {
    let mut row: Vec<_> = (0..=to.len()).collect();
    for (done, old) in from.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (at, new) in to.bytes().enumerate() {
            let best = (diagonal + usize::from(old != new)).min(row[at].min(row[at + 1]) + 1);
            diagonal = std::mem::replace(&mut row[at + 1], best);
        }
    }
    row[to.len()]
}

fn optional<T>(text: &str, read: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let is_absent = matches!(text, "none" | "auto" | "off" | "false" | "unlimited");
    (!is_absent).then(|| read(text)).transpose()
}

fn backend(text: &str) -> Result<Change, String> {
    match text {
        "auto" => Ok(Change::Backend(None)),
        "vmm" => Ok(Change::Backend(Some(Backend::Vmm))),
        "fallback" => Ok(Change::Backend(Some(Backend::Fallback))),
        "native" => Ok(Change::Foreign("backend:native")),
        "cudamallocasync" => Ok(Change::Foreign("backend:cudaMallocAsync")),
        _ => Err("expected auto, vmm or fallback".into()),
    }
}

fn overflow(text: &str) -> Result<Change, String> {
    if matches!(text, "unlimited" | "auto" | "true" | "on") {
        return Err("it needs a cap, such as 8GiB".into());
    }
    optional(text, size).map(Change::Overflow)
}

fn path(text: &str) -> Result<Change, String> {
    let word = text.to_lowercase();
    match switch(&word) {
        Ok(true) => Err("expected a file, such as out_of_memory.pickle".into()),
        off => Ok(Change::SnapshotOnOom((off.is_err() && word != "none").then(|| text.into()))),
    }
}

fn history(text: &str) -> Result<Change, String> {
    Ok(Change::History(match text {
        "unlimited" => usize::MAX,
        "none" | "off" | "false" => 0,
        _ => count(text).map_err(|why| format!("{why}, or `unlimited`"))?,
    }))
}

fn slack(text: &str) -> Result<Change, String> {
    Ok(Change::Slack(match text {
        "unlimited" => Slack::Unlimited,
        "auto" => Slack::default(),
        "none" | "off" | "false" => Slack::Fraction(0.0),
        _ => Slack::Fraction(fraction(text)?),
    }))
}

fn divisions(text: &str) -> Result<Divisions, String> {
    let list = text.strip_prefix('[').map(|rest| rest.strip_suffix(']').ok_or("expected `]`"));
    let (mut by_size, mut above) = (Vec::new(), None);
    match list.transpose()? {
        None => above = optional(text, count)?,
        Some(list) => {
            for item in items(list) {
                match pair(item).filter(|_| above.is_none()) {
                    Some((">", steps)) => above = Some(count(steps)?),
                    Some((mib, steps)) => by_size.push((mebibytes(mib)?, count(steps)?)),
                    None => return Err("expected a list such as [256:2,512:4,>:8]".into()),
                }
            }
        }
    }
    Divisions::new(&by_size, above).map_err(|why| format!("it {why}"))
}
