//! The report and the snapshots that a process gives at its exit.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, process};

use allocator::host::{DEVICES, Hosted, is_forked};

use crate::options::{OPTIONS, tell};
use crate::python;

pub(crate) extern "C" fn start() {
    LazyLock::force(&OPTIONS);
    // SAFETY: the library is never unloaded. This comes before the program's handlers, and so runs after them.
    unsafe { libc::atexit(finish) };
}

extern "C" fn finish() {
    if is_forked() {
        return;
    }
    let has_served = |host: &&Hosted| host.highest()[0] > 0;
    let used = Vec::from_iter(DEVICES.all().filter(has_served));
    let program = env::current_exe().unwrap_or_default();
    let name = format!(
        "process {} ({})",
        process::id(),
        program.file_name().unwrap_or_default().display()
    );
    if OPTIONS.is_first_process() {
        python::warn_if_unserved();
        if used.is_empty() && (OPTIONS.has_report || OPTIONS.snapshot.is_some()) {
            let hint =
                if OPTIONS.serves_all { "" } else { "; cudaMalloc and cuMemAlloc need --all" };
            tell(&format!("nothing was intercepted in {name}{hint}"));
        }
    }
    for host in &used {
        let [requested, held] = host.highest().map(|bytes| bytes as f64 / f64::from(1 << 20));
        let name = format!("{name}, device {}", host.device());
        if OPTIONS.has_report {
            tell(&format!("{name}: peak requested {requested:.1} MiB, peak held {held:.1} MiB"));
        }
        if let Some(given) = &OPTIONS.snapshot {
            let path = own_path(given, (used.len() > 1).then(|| host.device()));
            match host.snapshot().save(&path) {
                Ok(()) => tell(&format!("{name}: the snapshot is in {}", path.display())),
                Err(error) => tell(&format!("{} can't be written: {error}", path.display())),
            }
        }
    }
}

/// A child adds its number to the name, and a process with several devices theirs.
fn own_path(given: &Path, device: Option<usize>) -> PathBuf {
    let mut name = given.file_stem().unwrap_or_default().to_owned();
    if !OPTIONS.is_first_process() {
        name.push(format!(".{}", process::id()));
    }
    if let Some(device) = device {
        name.push(format!(".device{device}"));
    }
    given.with_file_name(name).with_added_extension(given.extension().unwrap_or_default())
}
