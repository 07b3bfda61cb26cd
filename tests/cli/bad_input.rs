//! Files and flags that can't be used.

use cuvmm::cli::Trace;
use serde_json::{Value, json};

use crate::command::*;
use crate::pickle::*;

#[test]
fn a_file_that_is_no_snapshot_is_named_for_what_it_is() {
    let good = pickle(&mid_run());
    let mut wrong_checksum = gzip(&good);
    *wrong_checksum.iter_mut().nth_back(5).unwrap() ^= 1;
    let cases: [(&[u8], &str); 14] = [
        (b"", "is empty"),
        (b"hello", "not a pickle"),
        (b"\xef\xbb\xbf {\"segments\": []}", "without history"),
        (b"PK\x03\x04", "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (&good[..good.len() / 2], "cut short"),
        (&gzip(&good)[..100], "cut short"),
        (&wrong_checksum, "damaged"),
        (&good.repeat(2), "more data after"),
        (b"\x80\x06N.", "protocol 6"),
        (b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f", "cut short"),
        (b"\x80\x04Nr\xff\xff\xff\xff.", "out of order"),
        (&[b"\x80\x04", &[b'('; 2 << 20][..]].concat(), "over the limit"),
        (&pickle(&json!({ "weights": [1] })), "not a PyTorch memory snapshot"),
    ];
    for (contents, cause) in cases {
        replay_bytes(contents, "").assert_refused(2, cause);
    }
}

#[test]
fn a_path_that_cannot_be_read_is_named() {
    let folder = tempfile::tempdir().unwrap();
    replay(&folder.path().join("absent.pickle"), "")
        .assert_refused(2, "absent.pickle: can't be opened");
    replay(folder.path(), "").assert_refused(2, "can't be");
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(3 << 30).unwrap();
    replay(huge.path(), "").assert_refused(2, "over the limit of 2.00 GiB");
}

#[test]
fn code_in_a_pickle_is_refused_and_not_run() {
    let folder = tempfile::tempdir().unwrap();
    let witness = folder.path().join("ran");
    let file = [b"\x80\x02cos\nmkdir\n", &opcodes(&json!(witness))[..], b"\x85R."].concat();
    replay_bytes(&file, "").assert_refused(2, "names Python code");
    assert!(!witness.exists());
}

#[test]
fn a_snapshot_without_history_says_how_to_record_one() {
    let segments = &mid_run()["segments"];
    for snapshot in [
        json!({ "segments": segments }),
        json!({ "segments": segments, "device_traces": [] }),
        json!({ "segments": segments, "device_traces": [[], [event("snapshot", 0, 0)]] }),
        segments.clone(),
    ] {
        replay_bytes(&pickle(&snapshot), "").assert_refused(2, "without history: call torch.cuda");
    }
}

#[test]
fn a_bad_record_is_located() {
    let streams: Vec<_> = (0..5000)
        .map(|n| json!({ "action": "alloc", "addr": n, "size": 1, "stream": n }))
        .collect();
    for (place, value, cause) in [
        ("/device_traces/1/1/size", json!(-5), "history entry 1 has a `size` that is not a whole"),
        ("/device_traces/1/3", json!({ "action": "alloc" }), "history entry 3 has no `addr`"),
        ("/device_traces/1/0", Value::Null, "history entry 0 is not a dictionary"),
        ("/device_traces/1", json!(3), "device 1's history is not a list"),
        ("/device_traces/1", json!(streams), "streams, over the limit of 4096"),
        ("/segments/1/blocks/2/state", json!(1), "segment 1 has a block that has a `state`"),
    ] {
        let mut snapshot = mid_run();
        *snapshot.pointer_mut(place).unwrap() = value;
        replay_bytes(&pickle(&snapshot), "").assert_refused(2, cause);
    }
}

#[test]
fn a_bad_flag_is_named() {
    for (flags, cause) in [
        ("--device 0", "no history for device 0, only for 1, 2"),
        ("--device -1", "--device"),
        ("--passes 0", "--passes"),
        ("--passes 0", "a whole number from 1"),
        ("--limit 24", "as in 24MiB or 24GiB"),
        ("--limit 8furlongs", "`furlongs` is not a unit"),
        ("--limit -1", "negative"),
        ("--driver opencl", "sim-legacy"),
        ("--driver cuda", "CUDA"),
        ("--jsno", "--json"),
    ] {
        replay_bytes(&pickle(&mid_run()), flags).assert_refused(2, cause);
    }
}

#[test]
fn no_damage_to_one_byte_makes_the_reader_panic() {
    let (good, file) = (pickle(&mid_run()), tempfile::NamedTempFile::new().unwrap());
    let mut refused = 0;
    for at in 0..good.len() {
        for byte in *b"\x00\xff(e0u\x87" {
            let mut damaged = good.clone();
            damaged[at] = byte;
            std::fs::write(file.path(), damaged).unwrap();
            refused += usize::from(Trace::read(file.path(), None).is_err());
        }
    }
    assert!(refused > good.len());
}
