//! Settings that are taken can be read back, and used.

#![no_main]

use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Error};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let sim = SimDriver::new(SimConfig::default().device_bytes(256 << 20));
    let build = |text: &str| Allocator::builder().config(text).simulated(&sim).build();
    let allocator = match build(text) {
        Ok(allocator) => allocator,
        Err(error) => return assert!(matches!(error, Error::InvalidSetting { .. }), "{error}"),
    };
    let in_force = allocator.settings();
    assert_eq!(build(&in_force).unwrap().settings(), in_force);
    for bytes in [1, 3 << 20, 100 << 20] {
        match allocator.allocate(bytes, &allocator.default_stream()) {
            Ok(block) => allocator.free(block).unwrap(),
            Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
        }
    }
    assert_eq!((allocator.audit(), sim.violations()), (Ok(()), vec![]));
});
