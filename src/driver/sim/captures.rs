//! Simulated captures, what breaks them, and the graphs that they make.

use std::collections::{BTreeSet, HashMap};

use super::queues::QueueId;
use super::work::Kernel;
use super::{Answer, Refusal, require};
use crate::driver::{CaptureId, CaptureMode, RawExecutable, RawGraph};
use crate::error::code::{
    CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_UNJOINED,
    CAPTURE_UNSUPPORTED, INVALID_HANDLE, INVALID_VALUE,
};
use crate::sync::thread::{self, ThreadId};

pub(super) const GLOBAL: CaptureMode = CaptureMode(0);

const ILLEGAL_STATE: u32 = 401;
const CAPTURE_UNMATCHED: u32 = 903;
const CAPTURED_EVENT: u32 = 907;
const WRONG_THREAD: u32 = 908;

/// A place in a graph that is being captured: the kernels that come before it.
#[derive(Clone)]
pub(super) struct Frontier(CaptureId, BTreeSet<usize>);

struct Capture {
    id: CaptureId,
    origin: QueueId,
    thread: ThreadId,
    mode: CaptureMode,
    /// Each stream in the capture, and the kernels that its next one comes after.
    members: HashMap<QueueId, BTreeSet<usize>>,
    kernels: Vec<Kernel>,
    is_broken: bool,
}

#[derive(Default)]
pub(super) struct Captures {
    open: Vec<Capture>,
    /// Of the threads whose mode is not global.
    modes: HashMap<ThreadId, CaptureMode>,
    graphs: HashMap<RawGraph, Vec<Kernel>>,
    executables: HashMap<RawExecutable, Vec<Kernel>>,
    serial: usize,
}

impl Captures {
    pub fn graph_count(&self) -> usize {
        self.open.len() + self.graphs.len() + self.executables.len()
    }

    pub fn changed_modes(&self) -> usize {
        self.modes.len()
    }

    pub fn exchange_mode(&mut self, mode: CaptureMode) -> CaptureMode {
        let thread = thread::current().id();
        let old = if mode == GLOBAL {
            self.modes.remove(&thread)
        } else {
            self.modes.insert(thread, mode)
        };
        old.unwrap_or(GLOBAL)
    }

    pub fn begin(&mut self, origin: QueueId, mode: CaptureMode) -> Answer {
        let is_legacy = matches!(origin, QueueId::Legacy { .. });
        require(!is_legacy, CAPTURE_UNSUPPORTED, "the legacy stream can't be captured")?;
        require(self.of(origin).is_none(), ILLEGAL_STATE, "it is already in a capture")?;
        self.serial += 1;
        self.open.push(Capture {
            id: CaptureId(self.serial as u64),
            origin,
            thread: thread::current().id(),
            mode,
            members: HashMap::from([(origin, BTreeSet::new())]),
            kernels: Vec::new(),
            is_broken: false,
        });
        Ok(())
    }

    /// Whoever broke the capture was blamed then.
    pub fn end(&mut self, origin: QueueId) -> Answer<RawGraph> {
        let index = self.open.iter().position(|capture| capture.members.contains_key(&origin));
        let index = index.ok_or_else(|| Refusal::rule(ILLEGAL_STATE, "it is in no capture"))?;
        require(self.open[index].origin == origin, CAPTURE_UNMATCHED, "it began elsewhere")?;
        let is_own = self.open[index].thread == thread::current().id();
        require(is_own, WRONG_THREAD, "it began on another thread")?;
        let Capture { id, members, kernels, is_broken, .. } = self.open.remove(index);
        if is_broken {
            return Err(Refusal::blameless(CAPTURE_INVALIDATED));
        }
        if members[&origin].len() < kernels.len() {
            return Err(Refusal::blameless(CAPTURE_UNJOINED));
        }
        self.graphs.insert(RawGraph(id.0 as usize), kernels);
        Ok(RawGraph(id.0 as usize))
    }

    pub fn is_capturing(&self, stream: QueueId) -> Answer<bool> {
        if self.open.iter().any(|capture| capture.shuts_out(stream)) {
            return Err(Refusal::blameless(CAPTURE_IMPLICIT));
        }
        Ok(self.of(stream).is_some())
    }

    pub fn id(&self, stream: QueueId) -> Option<CaptureId> {
        self.of(stream).filter(|capture| !capture.is_broken).map(|capture| capture.id)
    }

    /// Where an event that is recorded now stands, if the stream is in a capture.
    pub fn frontier(&mut self, stream: QueueId) -> Answer<Option<Frontier>> {
        self.break_if(CAPTURE_IMPLICIT, |capture| capture.shuts_out(stream))?;
        Ok(self.of(stream).map(|it| Frontier(it.id, it.members[&stream].clone())))
    }

    /// Adds a kernel to the stream's capture. Says whether it races with one in there.
    pub fn push(&mut self, stream: QueueId, kernel: Kernel) -> bool {
        self.open.iter_mut().any(|Capture { members, kernels, .. }| {
            let Some(before) = members.get_mut(&stream) else { return false };
            let mut unordered = (0..kernels.len()).filter(|index| !before.contains(index));
            let races = unordered.any(|index| kernels[index].clashes_with(kernel));
            before.insert(kernels.len());
            kernels.push(kernel);
            races
        })
    }

    /// Makes a stream wait for a captured event, which brings it into the capture.
    pub fn join(&mut self, stream: QueueId, Frontier(id, before): &Frontier) -> Answer {
        self.break_if(CAPTURE_ISOLATION, |it| it.id != *id && it.members.contains_key(&stream))?;
        let capture = self.open.iter_mut().find(|capture| capture.id == *id);
        let capture = capture.ok_or_else(|| Refusal::rule(INVALID_VALUE, "its capture is over"))?;
        capture.members.entry(stream).or_default().extend(before);
        Ok(())
    }

    /// For a wait for work that is outside any capture.
    pub fn require_outside(&mut self, stream: QueueId) -> Answer {
        self.break_if(CAPTURE_ISOLATION, |it| {
            it.members.contains_key(&stream) || it.shuts_out(stream)
        })
    }

    /// For a wait for a whole device.
    pub fn require_none_on(&mut self, device: usize) -> Answer {
        self.break_if(CAPTURE_UNSUPPORTED, |capture| capture.origin.device() == device)
    }

    /// The answer to a query of a captured event, or to a wait for one.
    pub fn refuse_event(&mut self, Frontier(id, _): &Frontier) -> Refusal {
        let broken = self.break_if(CAPTURED_EVENT, |capture| capture.id == *id);
        broken.err().unwrap_or(Refusal::blameless(INVALID_VALUE))
    }

    /// For a call that only the relaxed mode allows beside a capture.
    pub fn require_relaxed(&mut self) -> Answer {
        let thread = thread::current().id();
        let mode = self.modes.get(&thread).copied().unwrap_or(GLOBAL);
        self.break_if(CAPTURE_UNSUPPORTED, |capture| {
            let binds = capture.thread == thread || (mode, capture.mode) == (GLOBAL, GLOBAL);
            binds && ![mode, capture.mode].contains(&CaptureMode::RELAXED)
        })
    }

    pub fn destroy_graph(&mut self, graph: RawGraph) -> Answer {
        self.graphs.remove(&graph).map(drop).ok_or_else(no_such_graph)
    }

    pub fn instantiate(&mut self, graph: RawGraph) -> Answer<RawExecutable> {
        self.require_relaxed()?;
        let kernels = self.graphs.get(&graph).ok_or_else(no_such_graph)?.clone();
        self.serial += 1;
        self.executables.insert(RawExecutable(self.serial), kernels);
        Ok(RawExecutable(self.serial))
    }

    pub fn destroy_executable(&mut self, executable: RawExecutable) -> Answer {
        self.require_relaxed()?;
        self.executables.remove(&executable).map(drop).ok_or_else(no_such_graph)
    }

    pub fn kernels(&self, executable: RawExecutable) -> Answer<Vec<Kernel>> {
        self.executables.get(&executable).cloned().ok_or_else(no_such_graph)
    }

    fn of(&self, stream: QueueId) -> Option<&Capture> {
        self.open.iter().find(|capture| capture.members.contains_key(&stream))
    }

    fn break_if(&mut self, code: u32, is_struck: impl Fn(&Capture) -> bool) -> Answer {
        let struck = self.open.iter_mut().filter(|capture| is_struck(capture));
        require(struck.map(|it| it.is_broken = true).count() == 0, code, "it breaks a capture")
    }
}

impl Capture {
    /// The legacy stream can't be used while a stream that it waits for is in a capture.
    fn shuts_out(&self, stream: QueueId) -> bool {
        let is_legacy = matches!(stream, QueueId::Legacy { .. });
        is_legacy && self.members.keys().any(|&member| stream.is_blocked_by(member))
    }
}

fn no_such_graph() -> Refusal {
    Refusal::rule(INVALID_HANDLE, "no such graph")
}
