//! An import, with the descriptors of three chunks of 8 MiB, is refused or lies within them.

#![no_main]

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Error};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let sim = SimDriver::default();
    let allocator = Allocator::builder().simulated(&sim).build().unwrap();
    let (stream, pool) = (allocator.default_stream(), allocator.pool("a").exportable(true).build());
    let block = pool.unwrap().allocate(24 << 20, &stream).unwrap();
    let (export, queue) = (allocator.export(&block).unwrap(), sim.default_stream(0).unwrap());
    queue.write(block.address(), block.len(), 1);
    match allocator.import(text, &export.descriptors(), &stream) {
        Ok(import) => queue.check(import.address(), import.len(), 1),
        Err(error) => assert!(matches!(error, Error::InvalidExport(_)), "{error}"),
    }
    allocator.trim().unwrap();
    assert_eq!((sim.mappings().len(), sim.violations()), (3, vec![]));
});
