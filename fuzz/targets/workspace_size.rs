//! Any `CUBLAS_WORKSPACE_CONFIG` gives a workspace of whole KiB, or an error.

#![no_main]

use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Error};

libfuzzer_sys::fuzz_target!(|text: &str| {
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("CUBLAS_WORKSPACE_CONFIG", text.replace('\0', "")) };
    let sim = SimDriver::new(SimConfig::default().device_bytes(256 << 20));
    let allocator = Allocator::builder().simulated(&sim).build().unwrap();
    match allocator.cublas_workspace(std::ptr::null_mut::<u8>(), &allocator.default_stream()) {
        Ok(workspace) => assert_eq!(workspace.bytes % 1024, 0),
        Err(error) => {
            assert!(matches!(error, Error::InvalidSetting { .. } | Error::OutOfMemory(_)))
        }
    }
});
