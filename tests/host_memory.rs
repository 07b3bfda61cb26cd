//! Threads that come and go leave nothing behind. The count of host memory is the whole process's,
//! so this test has one to itself.

use std::alloc::System;
use std::{ptr, thread};

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Backend};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HOST: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn memory_streams_and_events_stay_flat_over_two_hundred_threads() {
    for backend in [Backend::Vmm, Backend::Fallback] {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().backend(backend).simulated(&sim).build().unwrap();
        let shared = allocator.allocate(8, &allocator.default_stream()).unwrap();
        let visit = |index: usize| {
            let queue =
                if index.is_multiple_of(2) { sim.stream(0) } else { sim.per_thread_stream(0) };
            let queue = queue.unwrap();
            let stream = allocator.stream(&queue).unwrap();
            allocator.record_stream(&shared, &stream).unwrap();
            allocator.cublas_workspace(ptr::without_provenance_mut::<u8>(index), &stream).unwrap();
            let block = allocator.allocate(64 << 20, &stream).unwrap();
            queue.write(block.address(), block.len(), 1);
            allocator.free(block).unwrap();
        };
        let after_twenty_more = |_| {
            for index in 0..20 {
                thread::scope(|scope| scope.spawn(|| visit(index)).join().unwrap());
                sim.finish_all();
            }
            let (ledger, host) = (sim.ledger(), HOST.stats());
            let host_bytes = host.bytes_allocated - host.bytes_deallocated;
            [ledger.physical.peak, ledger.streams, ledger.events, host_bytes]
        };
        let counts = [0; 10].map(after_twenty_more);
        assert_eq!(counts[9], counts[1], "{backend:?}");
        assert_eq!(sim.violations(), [""; 0]);
    }
}
