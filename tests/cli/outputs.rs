//! The snapshot and the plot that a replay writes.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::command::*;
use crate::pickle::*;

/// A folder with a snapshot of this name in it.
fn folder_with(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), pickle(&mid_run())).unwrap();
    folder
}

fn replay_in(folder: &TempDir, file: &str, flags: &str) -> Outcome {
    run(cuvmm().current_dir(folder).args(["replay", file]).args(flags.split_whitespace()))
}

#[test]
fn a_replay_of_the_snapshot_gives_the_same_peaks() {
    let job = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/traces/serve_streams.pickle.gz");
    let folder = tempfile::tempdir().unwrap();
    for driver in ["sim", "sim-legacy"] {
        let flags = format!("--json --driver {driver} --config roundup_power2_divisions:8");
        let first =
            replay_in(&folder, job.to_str().unwrap(), &format!("{flags} --snapshot-out own"));
        let (first, again) = (first.json(), replay_in(&folder, "own", &flags).json());
        for key in ["allocations", "operations", "peak_requested_bytes", "peak_physical_bytes"] {
            assert_eq!(first[key], again[key], "{key}");
        }
        assert_eq!(again["recorded_peak_reserved_bytes"], first["peak_physical_bytes"]);
    }
}

#[test]
fn a_history_that_the_settings_bound_still_ends_in_the_right_state() {
    let folder = folder_with("job");
    replay_in(&folder, "job", "--json --config history:1 --snapshot-out own").json();
    assert_eq!(replay_in(&folder, "own", "--json").json()["peak_requested_bytes"], 24 * MIB);
}

#[test]
fn both_are_written_when_memory_runs_out() {
    let folder = folder_with("job");
    replay_in(&folder, "job", "--limit 100M --snapshot-out own --plot job.svg")
        .assert_refused(1, "out of memory");
    assert_eq!(replay_in(&folder, "own", "--json").json()["peak_requested_bytes"], 80 * MIB);
    assert!(folder.path().join("job.svg").exists());
}

#[test]
fn the_plot_has_three_lines_to_scale_and_the_files_name_as_text() {
    let name = "<script>&'\u{1}.pickle";
    let folder = folder_with(name);
    replay_in(&folder, name, "--json --plot job.svg").json();
    let text = fs::read_to_string(folder.path().join("job.svg")).unwrap();
    let svg = roxmltree::Document::parse(&text).unwrap();
    let texts = Vec::from_iter(svg.descendants().filter_map(|node| Some(node.text()?.trim())));
    assert!(texts.contains(&"<script>&' .pickle") && texts.contains(&"held by cuvmm"), "{texts:?}");

    let heights = |node: roxmltree::Node| {
        let points = node.attribute("points")?.split_whitespace();
        let heights: Vec<f64> =
            points.map(|it| it.split_once(',').unwrap().1.parse().unwrap()).collect();
        (heights.len() == 7).then_some(heights)
    };
    let lines: Vec<_> = svg.descendants().filter_map(heights).collect();
    let (zero, top) = (lines[1][0], lines[0][3]);
    let expected = [
        [128, 128, 384, 384, 384, 384, 128],
        [0, 64, 80, 280, 216, 16, 24],
        [0, 64, 80, 280, 280, 280, 280],
    ];
    assert_eq!(lines.len(), 3);
    for (height, mib) in lines.concat().into_iter().zip(expected.concat()) {
        assert!((384.0 * (zero - height) / (zero - top) - f64::from(mib)).abs() < 3.0, "{lines:?}");
    }
}

#[test]
fn a_history_with_next_to_nothing_in_it_can_be_plotted() {
    let folder = tempfile::tempdir().unwrap();
    for only in [event("oom", 0, 0), event("alloc", 1, 0), event("segment_free", 1, 1 << 43)] {
        let snapshot = serde_json::json!({ "segments": [], "device_traces": [[only]] });
        fs::write(folder.path().join("job"), snapshot.to_string()).unwrap();
        replay_in(&folder, "job", "--json --plot job.svg").json();
    }
}

#[test]
fn a_path_that_would_fail_or_destroy_is_refused_first() {
    let folder = folder_with("job");
    fs::hard_link(folder.path().join("job"), folder.path().join("link")).unwrap();
    for (flags, cause) in [
        ("--snapshot-out ./job", "would overwrite"),
        ("--plot link", "would overwrite"),
        ("--snapshot-out same --plot same", "would overwrite"),
        ("--plot absent/job.svg", "folder that doesn't exist"),
        ("--plot .", "is a folder"),
        ("--plot job.PNG", "name it .svg"),
        ("--snapshot-out own.json", "name it .pickle"),
    ] {
        replay_in(&folder, "job", flags).assert_refused(2, cause);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
    assert_eq!(fs::read(folder.path().join("job")).unwrap(), pickle(&mid_run()));
}
