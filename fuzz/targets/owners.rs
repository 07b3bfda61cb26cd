//! Each owner of the core's state by itself, against a plain model.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| cuvmm::models::run(bytes));
