//! `cuvmm run`, over programs that find the stand-in driver in each of the usual ways.

mod contract;
mod process;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{fs, thread};

/// It has the stand-in, the two builds of `program.cpp`, and the command's cache.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("run");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let build = |source: &str, name: &str, flags: &[&str]| {
        let mut compiler = Command::new("c++");
        compiler.current_dir(&folder).args(["-std=c++17", "-pthread", "-o", name]);
        compiler.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/run").join(source));
        assert!(compiler.args(flags).arg("-ldl").status().expect("the tests need c++").success());
    };
    thread::scope(|scope| {
        scope.spawn(|| build("program.cpp", "loading", &[]));
        // As in the real driver, its own calls stay inside it.
        build(
            "driver.cpp",
            "libcuda.so.1",
            &["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1,-Bsymbolic"],
        );
        build("program.cpp", "linked", &["-DLINKED", "libcuda.so.1"]);
    });
    std::os::unix::fs::symlink("libcuda.so.1", folder.join("libcuda.so")).unwrap();
    folder
});

/// `cuvmm run FLAGS --`, on the stand-in and in its folder.
fn run(flags: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuvmm"));
    command.arg("run").args(flags).arg("--").current_dir(&*FOLDER).env_remove("CUVMM_CONF");
    command.env("XDG_CACHE_HOME", &*FOLDER).env("LD_LIBRARY_PATH", &*FOLDER);
    command
}

/// The exit status, and what was written to standard output and to standard error.
fn outcome(command: &mut Command) -> (Option<i32>, String, String) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [out, errors] = [stdout, stderr].map(|it| String::from_utf8(it).unwrap());
    (status.code(), out, errors)
}

/// Gives what it wrote to standard error.
fn succeeding(command: &mut Command) -> String {
    let (status, _, errors) = outcome(command);
    assert_eq!(status, Some(0), "{command:?}: {errors}");
    errors
}
