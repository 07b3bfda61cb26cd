//! Writing small snapshots.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::command::MIB;

/// A pickle of protocol 2.
pub fn pickle(value: &Value) -> Vec<u8> {
    [b"\x80\x02", &opcodes(value)[..], b"."].concat()
}

pub fn opcodes(value: &Value) -> Vec<u8> {
    let text =
        |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
    match value {
        Value::Null | Value::Bool(_) => b"N".to_vec(),
        Value::Number(number) => {
            [b"\x8a\x10", &number.as_i128().unwrap().to_le_bytes()[..]].concat()
        }
        Value::String(string) => text(string),
        Value::Array(items) => {
            [b"](", &items.iter().flat_map(opcodes).collect::<Vec<_>>()[..], b"e"].concat()
        }
        Value::Object(fields) => {
            let pairs = fields.iter().flat_map(|(key, value)| [text(key), opcodes(value)]);
            [b"}(", &pairs.flatten().collect::<Vec<_>>()[..], b"u"].concat()
        }
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// An event with its address and size in MiB.
pub fn event(action: &str, address: u64, size: u64) -> Value {
    json!({ "action": action, "addr": address * MIB, "size": size * MIB, "stream": 7, "frames": [] })
}

/// Starts mid-run on device 1, with 64 and 16 MiB live in 128 MiB of segments.
///
/// The peak of live bytes is 64 + 16 + 200 MiB, and of reserved bytes 128 + 256 MiB.
pub fn mid_run() -> Value {
    let blocks = [
        json!({ "size": 100 * MIB, "requested_size": 64 * MIB, "state": "inactive" }),
        json!({ "size": 20 * MIB, "requested_size": 16 * MIB, "state": "active_allocated" }),
        json!({ "size": 8 * MIB, "requested_size": 8 * MIB, "state": "active_pending_free" }),
    ];
    let history = [
        event("segment_alloc", 2000, 256),
        event("alloc", 2000, 200),
        event("free_requested", 1000, 64),
        event("free_completed", 1000, 64),
        json!({ "action": "oom", "size": 500 * MIB, "device_free": 0 }),
        event("free_completed", 2000, 200),
        event("segment_free", 2000, 256),
        event("alloc", 1120, 8),
        event("free_requested", 1120, 8),
        event("an_action_of_the_future", 0, 0),
    ];
    json!({
        "segments": [
            { "device": 0, "address": MIB, "total_size": 2 * MIB, "stream": 0, "blocks": [] },
            { "device": 1, "address": 1000 * MIB, "total_size": 128 * MIB, "blocks": blocks },
        ],
        "device_traces": [[event("snapshot", 0, 0)], history, [event("alloc", 0, 1)]],
    })
}
