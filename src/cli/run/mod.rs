//! `cuvmm run`. The command becomes the program, so the status, signals and streams are the program's own.

mod library;
mod program;

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{self, Command};

use super::arguments::RunArguments;
use super::{Failure, Status, outputs, target};
use crate::error::{Result, warn};
use crate::settings::{self, Change, Settings};

/// The latest entries that a snapshot has, unless the setting says otherwise.
const HISTORY: usize = 1_000_000;

/// JAX takes most of the card at once unless it is told otherwise.
const JAX_DEFAULTS: [(&str, &str); 2] =
    [("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"), ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")];

/// It returns only if the program can't be started.
pub(super) fn run(arguments: &RunArguments) -> Result<String, Failure> {
    let RunArguments { program, all, report, .. } = arguments;
    // It comes back absolute, since the program may change its folder.
    let check = |path| outputs::check_one("--snapshot-out", path, &[]).map(OsString::from);
    let snapshot = arguments.snapshot_out.as_deref().map(check).transpose()?;
    let mut command = Command::new(&program[0]);
    command
        .args(&program[1..])
        .env("CUVMM", "1")
        .env("CUVMM_CONF", conf(arguments).map_err(target::refusal)?);
    command.env("LD_PRELOAD", preloads(library::install()?)?);
    command.envs(JAX_DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()));

    let flag = |is_on: bool| is_on.then(|| OsString::from("1"));
    for (name, value) in [
        ("CUVMM_RUN_PID", Some(process::id().to_string().into())),
        ("CUVMM_RUN_ALL", flag(*all)),
        ("CUVMM_RUN_REPORT", flag(*report)),
        ("CUVMM_RUN_SNAPSHOT", snapshot),
    ] {
        command.env_remove(name).envs(value.map(|value| (name, value)));
    }

    let name = program[0].display();
    if let Some(why) = program::obstacle(&program[0]) {
        warn(&format!("{name} can't be intercepted, because it {why}"));
    }
    let error = command.exec();
    Err(match error.kind() {
        ErrorKind::NotFound if which::which(&program[0]).is_err() => {
            Failure(Status::NotFound, format!("{name} was not found"))
        }
        ErrorKind::NotFound => {
            Failure(Status::NotFound, format!("the interpreter of {name} was not found"))
        }
        _ => Failure(Status::NotRunnable, format!("{name} can't be run: {error}")),
    })
}

/// `CUVMM_CONF` with the flags' settings on top. It names no other key, since a host may have its own
/// defaults for those.
fn conf(arguments: &RunArguments) -> Result<String> {
    let mut changes =
        Vec::from_iter(arguments.snapshot_out.as_ref().map(|_| Change::History(HISTORY)));
    changes.extend(settings::from_environment()?);
    changes.extend(settings::parse(&arguments.config.join("\n"))?);
    let mut merged = Settings::default();
    changes.iter().try_for_each(|change| merged.apply(change.clone()))?;

    let (merged, defaults) = (merged.to_string(), Settings::default().to_string());
    let is_named = |item: &Change| changes.iter().any(|it| it.has_key_of(item));
    let (all, defaults) = (settings::items(&merged), settings::parse(&defaults)?);
    let mut kept = Vec::new();
    for item in all {
        if settings::parse(item)?.iter().any(|it| is_named(it) || !defaults.contains(it)) {
            kept.push(item);
        }
    }
    Ok(kept.join(","))
}

/// Ours come last, since a sanitizer's library must be the first.
fn preloads(libraries: [PathBuf; 2]) -> Result<OsString, Failure> {
    let folder = libraries[0].parent().unwrap_or(&libraries[0]);
    if folder.as_os_str().as_encoded_bytes().iter().any(|it| b" :$".contains(it)) {
        let problem = "has a space, a colon or a dollar sign, which LD_PRELOAD can't take";
        let message =
            format!("{} {problem}: set XDG_CACHE_HOME to another folder", folder.display());
        return Err(Failure(Status::BadInput, message));
    }
    let earlier = env::var_os("LD_PRELOAD").filter(|it| !it.is_empty());
    Ok(Vec::from_iter(earlier.into_iter().chain(libraries.map(OsString::from))).join(":".as_ref()))
}
