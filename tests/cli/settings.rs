//! `--config`, `CUVMM_CONF`, and `cuvmm info`.

use crate::command::*;
use crate::pickle::*;

fn replay_under(variable: &str, flags: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), pickle(&mid_run())).unwrap();
    run(cuvmm()
        .env("CUVMM_CONF", variable)
        .arg("replay")
        .arg(file.path())
        .args(flags.split_whitespace()))
}

#[test]
fn the_flags_apply_on_top_of_the_environment() {
    let variable = "roundup_power2_divisions:4, limit:1M, slack:5%, pinned_num_register_threads:8,";
    let outcome = replay_under(variable, "--json --config slack:0,limit:2M --limit 1G");
    let report = outcome.json();
    assert_eq!(report["peak_allocated_bytes"], (64 + 16 + 224) * MIB);
    assert!(report["settings"].as_str().unwrap().contains("limit:1GiB,slack:0,"), "{report}");
    assert_eq!(outcome.stderr.matches("`pinned_num_register_threads` is ignored").count(), 1);
}

#[test]
fn a_comment_in_one_flag_does_not_hide_the_next() {
    let report = replay_under("", "--json --config #slack:0 --config limit:1G").json();
    assert!(report["settings"].as_str().unwrap().contains("limit:1GiB,slack:0.005,"), "{report}");
}

#[test]
fn a_bad_setting_is_named_with_where_it_came_from() {
    replay_under("limt:1G", "")
        .assert_refused(2, "`limt` in CUVMM_CONF is not known; the nearest is `limit`");
    replay_under("", "--config slack:2").assert_refused(2, "cuvmm: the setting `slack` must be");
    replay_under("", "--config backend:vmm --driver sim-legacy")
        .assert_refused(2, "older than 10.2");
}

#[test]
fn info_says_what_each_device_would_get_and_why() {
    for (flags, expected) in [
        ("", "driver none, because"),
        (
            "--driver sim",
            "for CUDA 13.0 devices 1 device 0 name a simulated device memory 80.00 GiB",
        ),
        ("--driver sim", "granularity 2.00 MiB recommended, 2.00 MiB minimum backend vmm, because"),
        ("--driver sim-legacy", "granularity none backend fallback, because driver 10.1 is older"),
        (
            "--driver sim --config expandable_segments:false",
            "fallback, because the fallback was asked",
        ),
        ("--driver sim-legacy --config backend:vmm", "unusable virtual memory management is not"),
    ] {
        let outcome = run(cuvmm().arg("info").args(flags.split_whitespace()));
        let words = Vec::from_iter(outcome.stdout.split_whitespace()).join(" ");
        assert!(outcome.status == Some(0) && words.contains(expected), "{words}");
    }
    run(cuvmm().args(["info", "--driver=sim", "--config=chunk_size:1T"]))
        .assert_refused(2, "`chunk_size`");
    run(cuvmm().args(["info", "--driver", "cuda"])).assert_refused(2, "CUDA");
}
