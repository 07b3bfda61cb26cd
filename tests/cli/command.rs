//! Running the command.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

pub const MIB: u64 = 1 << 20;

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, status: i32, cause: &str) {
        assert_eq!((self.status, &*self.stdout), (Some(status), ""), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "no `{cause}` in: {}", self.stderr);
    }
}

/// Any GPU is hidden, so that the results are the same on every machine.
pub fn cuvmm() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cuvmm"));
    command.env("CUDA_VISIBLE_DEVICES", "").env_remove("CUVMM_CONF");
    command
}

pub fn replay(path: &Path, flags: &str) -> Outcome {
    run(cuvmm().arg("replay").arg(path).args(flags.split_whitespace()))
}

pub fn run(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome {
        status: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

pub fn replay_bytes(contents: &[u8], flags: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), contents).unwrap();
    replay(file.path(), flags)
}

pub fn waste(report: &Value) -> u64 {
    report["peak_physical_bytes"].as_u64().unwrap()
        - report["peak_requested_bytes"].as_u64().unwrap()
}

/// For the first pass, at what each call costs on an H100.
pub fn driver_milliseconds(report: &Value) -> u64 {
    let costs = [("created", 12), ("mapped", 30), ("unmapped", 19), ("released", 20)];
    costs.map(|(call, cost)| cost * report["chunks"][call].as_u64().unwrap()).iter().sum::<u64>()
        / 1000
}

pub fn has_settled(report: &Value) -> bool {
    report["chunks_in_last_pass"].as_object().unwrap().values().all(|count| count == 0)
}

#[test]
#[cfg(target_os = "linux")]
fn the_stand_in_is_built_over_nothing_but_itself_and_passes_for_a_driver() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, library) =
        (scratch.path().join("my driver"), scratch.path().join("my driver/libcuda.so"));
    let cuvmm = || std::process::Command::new(env!("CARGO_BIN_EXE_cuvmm"));
    let build = || cuvmm().arg("stand-in").arg(&folder).output().unwrap().status.code();
    assert_eq!([build(), build()], [Some(0); 2]);
    let info = cuvmm()
        .args(["info", "--driver", "cuda"])
        .env("LD_LIBRARY_PATH", &folder)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&info.stdout).contains("a stand-in device"), "{info:?}");
    std::fs::write(&library, "another").unwrap();
    assert_eq!((build(), std::fs::read(library).unwrap()), (Some(2), b"another".into()));
}
