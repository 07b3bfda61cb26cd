//! A pickle, JSON or an RMM log is refused, or gives operations that can be replayed.

#![no_main]

use std::io::Write;

use cuvmm::cli::{Operation, Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(trace) = Trace::read(file.path(), None) else { return };
    let mut is_live = vec![None; trace.allocations];
    for operation in trace.operations {
        match operation {
            Operation::Allocate { block, stream, .. } => {
                assert!(is_live[block].replace(true).is_none() && stream < trace.streams);
            }
            Operation::Free { block } => assert_eq!(is_live[block].replace(false), Some(true)),
        }
    }
});
