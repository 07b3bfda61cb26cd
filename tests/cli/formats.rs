//! Snapshots as JSON and RMM's logs, as people save them.

use serde_json::{Value, json};

use crate::command::*;
use crate::pickle::*;

/// 300 MiB are live at the peak: one block from before the log began, and two on two streams.
const LOG: &str = "\
Thread,Time,Action,Pointer,Size,Stream
11,14:21:19.998533,allocate,0x7f0000000000,104857600,0x0
12,14:21:19.998901,allocate failure,(nil),99999999999999,0x55d0c0a0
12,14:21:20.000012,allocate,0x7f1000000000,208666624,0x55d0c0a0
11,14:21:20.000100,allocate,0x0,0,0x0
11,14:21:20.000300,free,0x7f2000000000,1048576,0x0
12,14:21:20.000450,free,0x7f1000000000,208666624,0x55d0c0a0
";

fn report(contents: impl AsRef<[u8]>) -> Value {
    replay_bytes(contents.as_ref(), "--json").json()
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

/// What editors, shells and downloads do to any text.
fn resaved(text: &str) -> [Vec<u8>; 7] {
    [
        format!("\u{feff}{text}").into(),
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        format!("\n\n{}\n\n", text.replace('\n', "\n \n")).into(),
        utf16(text, u16::to_le_bytes),
        utf16(text, u16::to_be_bytes),
        gzip(text.as_bytes()),
    ]
}

#[test]
fn a_snapshot_as_json_replays_as_its_pickle_does() {
    let (expected, text) = (report(pickle(&mid_run())), format!("{:#}", mid_run()));
    let with_points = text.replace("\"stream\": 7", "\"stream\": 7.0");
    let frames = format!("\"frames\": {}{}", "[".repeat(100_000), "]".repeat(100_000));
    let others = [with_points, text.replace("\"frames\": []", &frames)].map(String::into_bytes);
    for file in resaved(&text).into_iter().chain(others) {
        assert_eq!(report(file), expected);
    }
}

#[test]
fn bad_json_is_refused_with_its_cause() {
    let text = mid_run().to_string();
    for (file, cause) in [
        (&text[..text.len() / 2], "cut short"),
        (&text.replace('"', "'"), "not valid JSON: key must be a string at line 1"),
        (&text.repeat(2), "trailing characters"),
        (&"[".repeat(1 << 20), "over the limit of 100 levels"),
        (&text.replace(":7}", ":7.5}"), "has a `stream` that is not a whole number"),
        ("{\"traceEvents\": []}", "not a PyTorch memory snapshot"),
    ] {
        replay_bytes(file.as_bytes(), "").assert_refused(2, cause);
    }
}

#[test]
fn an_rmm_log_replays_with_nothing_recorded_to_compare() {
    let found = report(LOG);
    let keys =
        ["allocations", "operations", "peak_requested_bytes", "recorded_peak_reserved_bytes"];
    assert_eq!(json!(keys.map(|key| &found[key])), json!([3, 5, 300 * MIB, null]));
    let text = replay_bytes(LOG.as_bytes(), "").stdout;
    assert!(text.contains("held by cuvmm") && !text.contains("recorded"), "{text}");
}

#[test]
fn an_rmm_log_reads_the_same_however_it_is_saved() {
    let (header, rows) = LOG.split_once('\n').unwrap();
    let quoted = |line: &str| format!("\"{}\"\n", line.replace(',', "\",\""));
    let reversed = |line: &str| Vec::from_iter(line.rsplit(',')).join(",") + "\n";
    let edited = [
        LOG.replace(',', ";").replace('.', ",") + ";;;;;\n",
        LOG.replace(',', "\t"),
        LOG.replace(',', " , ").to_uppercase().replace("(NIL)", "0"),
        LOG.replace("0x", ""),
        LOG.lines().map(quoted).collect(),
        LOG.lines().map(reversed).collect(),
        LOG.replace("104857600", "\"104,857,600\"").replace("1048576,", "1048576.0,"),
        format!("sep=,\nMy job, run 3\n\n{LOG}"),
        format!("{header}\n{header}\n# a remark\n{rows}\0\0\0"),
        LOG.replace("104857600", "\"104,857,600.000\"") + "# run 2,\"big\n",
    ];
    let expected = report(LOG);
    for file in resaved(LOG).into_iter().chain(edited.map(String::into_bytes)) {
        let outcome = replay_bytes(&file, "--json");
        assert_eq!((outcome.json(), &*outcome.stderr), (expected.clone(), ""));
    }
}

#[test]
fn a_log_that_is_cut_anywhere_in_its_last_line_loses_only_that() {
    let whole = format!("{LOG}11,14:21:21.000000,allocate,0x7f3000000000,1073741824,0x0");
    for end in LOG.len() + 1..whole.len() - 2 {
        let outcome = replay_bytes(&whole.as_bytes()[..end], "--json");
        assert_eq!(outcome.json()["peak_requested_bytes"], 300 * MIB);
        assert!(outcome.stderr.contains("cut short in line 8"), "{}", outcome.stderr);
    }
    let outcome = replay_bytes(whole.as_bytes(), "--json");
    assert_eq!(outcome.json()["allocations"], 4);
    assert!(outcome.stderr.contains("last value may be cut short"), "{}", outcome.stderr);
}

#[test]
fn a_bad_line_of_a_log_is_located() {
    for (old, new, cause) in [
        (
            "104857600",
            "1.05E+08",
            "line 2 has the Size `1.05E+08`, which a spreadsheet has rounded",
        ),
        ("104857600", "512.000", "may or may not be in thousands"),
        ("104857600", "-5", "line 2 has the Size `-5`, which is not a whole number"),
        ("104857600", "104,857,600", "line 2 has more than the header's 6 values"),
        ("0x0\n12", "0x012", "line 2 has more than"),
        ("11,14:21:20.000300", "11,\"14:21:20.000300", "quote opens on an earlier line"),
        ("104857600", "\"1,048.576\"", "not a whole number"),
        ("104857600", "1.5", "not a whole number"),
        ("104857600,0x0", "104857600", "line 2 has no Stream"),
        ("0x7f2000000000", "here", "line 6 has the Pointer `here`, which is not a number in hex"),
        ("free", "re\u{1b}alloc", "line 6 has the Action `re\\u{1b}alloc`"),
        ("Size", "Bytes", "has no column `Size`"),
        ("Thread,Time,Action,Pointer,Size,Stream\n", "", "an RMM log with the header"),
        ("free", &"x".repeat(1 << 17), "over the limit"),
        (LOG.split_once('\n').unwrap().1, "", "no allocation"),
    ] {
        for text in [LOG.replace(old, new), LOG.replace(old, new).replace('\n', "\r\n")] {
            replay_bytes(text.as_bytes(), "").assert_refused(2, cause);
        }
    }
    replay_bytes(LOG.as_bytes(), "--device 1").assert_refused(2, "leave out --device");
}
