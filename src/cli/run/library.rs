//! The libraries that the command carries. They go in the user's cache, since a child may start at any
//! later time.

use std::path::{Path, PathBuf};
use std::{env, fs, io, path, process};

use crate::cli::{Failure, Status};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuvmm.so"));
/// It is empty, and gives the library to the programs that ask for the versioned name.
const FORWARDER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuvmm.so.1"));

pub(super) fn install() -> Result<[PathBuf; 2], Failure> {
    let refusal = |message: String| Failure(Status::BadInput, message);
    if LIBRARY.is_empty() {
        let why = "it is for Linux on x86-64 with glibc, and is built from the whole checkout";
        return Err(refusal(format!("this build has no `run`: {why}")));
    }
    let chosen = env::var_os("XDG_CACHE_HOME").and_then(|it| path::absolute(it).ok());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache =
        cache.ok_or_else(|| refusal("there is no home folder: set XDG_CACHE_HOME".into()))?;
    let folder = cache.join(concat!("cuvmm/run-", env!("CUVMM_RUN_HASH")));
    let put = |name: &str, contents: &[u8]| {
        let path = folder.join(name);
        if !fs::read(&path).is_ok_and(|it| it == contents) {
            write(&path, contents).map_err(|error| {
                let hint = "set XDG_CACHE_HOME to a folder that can be";
                refusal(format!("{} can't be written ({error}): {hint}", path.display()))
            })?;
        }
        Ok(path)
    };
    Ok([put("libcuvmm.so.1", FORWARDER)?, put("libcuvmm.so", LIBRARY)?])
}

/// Other processes may be writing it too, or running it.
fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension(process::id().to_string());
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(&draft, contents).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}
