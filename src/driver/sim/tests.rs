//! The other tests trust the simulated driver to notice mistakes. These make each one on purpose.

use super::*;
use crate::driver::{Driver, Outcome, RawChunk};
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
        let bench = Self { chunk: sim.create_chunk(0, 8 * MIB).unwrap(), sim, reserved };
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

    #[track_caller]
    fn assert_violation(&self, text: &str) {
        let violations = std::mem::take(&mut self.sim.state().violations);
        assert!(violations.len() == 1 && violations[0].contains(text), "{violations:?}");
    }
}

#[test]
fn refuses_each_broken_rule() {
    type Mistake = fn(&Bench) -> Outcome;
    let mistakes: [(Mistake, u32, &str); 14] = [
        (|b| b.sim.create_chunk(0, 0).map(drop), INVALID_VALUE, "granules"),
        (|b| b.sim.create_chunk(0, 3 * MIB).map(drop), INVALID_VALUE, "granules"),
        (|b| b.sim.map(b.mib(8, 2), b.chunk), NOT_SUPPORTED, "whole chunk"),
        (|b| b.sim.map(b.mib(9, 8), b.chunk), INVALID_VALUE, "unaligned"),
        (|b| b.sim.map(b.mib(6, 8), b.chunk), INVALID_VALUE, "over a mapping"),
        (|b| b.sim.map(b.mib(28, 8), b.chunk), INVALID_VALUE, "one reservation"),
        (|b| b.sim.map(b.mib(8, 8), RawChunk(99)), INVALID_HANDLE, "no such chunk"),
        (|b| b.sim.unmap(b.mib(8, 8)), INVALID_VALUE, "whole mappings"),
        (|b| b.sim.unmap(b.mib(0, 2)), INVALID_VALUE, "whole mappings"),
        (|b| b.sim.set_access(b.mib(8, 8), 0), INVALID_VALUE, "whole mappings"),
        (|b| b.sim.set_access(b.mib(2, 6), 0), INVALID_VALUE, "whole mappings"),
        (|b| b.sim.free_reservation(b.reserved), INVALID_VALUE, "has mappings"),
        (|b| b.sim.create_event().map(drop), INVALID_CONTEXT, "no current context"),
        (|b| b.sim.allocate_segment(512).map(drop), INVALID_CONTEXT, "no current context"),
    ];
    for (mistake, code, text) in mistakes {
        let bench = Bench::new();
        // The addresses past the first reservation are reserved too, as they may be on a real card.
        assert_eq!(bench.sim.reserve(32 * MIB, 0), Ok(bench.reserved.end));
        assert_eq!(mistake(&bench).map_err(|error| error.code), Err(code), "{text}");
        bench.assert_violation(text);
    }
}

#[test]
fn a_full_device_is_nobodys_fault() {
    let Bench { sim, .. } = Bench::new();
    assert_eq!(sim.create_chunk(0, 58 * MIB).unwrap_err().code, OUT_OF_MEMORY);
    assert!(sim.create_chunk(0, 56 * MIB).is_ok());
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
    let bench = Bench::new();
    bench.sim.push_context(bench.sim.retain_primary_context(0).unwrap()).unwrap();
    let low = bench.sim.allocate_segment(MIB).unwrap();
    assert_eq!(bench.sim.allocate_segment(MIB), Ok(low + MIB));
    bench.sim.stream(0).unwrap().write(low.0, 2 * MIB, 1);
    bench.assert_violation("out of a cuMemAlloc segment");
}

#[test]
fn a_destroyed_streams_handle_is_refused_and_then_used_again() {
    let bench = Bench::new();
    let sim = &bench.sim;
    sim.push_context(sim.retain_primary_context(0).unwrap()).unwrap();
    let old = sim.stream(0).unwrap();
    let (raw, event) = (old.raw_on(sim, 0).unwrap(), sim.create_event().unwrap());
    old.write(bench.reserved.start.0, 512, 1);
    sim.record_event(event, raw).unwrap();
    drop(old);
    assert!(sim.stream_is_idle(raw).is_err());
    bench.assert_violation("no such stream");
    let new = sim.stream(0).unwrap();
    assert_eq!(new.raw_on(sim, 0), Some(raw));
    assert_eq!((sim.stream_is_idle(raw), sim.event_has_passed(event)), (Ok(true), Ok(false)));
    sim.wait_for_event(event).unwrap();
    assert_eq!((sim.event_has_passed(event), sim.ledger().waits), (Ok(true), 1));
}

#[test]
fn a_fault_strikes_the_chosen_calls() {
    let sim = SimDriver::default();
    let create = || sim.create_chunk(0, 2 * MIB).err().map(|error| error.code);
    sim.inject(Fault::new(Calls::CREATE, 999).after(1).once());
    sim.init().unwrap();
    assert_eq!([create(), create(), create()], [None, Some(999), None]);
    sim.inject(Fault::new(Calls::VMM, 801));
    assert_eq!([create(), create()], [Some(801); 2]);
    sim.clear_faults();
    assert_eq!(create(), None);
}
