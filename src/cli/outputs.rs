//! The files that the command writes.

use std::fs;
use std::path::{Path, PathBuf};

use super::arguments::ReplayArguments;
use super::plot::{Curve, Plot};
use super::replay::Record;
use super::{Failure, Status, Trace};

/// Refuses, before any work, a path that can't be written or that would overwrite another in use.
pub(super) fn check(arguments: &ReplayArguments) -> Result<(), Failure> {
    let mut in_use = Vec::from_iter(resolve(&arguments.file));
    for (flag, path) in [("--snapshot-out", &arguments.snapshot_out), ("--plot", &arguments.plot)] {
        if let Some(path) = path {
            in_use.push(check_one(flag, path, &in_use)?);
        }
    }
    Ok(())
}

/// The same for one flag. It gives the file's one name.
pub(super) fn check_one(flag: &str, path: &Path, in_use: &[PathBuf]) -> Result<PathBuf, Failure> {
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_another_format =
        ["png", "jpg", "jpeg", "pdf", "gif", "json", "gz"].iter().any(|it| extension == *it);
    let problem = match resolve(path) {
        None => "is in a folder that doesn't exist",
        Some(_) if path.is_dir() => "is a folder",
        Some(whole) if in_use.iter().any(|other| is_same(other, &whole)) => {
            "would overwrite another file of this command"
        }
        Some(_) if is_another_format && flag == "--plot" => "would be an SVG: name it .svg",
        Some(_) if is_another_format => "would be a plain pickle: name it .pickle",
        Some(whole) => return Ok(whole),
    };
    Err(Failure(Status::BadInput, format!("{flag} {} {problem}", path.display())))
}

fn is_same(first: &Path, second: &Path) -> bool {
    // Only plain files are opened to compare them: opening a pipe would block.
    first == second
        || first.is_file()
            && second.is_file()
            && same_file::is_same_file(first, second).unwrap_or(false)
}

/// The one name of a file, which need not exist yet.
fn resolve(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().or_else(|| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    })
}

pub(super) fn write(
    arguments: &ReplayArguments,
    trace: &Trace,
    record: &Record,
) -> Result<(), Failure> {
    let failure = |path: &Path, why: String| {
        Failure(Status::BadInput, format!("{} can't be written: {why}", path.display()))
    };
    if let Some((path, snapshot)) = arguments.snapshot_out.as_ref().zip(record.snapshot.as_ref()) {
        snapshot.save(path).map_err(|error| failure(path, error.to_string()))?;
    }
    let Some(path) = &arguments.plot else { return Ok(()) };
    let operations = trace.operations.len();
    let recorded = trace.recorded_reserved.as_ref().map(|steps| Curve::of_steps(operations, steps));
    let plot = Plot {
        title: &arguments.file.file_name().unwrap_or_default().to_string_lossy(),
        operations,
        requested: &record.requested,
        physical: &record.physical,
        recorded: recorded.as_ref(),
    };
    plot.svg().and_then(|svg| Ok(fs::write(path, svg)?)).map_err(|it| failure(path, it.to_string()))
}
