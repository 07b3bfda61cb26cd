//! Long runs leave nothing behind. The count of host memory is the whole process's, so these tests
//! have one to themselves, with no harness whose threads allocate.

use std::alloc::System;
use std::{ptr, thread};

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Backend, Error};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static HOST: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() {
    reading_one_statistic_builds_no_names();
    memory_streams_and_events_stay_flat_over_two_hundred_threads();
    memory_addresses_mappings_and_events_stay_bounded_over_ten_million_operations();
}

fn reading_one_statistic_builds_no_names() {
    let allocator = Allocator::builder().simulated(&SimDriver::default()).build().unwrap();
    let before = HOST.stats().allocations;
    assert_eq!(allocator.stats().get("reserved_bytes.all.peak"), Some(0));
    assert_eq!(HOST.stats().allocations, before);
}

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

fn memory_addresses_mappings_and_events_stay_bounded_over_ten_million_operations() {
    let (sim, mut random) = (SimDriver::default(), fastrand::Rng::with_seed(1));
    let allocator = Allocator::builder().simulated(&sim).build().unwrap();
    let new_lane = || sim.stream(0).map(|it| (allocator.stream(&it).unwrap(), it)).unwrap();
    let new_pool = |is_exportable| allocator.pool("a").exportable(is_exportable).build().unwrap();
    let (mut lanes, mut pool) = ([0; 4].map(|_| new_lane()), new_pool(false));
    let busy = [0; 4].map(|_| allocator.allocate(8, &allocator.default_stream()).unwrap());
    let mut live = Vec::from_iter((0..1000).map(|_| None));

    // Each step is an allocation and a free.
    let mut step = || {
        let (at, bytes) = (random.usize(..lanes.len()), 1 << random.u32(..25));
        let ((stream, queue), bytes) = (&lanes[at], bytes + random.usize(..bytes));
        let is_in_pool = random.usize(..20) == 0;
        let block = if is_in_pool {
            pool.allocate(bytes, stream)
        } else {
            allocator.allocate(bytes, stream)
        };
        let (block, place) = (block.unwrap(), random.usize(..live.len()));
        match random.usize(..100_000) {
            0..1000 => allocator.record_stream(&block, &lanes[(at + 1) % 4].0).unwrap(),
            1000..1500 => queue.write(busy[at].address(), 8, 0),
            1500..3000 => queue.finish(),
            3000..3010 => {
                queue.finish();
                lanes[at] = new_lane();
            }
            3010..3020 => pool = new_pool(random.bool()),
            3020..3030 => {
                let work = || allocator.free(allocator.allocate(bytes, stream)?);
                allocator.capture::<_, Error>(stream, work).unwrap();
            }
            _ => {}
        }
        live[place].replace(block).into_iter().for_each(|old| allocator.free(old).unwrap());
    };
    let highs_of_a_half = |_| {
        let mut highs = [0; 4];
        for _ in 0..250 {
            (0..10_000).for_each(|_| step());
            let (ledger, host) = (sim.ledger(), HOST.stats());
            let host_bytes = host.bytes_allocated - host.bytes_deallocated;
            let now = [host_bytes, ledger.address_bytes, ledger.mappings, ledger.events];
            highs = [0, 1, 2, 3].map(|at| highs[at].max(now[at]));
        }
        highs
    };
    let [first, second] = [0; 2].map(highs_of_a_half);
    // What grew with the operations would double.
    assert!((0..4).all(|at| second[at] <= first[at] * 3 / 2), "{first:?}, then {second:?}");
    assert_eq!(sim.violations(), [""; 0]);
}
