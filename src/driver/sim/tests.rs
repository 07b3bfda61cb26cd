//! The other tests trust the simulated driver to notice mistakes. These make each one on purpose.

use super::*;
use crate::driver::{CaptureMode, Driver, RawChunk};
use crate::error::code::*;
use crate::units::{MIB, Span};

/// A 64 MiB device with 32 MiB reserved, and an 8 MiB chunk mapped at the start of that.
struct Bench {
    sim: SimDriver,
    reserved: Span,
    chunk: RawChunk,
}

impl Bench {
    fn new() -> Self {
        let sim = SimDriver::new(SimConfig::default().device_bytes(64 * MIB));
        let reserved = Span::at(sim.reserve(32 * MIB, 0).unwrap(), 32 * MIB);
        let bench = Self {
            chunk: sim.create_chunk(0, 8 * MIB, Default::default()).unwrap(),
            sim,
            reserved,
        };
        bench.map_at(0);
        bench
    }

    fn mib(&self, offset: usize, len: usize) -> Span {
        Span::at(self.reserved.start + offset * MIB, len * MIB)
    }

    fn map_at(&self, offset: usize) -> u64 {
        self.sim.map(self.mib(offset, 8), self.chunk).unwrap();
        self.sim.set_access(self.mib(offset, 8), 0).unwrap();
        self.mib(offset, 8).start.0
    }

    fn in_context() -> Self {
        let bench = Self::new();
        bench.sim.push_context(bench.sim.retain_primary_context(0).unwrap()).unwrap();
        bench
    }

    fn event_on(&self, stream: &SimStream) -> RawEvent {
        let event = self.sim.create_event().unwrap();
        self.sim.record_event(event, self.raw(stream)).unwrap();
        event
    }

    fn raw(&self, stream: &SimStream) -> RawStream {
        stream.raw_on(&self.sim, 0).unwrap()
    }

    #[track_caller]
    fn assert_violation(&self, text: &str) {
        let violations = std::mem::take(&mut self.sim.state().violations);
        assert!(violations.len() == 1 && violations[0].contains(text), "{violations:?}");
    }
}

#[test]
fn refuses_what_the_real_driver_would_let_through_or_crash_on() {
    let bench = Bench::new();
    // The addresses past the first reservation are reserved too, as they may be on a real card.
    assert_eq!(bench.sim.reserve(32 * MIB, 0), Ok(bench.reserved.end));
    assert_eq!(bench.sim.map(bench.mib(28, 8), bench.chunk).unwrap_err().code, INVALID_VALUE);
    bench.assert_violation("one reservation");
    assert_eq!(bench.sim.map(bench.mib(8, 8), RawChunk(99)).unwrap_err().code, INVALID_HANDLE);
    bench.assert_violation("no such chunk");
}

#[test]
fn a_full_device_is_nobodys_fault() {
    let Bench { sim, .. } = Bench::new();
    assert_eq!(sim.create_chunk(0, 58 * MIB, Default::default()).unwrap_err().code, OUT_OF_MEMORY);
    assert!(sim.create_chunk(0, 56 * MIB, Default::default()).is_ok());
    assert!(sim.violations().is_empty());
}

#[test]
fn a_released_chunk_goes_with_its_last_mapping() {
    let bench = Bench::new();
    bench.map_at(8);
    bench.sim.release_chunk(bench.chunk).unwrap();
    assert_eq!(bench.sim.ledger().physical.current, 8 * MIB);
    bench.sim.unmap(bench.mib(0, 16)).unwrap();
    assert_eq!(bench.sim.ledger().physical.current, 0);
    assert!(!bench.sim.ledger().is_empty(), "the reservation is left");
    bench.sim.free_reservation(bench.reserved).unwrap();
    assert!(bench.sim.ledger().is_empty());
}

#[test]
fn catches_an_unmap_under_queued_work() {
    let bench = Bench::new();
    let stream = bench.sim.stream(0).unwrap();
    stream.write(bench.reserved.start.0, 512, 1);
    drop(stream);
    bench.sim.unmap(bench.mib(0, 8)).unwrap();
    bench.assert_violation("queued work still uses");
}

#[test]
fn catches_a_race_through_another_address() {
    let bench = Bench::new();
    let (first, second) = (bench.reserved.start.0, bench.map_at(16));
    let (a, b) = (bench.sim.stream(0).unwrap(), bench.sim.stream(0).unwrap());
    a.write(first, 1024, 1);
    a.check(second, 1024, 1);
    b.write(second + 1024, 512, 2);
    assert!(bench.sim.violations().is_empty());
    a.advance(1);
    b.write(second + 512, 512, 2);
    bench.assert_violation("another stream");
}

#[test]
fn catches_wrong_contents_and_bad_addresses() {
    let bench = Bench::new();
    let (stream, base) = (bench.sim.stream(0).unwrap(), bench.reserved.start.0);
    stream.write(base, 4096, 1);
    stream.write(base + 1024, 8, 2);
    stream.check(base, 1024, 1);
    stream.check(base + 1032, 3064, 1);
    stream.check(base, 4096, 1);
    bench.assert_violation("another value");
    stream.check(base + 4096, 8, 0);
    bench.assert_violation("another value");
    stream.write(base, 8 * MIB + 1, 1);
    bench.assert_violation("not mapped");
    stream.write(u64::MAX, usize::MAX, 1);
    bench.assert_violation("not mapped");
    bench.sim.map(bench.mib(8, 8), bench.chunk).unwrap();
    stream.write(bench.mib(8, 8).start.0, 8, 1);
    bench.assert_violation("no access");
}

#[test]
fn catches_a_block_across_two_segments() {
    let bench = Bench::in_context();
    let low = bench.sim.allocate_segment(MIB).unwrap();
    assert_eq!(bench.sim.allocate_segment(MIB), Ok(low + MIB));
    bench.sim.stream(0).unwrap().write(low.0, 2 * MIB, 1);
    bench.assert_violation("out of a cuMemAlloc segment");
}

#[test]
fn a_destroyed_streams_handle_is_refused_and_then_used_again() {
    let bench = Bench::in_context();
    let sim = &bench.sim;
    let old = sim.stream(0).unwrap();
    let (raw, event) = (old.raw_on(sim, 0).unwrap(), sim.create_event().unwrap());
    old.write(bench.reserved.start.0, 512, 1);
    sim.record_event(event, raw).unwrap();
    drop(old);
    assert!(sim.is_capturing(raw).is_err());
    bench.assert_violation("no such stream");
    let new = sim.stream(0).unwrap();
    assert_eq!(new.raw_on(sim, 0), Some(raw));
    assert_eq!((new.queued(), sim.event_has_passed(event)), (0, Ok(false)));
    sim.wait_for_event(event).unwrap();
    assert_eq!((sim.event_has_passed(event), sim.ledger().waits), (Ok(true), 1));
}

#[test]
fn a_fault_strikes_the_chosen_calls() {
    let sim = SimDriver::default();
    let create = || sim.create_chunk(0, 2 * MIB, Default::default()).err().map(|error| error.code);
    sim.inject(Fault::new(Calls::CREATE, 999).after(1).once());
    sim.init().unwrap();
    assert_eq!([create(), create(), create()], [None, Some(999), None]);
    sim.inject(Fault::new(Calls::VMM, 801));
    assert_eq!([create(), create()], [Some(801); 2]);
    sim.clear_faults();
    assert_eq!(create(), None);
}

#[test]
fn a_wait_orders_just_what_came_before_it() {
    let bench = Bench::in_context();
    let ([a, b, c], base) = ([0; 3].map(|_| bench.sim.stream(0).unwrap()), bench.reserved.start.0);
    a.write(base, 8, 1);
    b.wait_for(&a);
    c.wait_for(&b);
    a.write(base + 8, 8, 2);
    let event = bench.event_on(&c);
    c.check(base, 8, 1);
    assert_eq!(bench.sim.event_has_passed(event), Ok(false));
    c.check(base + 8, 8, 2);
    bench.assert_violation("another stream");
    c.advance(1);
    assert_eq!((a.queued(), bench.sim.event_has_passed(event)), (1, Ok(true)));
}

#[test]
fn per_thread_streams_are_ordered_only_through_the_legacy_one() {
    let bench = Bench::in_context();
    let (own, base) = (bench.sim.per_thread_stream(0).unwrap(), bench.reserved.start.0);
    let write_elsewhere = || thread::scope(|scope| drop(scope.spawn(|| own.write(base, 8, 1))));
    write_elsewhere();
    bench.event_on(&bench.sim.default_stream(0).unwrap());
    own.write(base, 8, 2);
    assert!(bench.sim.violations().is_empty());
    write_elsewhere();
    bench.assert_violation("another stream");
}

#[test]
fn only_a_capture_in_global_mode_binds_other_threads() {
    for (mode, survives) in [(captures::GLOBAL, false), (CaptureMode::THREAD_LOCAL, true)] {
        let bench = Bench::in_context();
        let stream = bench.sim.stream(0).unwrap();
        let event = bench.event_on(&stream);
        bench.sim.begin_capture(bench.raw(&stream), mode).unwrap();
        thread::scope(|scope| drop(scope.spawn(|| bench.sim.event_has_passed(event))));
        assert_eq!(stream.end_capture(), survives);
    }
}

#[test]
fn catches_a_race_in_a_graph_a_loose_fork_and_a_launch_over_nothing() {
    let bench = Bench::in_context();
    let ([origin, fork], base) =
        ([0; 2].map(|_| bench.sim.stream(0).unwrap()), bench.reserved.start.0);
    origin.begin_capture();
    origin.write(base, 8, 1);
    fork.wait_for(&origin);
    fork.check(base, 8, 1);
    assert!(bench.sim.violations().is_empty());
    origin.write(base, 8, 2);
    bench.assert_violation("another stream of the capture");
    assert_eq!(bench.sim.end_capture(bench.raw(&origin)).unwrap_err().code, CAPTURE_UNJOINED);

    origin.begin_capture();
    origin.write(base, 8, 3);
    let graph = bench.sim.end_capture(bench.raw(&origin)).unwrap();
    let executable = bench.sim.instantiate(graph).unwrap();
    bench.sim.unmap(bench.mib(0, 8)).unwrap();
    assert!(bench.sim.violations().is_empty());
    bench.sim.launch(executable, bench.raw(&origin)).unwrap();
    bench.assert_violation("not mapped");
}
