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
    // Nothing links to the preloaded copy. Its name serves the programs that need the unversioned one.
    let name = if cfg!(feature = "run") { UNVERSIONED } else { SONAME };
    // It is never unloaded either: hosts keep its memory, and pointers to its functions.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{name},-z,nodelete");
    #[cfg(unix)]
    link_soname(env::var("OUT_DIR")?.as_ref())?;
    Ok(())
}

/// Cargo writes only the unversioned file, and a program that links to that asks for the soname.
#[cfg(unix)]
fn link_soname(out: &std::path::Path) -> std::io::Result<()> {
    let link = out.ancestors().nth(3).unwrap_or(out).join(SONAME);
    match std::os::unix::fs::symlink(UNVERSIONED, link) {
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}
