//! Builds the library that `cuvmm run` preloads, for the command to carry: `cargo install` installs no
//! shared library. Without the feature `cli`, this does nothing.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// Names a library that has been built already, with the feature `run` of `cuvmm-c`.
const PREBUILT: &str = "CUVMM_RUN_LIBRARY";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if !cfg!(feature = "cli") {
        return Ok(());
    }
    println!("cargo::rerun-if-env-changed={PREBUILT}");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let library = match env::var_os(PREBUILT) {
        _ if target != "x86_64-unknown-linux-gnu" => Vec::new(),
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            fs::read(path)?
        }
        None if Path::new("bindings/run").is_dir() => fs::read(build(&out, &target)?)?,
        None => Vec::new(),
    };
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    println!("cargo::rustc-env=CUVMM_RUN_HASH={:016x}", hasher.finish());
    let (written, forwarder) = (out.join("libcuvmm.so"), out.join("libcuvmm.so.1"));
    fs::write(&written, &library)?;
    if library.is_empty() { Ok(fs::write(forwarder, "")?) } else { link(&forwarder, &written) }
}

/// A library has only one soname, so the versioned name goes to an empty one that needs it.
fn link(forwarder: &Path, library: &Path) -> Result<(), Box<dyn Error>> {
    let mut linker = Command::new(env::var_os("RUSTC_LINKER").unwrap_or("cc".into()));
    linker.args([
        "-shared",
        "-nostdlib",
        "-Wl,-soname,libcuvmm.so.1,--no-as-needed,-z,noexecstack",
    ]);
    // Zig links nothing that has no source.
    linker.args(["-xc", "/dev/null", "-xnone"]);
    let is_linked = linker.arg(library).arg("-o").arg(forwarder).status()?.success();
    if is_linked { Ok(()) } else { Err("the forwarder for `cuvmm run` did not link".into()) }
}

/// Cargo has the lock of its own folder, so this gets another, which all builds of one profile share.
fn build(out: &Path, target: &str) -> Result<PathBuf, Box<dyn Error>> {
    for source in ["src", "bindings/c", "bindings/run", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let folder = out.ancestors().nth(3).unwrap_or(out).join("preloaded");
    let profile = env::var("PROFILE")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args("build --locked --package cuvmm-c --features run --target".split(' ')).arg(target);
    cargo.args((profile == "release").then_some("--release")).arg("--target-dir").arg(&folder);
    // The inner build scripts would take our features for their own.
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"CARGO_FEATURE_") {
            cargo.env_remove(name);
        }
    }
    // A linter or an instrumented build is for the outer crate alone.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env("CARGO_ENCODED_RUSTFLAGS", "");
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false").env("CUDARC_CUDA_VERSION", "13040");
    if !cargo.status()?.success() {
        return Err("the library for `cuvmm run` did not build".into());
    }
    Ok(folder.join(target).join(profile).join("libcuvmm.so"))
}
