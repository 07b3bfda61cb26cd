//! What a replay tells beside its two peaks.

use serde_json::{Value, json};

use crate::command::*;
use crate::pickle::*;

/// A history from nothing, whose blocks are all live at the end, each in a segment of its own.
fn recorded(history: Vec<Value>) -> Value {
    let segment = |entry: &Value| {
        let block = json!({ "size": entry["size"], "state": "active_allocated" });
        json!({ "address": entry["addr"], "total_size": entry["size"], "blocks": [block] })
    };
    let is_live = |entry: &&Value| {
        let frees = |it: &Value| it["action"] == "free_completed" && it["addr"] == entry["addr"];
        entry["action"] == "alloc" && !history.iter().any(frees)
    };
    let segments = Vec::from_iter(history.iter().filter(is_live).map(segment));
    json!({ "segments": segments, "device_traces": [history] })
}

#[test]
fn a_few_entries_over_a_large_state_claim_no_saving() {
    let blocks = vec![json!({ "size": 10 * MIB, "state": "active_allocated" }); 8];
    for size in [1, 2000] {
        let segments = [json!({ "address": 0, "total_size": 1000 * MIB, "blocks": blocks })];
        let history = ["alloc", "free_completed"].map(|it| event(it, 5000, size));
        let file = pickle(&json!({ "segments": segments, "device_traces": [history] }));
        assert_eq!(replay_bytes(&file, "--json").json()["history_is_too_short"], true);
        let text = replay_bytes(&file, "").stdout;
        assert!(text.contains("too short") && text.contains("_record_memory_history"), "{text}");
        assert!(!text.contains("cuvmm saves") && !text.contains("holds more"), "{text}");
    }
}

#[test]
fn the_other_devices_are_named_with_their_peaks() {
    let file = pickle(&mid_run());
    let peaks = |device: u64, requested: u64, held: u64| {
        json!({
            "device": device,
            "peak_requested_bytes": requested * MIB,
            "recorded_peak_reserved_bytes": held * MIB,
        })
    };
    let others = |flags| replay_bytes(&file, flags).json()["other_devices"].clone();
    assert_eq!(others("--json"), json!([peaks(0, 0, 2), peaks(2, 1, 0)]));
    assert_eq!(others("--json --device 2"), json!([peaks(0, 0, 2), peaks(1, 280, 384)]));
    let text = replay_bytes(&file, "--device 2").stdout;
    assert!(text.contains("device 1: 280.00 MiB requested and 384.00 MiB held"), "{text}");
}

#[test]
fn the_last_failed_request_is_tried_on_the_recordings_card() {
    let after_a_gap = |size: u64, free: u64| {
        let failure =
            |size: u64| json!({ "action": "oom", "size": size * MIB, "device_free": free * MIB });
        let mut history = vec![event("segment_alloc", 0, 900), failure(5000)];
        history.extend([0, 300, 600].map(|at| event("alloc", at, 300)));
        history.extend([0, 600].map(|at| event("free_completed", at, 300)));
        history.extend([failure(size), event("segment_free", 0, 600)]);
        pickle(&recorded(history))
    };
    let found = |file| replay_bytes(file, "--json").json()["recorded_out_of_memory"].clone();
    let (fitting, too_large) = (after_a_gap(500, 100), after_a_gap(900, 100));
    assert_eq!(
        found(&fitting),
        json!({ "count": 2, "requested_bytes": 500 * MIB, "available_bytes": 1000 * MIB, "lacking_bytes": 0 })
    );
    let lacking = found(&too_large)["lacking_bytes"].as_u64().unwrap();
    assert!((200 * MIB..=220 * MIB).contains(&lacking), "{lacking}");

    let text = |file: &[u8]| replay_bytes(file, "").stdout;
    assert!(text(&fitting).contains("would have fitted") && !text(&fitting).contains("a limit"));
    assert!(text(&too_large).contains("would not have fitted either, by about 2"));
    assert!(text(&after_a_gap(500, 9000)).contains("a limit refused it"));
}

#[test]
fn a_job_from_a_large_card_gets_one_unless_a_size_is_given() {
    let file = pickle(&recorded(vec![event("alloc", 0, 100 << 10)]));
    assert!(replay_bytes(&file, "").stdout.contains("a simulated device of 105.00 GiB"));
    replay_bytes(&file, "--sim-memory 80GiB").assert_refused(1, "out of memory");
}

#[test]
fn the_job_fits_the_smallest_card_and_none_that_is_a_hundredth_smaller() {
    let mut history = Vec::from_iter((0..8).map(|at| event("alloc", 101 * at, 101)));
    history.extend([0, 2, 4, 6].map(|at| event("free_completed", 101 * at, 101)));
    history.push(event("alloc", 1000, 700));
    let file = pickle(&recorded(history));
    for driver in ["sim", "sim-legacy"] {
        let on = |flags: String| replay_bytes(&file, &format!("--json --driver {driver} {flags}"));
        let card = on("--limit 9G".into()).json()["smallest_card_bytes"].as_u64().unwrap();
        let unsearched = on(format!("--sim-memory {card} --no-search")).json();
        assert_eq!(unsearched["smallest_card_bytes"], Value::Null);
        assert_eq!(on(format!("--sim-memory {}", card - card / 100 - 1)).status, Some(1));
    }
}

#[test]
fn the_blocks_at_the_peak_are_grouped_by_the_programs_innermost_frame() {
    let frame = |file: &str, name: &str| json!({ "filename": file, "name": name, "line": 7 });
    let inner = [frame("??", "torch::unwind()"), frame("/env/torch/nn/linear.py", "forward")];
    let from = |at: u64, size: u64, outer: &[Value]| {
        let mut entry = event("alloc", at, size);
        entry["frames"] = json!([&inner[..], outer].concat());
        entry
    };
    let long = format!("/{}/model.py", "deep".repeat(40));
    let attend = [frame(&long, "attend"), frame("train.py", "main")];
    let mut labelled = event("alloc", 400, 20);
    labelled["frames"] = json!([frame("", "weights\n\u{1b}[2J")]);
    let snapshot = recorded(vec![
        from(0, 90, &[frame("train.py", "early")]),
        event("free_completed", 0, 90),
        from(100, 30, &attend),
        from(200, 40, &attend),
        from(300, 50, &[]),
        labelled,
        event("free_completed", 100, 30),
    ]);
    let expected = json!([
        { "place": format!("\"attend\" at {long}:7"), "blocks": 2, "bytes": 70 * MIB },
        { "place": "an unknown place", "blocks": 1, "bytes": 50 * MIB },
        { "place": r#""weights\n\u{1b}[2J""#, "blocks": 1, "bytes": 20 * MIB },
    ]);
    let with_points = snapshot.to_string().replace("\"line\":7", "\"line\":7.0");
    for file in [pickle(&snapshot), snapshot.to_string().into_bytes(), with_points.into_bytes()] {
        assert_eq!(replay_bytes(&file, "--json").json()["largest_groups"], expected);
        assert!(replay_bytes(&file, "").stdout.contains("70.00 MiB  2 blocks from \"attend\""));
    }
}

#[test]
fn rmms_debug_log_is_told_from_its_allocation_log() {
    let log = b"[  4711][09:41:07:120533][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n";
    replay_bytes(log, "").assert_refused(2, "debug log, not its allocation log: record that with");
}

#[cfg(target_os = "linux")]
#[test]
fn too_little_host_memory_is_named_and_is_no_abort() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), b"\x80\x02").unwrap();
    file.as_file().set_len(1 << 30).unwrap();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"ulimit -v 300000 && exec "$0" replay "$1""#, env!("CARGO_BIN_EXE_cuvmm")]);
    run(shell.arg(file.path())).assert_refused(3, "ulimit -v");
}
