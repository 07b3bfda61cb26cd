//! Names the library, so that a process loads it once however many parts of it link to it.

use std::env;
use std::error::Error;

/// The number changes only if the interface breaks.
const SONAME: &str = "libcuvmm.so.1";
const UNVERSIONED: &str = "libcuvmm.so";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" {
        return Ok(());
    }
    // `cuvmm run` preloads its copy with a forwarder, which has the other name.
    let name = if cfg!(feature = "run") { UNVERSIONED } else { SONAME };
    // It is never unloaded either: hosts keep its memory, and pointers to its functions.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{name},-z,nodelete");
    #[cfg(unix)]
    link_soname(env::var("OUT_DIR")?.as_ref());
    Ok(())
}

/// Cargo writes only the unversioned file, and a program that links to that asks for the soname.
#[cfg(unix)]
fn link_soname(out: &std::path::Path) {
    let link = out.ancestors().nth(3).unwrap_or(out).join(SONAME);
    if let Err(error) = std::os::unix::fs::symlink(UNVERSIONED, &link)
        && error.kind() != std::io::ErrorKind::AlreadyExists
    {
        println!("cargo::warning={} can't be linked to {UNVERSIONED}: {error}", link.display());
    }
}
