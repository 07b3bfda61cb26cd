//! The command's flags, and what stays the program's own.

use std::fs;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use cuvmm::cli::Trace;

use super::{FOLDER, outcome, run, succeeding};

#[test]
fn the_status_the_streams_and_the_arguments_are_the_programs() {
    let mut command = run(&[]);
    command.args(["sh", "-c", r#"cat; echo "$1" >&2; exit 7"#, "sh", "--all $HOME 'x'"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"typed").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (&output.stdout[..], &output.stderr[..]),
        (&b"typed"[..], &b"--all $HOME 'x'\n"[..])
    );
    assert_eq!(output.status.code(), Some(7));
    for signal in [libc::SIGTERM, libc::SIGPIPE] {
        let status = run(&[]).args(["sh", "-c", &format!("kill -{signal} $$")]).status().unwrap();
        assert_eq!(status.signal(), Some(signal));
    }
}

#[test]
fn the_environment_gains_the_switch_and_keeps_the_users_choices() {
    let names = [
        "CUVMM",
        "CUVMM_CONF",
        "XLA_PYTHON_CLIENT_ALLOCATOR",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "LD_PRELOAD",
    ];
    let mut command = run(&[
        "--config",
        "limit:2GiB, exportable:false",
        "--config",
        "roundup_power2_divisions:[4:2,>:8]",
    ]);
    command
        .env("CUVMM_CONF", "limit:1GiB,slack:0.25")
        .env(names[3], "true")
        .env(names[4], "libm.so.6");
    let (_, out, _) = outcome(command.arg("printenv").args(names));
    let lines = Vec::from_iter(out.lines());
    let conf = "limit:2GiB,slack:0.25,exportable:false,roundup_power2_divisions:[4:2,>:8]";
    assert_eq!(lines[..4], ["1", conf, "cuda_async", "true"]);
    assert!(lines[4].starts_with("libm.so.6:/") && lines[4].ends_with("/libcuvmm.so"), "{out}");
}

#[test]
fn the_report_has_the_peaks_whoever_has_reset_them() {
    let errors = succeeding(run(&["--report"]).args(["./linked", "linked", "figures"]));
    assert!(
        errors.ends_with("(linked), device 0: peak requested 72.0 MiB, peak held 72.0 MiB\n"),
        "{errors}"
    );
}

#[test]
fn the_report_says_if_nothing_was_intercepted() {
    // It closes its standard error as it exits.
    let program = ["ls", "linked"];
    let errors = succeeding(run(&["--report"]).args(program).env_remove("LD_LIBRARY_PATH"));
    assert!(errors.starts_with("cuvmm: nothing was intercepted in process"), "{errors}");
    assert_eq!(outcome(run(&[]).args(program)), (Some(0), "linked\n".into(), String::new()));
}

#[test]
fn each_process_writes_its_own_snapshot() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"cd /; "$0" linked blocks; "$0" linked blocks; exec "$0" linked figures"#;
    let mut command = run(&["--snapshot-out", "my job.pickle"]);
    succeeding(command.current_dir(&folder).args(["sh", "-c", script]).arg(FOLDER.join("linked")));

    let files = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().path());
    let read = |path: std::path::PathBuf| {
        (Trace::read(&path, None).unwrap().allocations, path.ends_with("my job.pickle"))
    };
    let mut traces = Vec::from_iter(files.map(read));
    traces.sort_unstable();
    assert_eq!(traces, [(2, true), (4, false), (4, false)]);
}

#[test]
fn what_cannot_be_run_is_refused_with_the_cause() {
    let refused = |command: &mut Command, status, cause: &str| {
        let (its, out, errors) = outcome(command);
        assert!(
            its == Some(status) && out.is_empty() && errors.contains(cause),
            "{its:?}: {errors}"
        );
    };
    refused(run(&[]).arg("no-such-program"), 127, "no-such-program was not found");
    refused(run(&[]).arg("/etc/passwd"), 126, "Permission denied");
    refused(&mut run(&[]), 2, "PROGRAM");
    refused(run(&["--config", "limmit:1GiB"]).arg("echo"), 2, "limmit");
    refused(run(&[]).arg("echo").env("CUVMM_CONF", "slack:lots"), 2, "CUVMM_CONF");
    refused(
        run(&["--snapshot-out", "absent/job.pickle"]).arg("echo"),
        2,
        "folder that doesn't exist",
    );
    refused(run(&[]).arg("echo").env("XDG_CACHE_HOME", FOLDER.join("my cache")), 2, "has a space");
    refused(run(&[]).arg("echo").env("XDG_CACHE_HOME", "/dev/null"), 2, "can't be written");
}

#[test]
fn a_static_program_runs_with_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("main.cpp"), "int main() { return 5; }").unwrap();
    succeeding(Command::new("c++").current_dir(&folder).args(["-static", "main.cpp"]));
    let (status, _, errors) = outcome(run(&[]).current_dir(&folder).arg("./a.out"));
    let warning = "cuvmm: warning: ./a.out can't be intercepted, because it is linked statically\n";
    assert_eq!((status, &*errors), (Some(5), warning));
}

#[test]
fn a_damaged_library_in_the_cache_is_written_again() {
    let cache = tempfile::tempdir().unwrap();
    let preloaded =
        || outcome(run(&[]).env("XDG_CACHE_HOME", cache.path()).args(["printenv", "LD_PRELOAD"]));
    let first = preloaded();
    first.1.trim().split(':').for_each(|library| fs::write(library, "cut off").unwrap());
    assert_eq!(preloaded(), first);
}
