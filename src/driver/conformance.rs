//! The driver's rules, tried on the simulated one and, with `--ignored`, on the real one.

use std::thread;

use self::Verdict::{Fails, OnlySimRefuses, Refused, Works};
use super::sim::SimDriver;
use super::*;
use crate::error::code::*;

const GLOBAL: CaptureMode = CaptureMode(0);

#[derive(Clone, Copy)]
enum Verdict {
    Works,
    /// The caller's mistake, which the simulated driver notes as a violation too.
    Refused(u32),
    /// Nobody's mistake.
    Fails(u32),
    OnlySimRefuses(u32),
}

/// A thread with the context current. It has 16 granules reserved, a chunk of four mapped at their
/// start, a stream, and an event that was recorded on it.
struct Bench<'a> {
    driver: &'a dyn Driver,
    granule: usize,
    reserved: Span,
    chunk: RawChunk,
    stream: RawStream,
    event: RawEvent,
}

impl<'a> Bench<'a> {
    fn new(driver: &'a dyn Driver) -> Outcome<Self> {
        driver.init()?;
        driver.push_context(driver.retain_primary_context(0)?)?;
        let granule = driver.granularity(0, Granularity::Minimum)?;
        let reserved = Span::at(driver.reserve(16 * granule, 0)?, 16 * granule);
        let chunk = driver.create_chunk(0, 4 * granule, ChunkFlags::default())?;
        let (stream, event) = (driver.create_stream()?, driver.create_event()?);
        let bench = Self { driver, granule, reserved, chunk, stream, event };
        driver.record_event(event, stream).and_then(|()| bench.map_at(0, chunk))?;
        Ok(bench)
    }

    fn at(&self, offset: usize, len: usize) -> Span {
        Span::at(self.reserved.start + offset * self.granule, len * self.granule)
    }

    fn create(&self, len: usize) -> Outcome<RawChunk> {
        self.driver.create_chunk(0, len, ChunkFlags::default())
    }

    fn map_at(&self, offset: usize, chunk: RawChunk) -> Outcome {
        self.driver.map(self.at(offset, 4), chunk)?;
        self.driver.set_access(self.at(offset, 4), 0)
    }

    fn copy(&self, span: Span) -> Outcome {
        let host = self.driver.allocate_host(span.len())?;
        self.driver.copy(Direction::ToHost, span, host, self.stream)?;
        self.driver.wait_for_stream(self.stream).and_then(|()| self.driver.free_host(host))
    }

    fn imported(&self) -> Outcome<RawChunk> {
        let flags = ChunkFlags { descriptors: true, ..ChunkFlags::default() };
        let descriptor =
            self.driver.export_chunk(self.driver.create_chunk(0, 4 * self.granule, flags)?)?;
        self.driver.import_chunk(std::os::fd::AsFd::as_fd(&descriptor))
    }

    fn without_context(&self, calls: impl FnOnce() -> Outcome) -> Outcome {
        self.driver.pop_context().and_then(|()| calls())
    }

    /// Makes `calls` in `mode` beside a global capture, which must be broken just if they fail.
    fn in_capture(&self, mode: CaptureMode, calls: impl FnOnce() -> Outcome) -> Outcome {
        self.driver.begin_capture(self.stream, GLOBAL)?;
        self.driver.exchange_capture_mode(mode)?;
        let outcome = calls();
        let ending = self.driver.end_capture(self.stream).err().map(|error| error.code);
        if ending != outcome.is_err().then_some(CAPTURE_INVALIDATED) {
            return Err(DriverError { call: "the end of the capture", code: u32::MAX });
        }
        outcome
    }
}

type Rule = (&'static str, Verdict, fn(&Bench) -> Outcome);

const RELAXED: CaptureMode = CaptureMode::RELAXED;

const RULES: &[Rule] = &[
    ("create nothing", Refused(INVALID_VALUE), |b| b.create(0).map(drop)),
    ("create part of a granule", Refused(INVALID_VALUE), |b| b.create(b.granule * 3 / 2).map(drop)),
    ("create more than there is", Fails(OUT_OF_MEMORY), |b| b.create(1 << 40).map(drop)),
    ("map part of a chunk", Refused(NOT_SUPPORTED), |b| b.driver.map(b.at(4, 1), b.chunk)),
    ("map more than a chunk", Refused(NOT_SUPPORTED), |b| b.driver.map(b.at(4, 8), b.chunk)),
    ("map over a mapping", Refused(INVALID_VALUE), |b| b.map_at(2, b.chunk)),
    ("map unaligned", Refused(INVALID_VALUE), |b| {
        b.driver.map(Span::at(b.at(4, 0).start + 512, 4 * b.granule), b.chunk)
    }),
    ("map a chunk twice", Works, |b| b.map_at(8, b.chunk).and_then(|()| b.copy(b.at(8, 4)))),
    ("set access on nothing", Refused(INVALID_VALUE), |b| b.driver.set_access(b.at(4, 4), 0)),
    ("set access on a part", Refused(INVALID_VALUE), |b| b.driver.set_access(b.at(1, 3), 0)),
    ("unmap a part", Refused(INVALID_VALUE), |b| b.driver.unmap(b.at(0, 1))),
    ("unmap nothing", OnlySimRefuses(INVALID_VALUE), |b| b.driver.unmap(b.at(4, 4))),
    ("treat two mappings as one", Works, |b| {
        b.driver.map(b.at(4, 4), b.create(4 * b.granule)?)?;
        b.driver.set_access(b.at(0, 8), 0)?;
        b.copy(b.at(2, 4)).and_then(|()| b.driver.unmap(b.at(0, 8)))
    }),
    ("copy across a device chunk and a host chunk", Works, |b| {
        b.map_at(4, b.driver.create_chunk(0, 4 * b.granule, ChunkFlags::HOST)?)?;
        b.driver.copy_within(b.at(0, 2), b.at(3, 0).start, b.stream)?;
        b.copy(b.at(2, 4))
    }),
    ("use a released chunk's mapping", Works, |b| {
        b.driver.release_chunk(b.chunk).and_then(|()| b.copy(b.at(0, 4)))
    }),
    ("copy from reserved addresses", Refused(INVALID_VALUE), |b| b.copy(b.at(8, 1))),
    ("copy from null", Refused(INVALID_VALUE), |b| b.copy(Span::at(Address(0), 512))),
    ("free mapped addresses", Refused(INVALID_VALUE), |b| b.driver.free_reservation(b.reserved)),
    ("export a plain chunk", Refused(INVALID_VALUE), |b| b.driver.export_chunk(b.chunk).map(drop)),
    ("map an import", Works, |b| b.map_at(4, b.imported()?).and_then(|()| b.copy(b.at(4, 4)))),
    ("map part of an import", Fails(NOT_SUPPORTED), |b| b.driver.map(b.at(4, 2), b.imported()?)),
    ("import another file", Fails(999), |b| {
        let null = std::fs::File::open("/dev/null").unwrap();
        b.driver.import_chunk(std::os::fd::AsFd::as_fd(&null)).map(drop)
    }),
    ("map with no context", Works, |b| {
        b.without_context(|| {
            b.map_at(4, b.create(4 * b.granule)?).and_then(|()| b.driver.unmap(b.at(4, 4)))
        })
    }),
    ("create an event with no context", Refused(INVALID_CONTEXT), |b| {
        b.without_context(|| b.driver.create_event().map(drop))
    }),
    ("cuMemAlloc with no context", Refused(INVALID_CONTEXT), |b| {
        b.without_context(|| b.driver.allocate_segment(512).map(drop))
    }),
    ("capture the legacy stream", Refused(CAPTURE_UNSUPPORTED), |b| {
        b.driver.begin_capture(RawStream::LEGACY, GLOBAL)
    }),
    ("end no capture", Refused(401), |b| b.driver.end_capture(b.stream).map(drop)),
    ("map in a capture", Works, |b| {
        b.in_capture(GLOBAL, || {
            b.map_at(4, b.create(4 * b.granule)?)?;
            b.driver.unmap(b.at(0, 4)).and_then(|()| b.driver.release_chunk(b.chunk))?;
            b.driver.memory_info().map(drop)
        })
    }),
    ("cuMemAlloc in a capture", Refused(CAPTURE_UNSUPPORTED), |b| {
        b.in_capture(GLOBAL, || b.driver.allocate_segment(512).map(drop))
    }),
    ("query an event in a capture", Refused(CAPTURE_UNSUPPORTED), |b| {
        b.in_capture(GLOBAL, || b.driver.event_has_passed(b.event).map(drop))
    }),
    ("wait for an event in a capture", Refused(CAPTURE_UNSUPPORTED), |b| {
        b.in_capture(GLOBAL, || b.driver.wait_for_event(b.event))
    }),
    ("all of those when relaxed", Works, |b| {
        b.in_capture(RELAXED, || {
            b.driver.free_segment(b.driver.allocate_segment(512)?)?;
            b.driver.free_host(b.driver.allocate_host(512)?)?;
            b.driver.event_has_passed(b.event).and_then(|_| b.driver.wait_for_event(b.event))
        })
    }),
    ("wait for the context in a capture", Refused(CAPTURE_UNSUPPORTED), |b| {
        b.in_capture(RELAXED, || b.driver.wait_for_context())
    }),
    ("make a capture wait for outside work", Refused(CAPTURE_ISOLATION), |b| {
        b.in_capture(RELAXED, || b.driver.make_stream_wait(b.stream, b.event))
    }),
    ("query a captured event", Refused(907), |b| {
        b.in_capture(RELAXED, || {
            b.driver.record_event(b.event, b.stream)?;
            b.driver.event_has_passed(b.event).map(drop)
        })
    }),
    ("use the legacy stream beside a blocking capture", Refused(CAPTURE_IMPLICIT), |b| {
        let blocking = Bench { stream: RawStream::PER_THREAD, ..*b };
        blocking.in_capture(RELAXED, || b.driver.record_event(b.event, RawStream::LEGACY))
    }),
    ("record on the thread's own stream beside a capture", Works, |b| {
        b.in_capture(GLOBAL, || {
            b.driver.is_capturing(RawStream::PER_THREAD)?;
            b.driver.record_event(b.event, RawStream::PER_THREAD)
        })
    }),
    ("use the legacy stream beside a non-blocking one", Works, |b| {
        b.in_capture(RELAXED, || b.driver.record_event(b.event, RawStream::LEGACY))
    }),
];

/// Gives the code of the rule's calls, or 0. A thread of its own keeps its context and mode apart.
fn code_of(driver: &dyn Driver, calls: fn(&Bench) -> Outcome) -> u32 {
    let run = || calls(&Bench::new(driver).unwrap()).err().map_or(0, |error| error.code);
    thread::scope(|scope| scope.spawn(run).join().unwrap())
}

#[test]
fn the_simulated_driver_keeps_the_rules() {
    for &(name, verdict, calls) in RULES {
        let sim = SimDriver::default();
        let expected = match verdict {
            Works => (0, 0),
            Fails(code) => (code, 0),
            Refused(code) | OnlySimRefuses(code) => (code, 1),
        };
        assert_eq!((code_of(&sim, calls), sim.violations().len()), expected, "{name}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_real_driver_keeps_the_rules() {
    let driver = cuda::load().unwrap();
    let mut broken = Vec::new();
    for &(name, verdict, calls) in RULES {
        let expected = if let Refused(code) | Fails(code) = verdict { code } else { 0 };
        let code = code_of(&*driver, calls);
        broken.extend((code != expected).then(|| format!("{name}: {code}, not {expected}")));
    }
    assert_eq!(broken, [""; 0]);
}
