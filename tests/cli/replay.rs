//! Replays that work.

use serde_json::json;

use crate::command::*;
use crate::pickle::*;

#[test]
fn a_history_that_starts_mid_run_is_completed_from_the_final_state() {
    let report = replay_bytes(&pickle(&mid_run()), "--json").json();
    assert_eq!(
        report,
        json!({
            "driver": "sim",
            "backend": "vmm",
            "settings": report["settings"].as_str().unwrap(),
            "allocations": 4,
            "operations": 6,
            "peak_requested_bytes": 280 * MIB,
            "peak_allocated_bytes": 280 * MIB,
            "peak_physical_bytes": 280 * MIB,
            "peak_overflow_bytes": 0,
            "recorded_peak_reserved_bytes": 384 * MIB,
            "history_is_too_short": false,
            "smallest_card_bytes": report["smallest_card_bytes"].as_u64().unwrap(),
            "largest_groups": [],
            "recorded_out_of_memory": report["recorded_out_of_memory"].as_object().unwrap(),
            "other_devices": report["other_devices"].as_array().unwrap(),
            "chunks": { "created": 35, "mapped": 35, "moved": 0, "unmapped": 0, "released": 0 },
            "chunks_in_last_pass": report["chunks"],
            "settled_after": 3,
            "warm_ns_per_op": null,
        })
    );
}

#[test]
fn the_text_says_what_ran_and_sets_the_two_allocators_side_by_side() {
    let text = replay_bytes(&pickle(&mid_run()), "").stdout;
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for expected in [
        "driver sim: a simulated device of 80.00 GiB, because",
        "held by the recorded allocator 384.00 MiB 72.9%",
        "held by cuvmm 280.00 MiB 100.0%",
        "cuvmm saves 104.00 MiB",
    ] {
        assert!(words.contains(expected), "no `{expected}` in:\n{text}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_is_packed() {
    let plain = pickle(&mid_run());
    let expected = replay_bytes(&plain, "--json").json();
    let (head, tail) = plain.split_at(100);
    let two_members = [gzip(head), gzip(tail)].concat();
    for packed in [gzip(&plain), gzip(&gzip(&plain)), two_members, [&plain[..], b"\r\n"].concat()] {
        assert_eq!(replay_bytes(&packed, "--json").json(), expected);
    }
}

#[test]
fn shared_and_deeply_nested_values_cost_only_their_size() {
    // Each list holds the one before it twice, so a reader that copies would make 2^200 of them.
    let mut frames = b"]q\x00".to_vec();
    for slot in 0..200 {
        frames.extend([b'h', slot, 0x86, b'q', slot + 1]);
    }
    frames.extend([0x85; 500_000]);
    let file = [b"\x80\x04", &opcodes(&mid_run())[..], b"\x8c\x06frames", &frames, b"s."].concat();
    assert_eq!(replay_bytes(&file, "--json").json()["allocations"], 4);
}

#[test]
fn flags_choose_the_history_the_driver_and_the_passes() {
    let file = pickle(&mid_run());
    assert_eq!(replay_bytes(&file, "--json --device 2").json()["peak_requested_bytes"], MIB);

    let legacy = replay_bytes(&file, "--json --driver sim-legacy").json();
    assert_eq!([&legacy["driver"], &legacy["backend"]], ["sim-legacy", "fallback"]);
    assert_eq!(
        legacy["chunks"],
        json!({ "created": 3, "mapped": 0, "moved": 0, "unmapped": 0, "released": 0 })
    );
    assert!(replay_bytes(&file, "--driver sim-legacy").stdout.contains("older than 10.2"));

    let repeated = replay_bytes(&file, "--json --driver sim --passes 3").json();
    assert!(repeated["warm_ns_per_op"].as_f64().unwrap() > 0.0);
    assert_eq!([&repeated["operations"], &repeated["peak_requested_bytes"]], [6, 280 * MIB]);
    assert_eq!(
        repeated["chunks_in_last_pass"],
        json!({ "created": 0, "mapped": 0, "moved": 0, "unmapped": 0, "released": 0 })
    );
}

#[test]
fn the_simulated_card_has_the_size_that_is_asked_for() {
    let log = log(&[(0, 300 << 30, 0)]);
    for driver in ["auto", "sim-legacy"] {
        let on =
            |size| replay_bytes(&log, &format!("--json --driver {driver} --sim-memory {size}"));
        assert_eq!(on("300GiB").json()["peak_physical_bytes"], 300u64 << 30);
        on("299GiB").assert_refused(1, "out of memory");
    }
    for size in ["0", "17TiB"] {
        replay_bytes(&log, &format!("--sim-memory {size}")).assert_refused(2, "2MiB to 16TiB");
    }
    for flag in ["--sim-memory 8G", "--lag 1"] {
        replay_bytes(&log, &format!("--driver cuda {flag}")).assert_refused(2, "simulated drivers");
    }
    replay_bytes(&log, "--lag -1").assert_refused(2, "from 0 to 65535");
}

#[test]
fn lagging_work_keeps_freed_memory_from_other_streams_until_it_ends_or_is_waited_for() {
    let (large, small) = (256 * MIB as i64, 512);
    let held = |steps: &[_], flags: &str| {
        let report = replay_bytes(&log(steps), &format!("--json {flags}")).json();
        report["peak_physical_bytes"].as_u64().unwrap() / large as u64
    };
    let handover = [(0, large, 1), (0, -large, 1), (1, small, 3), (2, large, 2)];
    assert_eq!(["", "--lag 1", "--lag 2"].map(|it| held(&handover, it)), [1, 1, 2]);
    assert_eq!(held(&handover, "--lag 2 --sim-memory 400MiB"), 1);

    // The third stream's work is still queued, and under C's rule it may use the block too.
    let beside = [(1, small, 3), (0, large, 1), (0, -large, 1), (3, small, 3), (2, large, 2)];
    assert_eq!(
        ["rust", "c"].map(|it| held(&beside, &format!("--lag 1 --stream-rule {it}"))),
        [1, 2]
    );
}

/// An RMM log. Each step is a block, its bytes, which are negative for a free, and its stream.
fn log(steps: &[(u64, i64, u64)]) -> Vec<u8> {
    let line = |&(block, bytes, stream): &(u64, i64, u64)| {
        let (action, address) = (if bytes < 0 { "free" } else { "allocate" }, (block + 1) << 40);
        format!("1,0,{action},{address:#x},{},{stream:#x}\n", bytes.abs())
    };
    let header = "Thread,Time,Action,Pointer,Size,Stream\n".to_owned();
    String::from_iter([header].into_iter().chain(steps.iter().map(line))).into_bytes()
}

#[test]
fn a_limit_is_met_or_ends_the_replay_with_figures() {
    let file = pickle(&mid_run());
    for driver in ["sim", "sim-legacy"] {
        let within = replay_bytes(&file, &format!("--json --driver {driver} --limit 280MiB"));
        assert_eq!(within.json()["peak_physical_bytes"], 280 * MIB);
        let beyond = replay_bytes(&file, &format!("--json --driver {driver} --limit 279M"));
        beyond
            .assert_refused(1, "operation 3 of 6: out of memory on device 0: asked for 200.00 MiB");
    }
}

#[test]
fn it_tells_how_much_would_overflow_on_a_smaller_card() {
    let (file, flags) = (pickle(&mid_run()), "--sim-memory 256MiB --config overflow:1GiB");
    let report = replay_bytes(&file, &format!("--json {flags}")).json();
    assert_eq!(
        [&report["peak_physical_bytes"], &report["peak_overflow_bytes"]],
        [248 * MIB, 32 * MIB]
    );
    assert!(replay_bytes(&file, flags).stdout.contains("on the host             32.00 MiB"));
}

#[test]
fn a_recording_that_was_paused_replays_with_a_warning() {
    let history = ["alloc", "alloc", "free_completed", "free_completed"].map(|it| event(it, 0, 8));
    let outcome =
        replay_bytes(&pickle(&json!({ "segments": [], "device_traces": [history] })), "--json");
    assert_eq!(outcome.json()["peak_requested_bytes"], 8 * MIB);
    assert!(outcome.stderr.contains("warning: 2 allocations or frees"), "{}", outcome.stderr);
}
