//! Running a test again in a new process, on a chosen driver.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs, thread};

pub type Fallible<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub const MIB: usize = 1 << 20;

const SECONDS_FOR_A_CHILD: u32 = 45;
const IS_CHILD: &str = "CUVMM_TEST_CHILD";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Current,
    Old,
    Stub,
    Real,
}

/// Runs `work` as the current test, in that many processes. Each must end well, and in silence.
pub fn in_children(driver: Driver, count: usize, work: impl FnOnce() -> Fallible) {
    if env::var_os(IS_CHILD).is_some() {
        // SAFETY: it only sets a timer, which turns a hang into a failure.
        unsafe { libc::alarm(SECONDS_FOR_A_CHILD) };
        return work().unwrap();
    }
    let (name, folder) = (thread::current().name().unwrap().to_owned(), folder_of(driver));
    let run = || {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(IS_CHILD, "1");
        child.envs(folder.map(|it| ("LD_LIBRARY_PATH", it))).env_remove("CUVMM_CONF");
        let output = child.output().unwrap();
        let [out, errors] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        assert!(out.contains("running 1 test"), "{out}");
        assert!(output.status.success() && errors.is_empty(), "{}: {errors}", output.status);
    };
    for first in (0..count).step_by(10) {
        thread::scope(|scope| (first..count.min(first + 10)).for_each(|_| drop(scope.spawn(run))));
    }
}

fn folder_of(driver: Driver) -> Option<&'static PathBuf> {
    static FOLDERS: [OnceLock<PathBuf>; 3] = [const { OnceLock::new() }; 3];
    Some(FOLDERS.get(driver as usize)?.get_or_init(|| {
        let name = format!("{driver:?}").to_uppercase();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(&name);
        fs::create_dir_all(&folder).unwrap();
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-shared", "-fPIC", &format!("-D{name}")]);
        compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cli/stand_in/driver.cpp"));
        let status = compiler.arg("-o").arg(folder.join("libcuda.so")).status();
        assert!(status.expect("the stand-in driver needs c++").success());
        folder
    }))
}
