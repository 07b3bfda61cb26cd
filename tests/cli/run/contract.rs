//! What a program gets from the driver's functions. The scenes are in `program.cpp`.

use std::env;
use std::process::Command;

use cudarc::driver::CudaContext;

use super::{FOLDER, run, succeeding};

const WAYS: [(&str, &str); 4] = [
    ("linked", "linked"),
    ("loading", "dlsym"),
    ("loading", "proc"),
    ("loading", "proc-per-thread"),
];

fn play(flags: &[&str], scene: &str, is_real: bool) {
    for (program, way) in WAYS {
        let mut command = if is_real { run_on_a_gpu(flags) } else { run(flags) };
        assert_eq!(succeeding(command.arg(FOLDER.join(program)).args([way, scene])), "");
    }
}

fn run_on_a_gpu(flags: &[&str]) -> Command {
    let mut command = run(flags);
    // An empty part of that path stands for the current folder.
    command
        .env("LD_LIBRARY_PATH", env::var_os("LD_LIBRARY_PATH").unwrap_or_default())
        .current_dir("/");
    command
}

macro_rules! scenes {
    ($($test:ident: $scene:literal $($flag:literal)?;)*) => {$(
        mod $test {
            #[test]
            fn stand_in() {
                super::play(&[$($flag)?], $scene, false);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn real() {
                super::play(&[$($flag)?], $scene, true);
            }
        }
    )*};
}

scenes! {
    blocks_are_served_on_every_kind_of_stream: "blocks";
    a_free_on_another_stream_is_ordered_there: "other_stream";
    the_thread_that_frees_a_block_can_reuse_it: "threads";
    a_stream_can_be_destroyed_without_notice: "destroyed_stream";
    a_capture_gets_the_drivers_memory: "capture";
    blocks_outlast_a_reset: "reset";
    a_programs_own_context_is_left_to_the_driver: "own_context";
    a_programs_own_pool_is_left_to_the_driver: "own_pool";
    the_default_pool_has_our_figures: "figures";
    a_trim_waits_for_no_work: "busy_trim";
    an_address_range_is_the_blocks: "ranges";
    running_out_is_an_error_that_passes: "running_out";
    a_plain_free_waits_for_the_device: "plain" "--all";
    other_lookups_are_as_they_were: "lookups";
}

#[test]
#[ignore = "needs a GPU and nvcc"]
fn the_runtime_is_served_across_captures_and_resets() {
    let (source, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/run/runtime.cu"), FOLDER.join("runtime"));
    succeeding(
        Command::new("nvcc")
            .args([source, "-arch=native", "--default-stream=per-thread", "-o"])
            .arg(&program),
    );
    for (flags, peak) in [(&["--report"][..], "64.0"), (&["--report", "--all"], "80.0")] {
        let errors = succeeding(run_on_a_gpu(flags).arg(&program));
        assert!(errors.contains(&format!("peak requested {peak} MiB")), "{errors}");
    }
}

#[test]
fn a_peer_reaches_the_blocks_that_it_is_given() {
    play(&[], "peer", false);
    play(&["--all"], "plain_peer", false);
}

#[test]
fn a_cudarc_program_is_served() {
    if env::var_os("CUVMM_RUN_PID").is_some() {
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        drop(stream.alloc_zeros::<u8>(8 << 20).unwrap());
        return drop(stream.alloc_zeros::<u8>(6 << 20).unwrap());
    }
    let (program, name) = (env::current_exe().unwrap(), std::thread::current());
    let errors =
        succeeding(run(&["--report"]).arg(program).args([name.name().unwrap(), "--exact"]));
    assert!(errors.ends_with("device 0: peak requested 8.0 MiB, peak held 8.0 MiB\n"), "{errors}");
}

#[test]
fn a_device_that_cannot_be_served_is_left_to_the_driver_with_a_warning() {
    let mut command = run(&["--config", "backend:fallback"]);
    let (status, _, errors) = super::outcome(command.args(["./loading", "dlsym", "blocks"]));
    let lines = Vec::from_iter(errors.lines());
    assert!(lines[0].contains("device 0 is left to the driver's own pool"), "{errors}");
    assert!(status == Some(1) && lines[1].contains("served() == 1"), "{errors}");
}
