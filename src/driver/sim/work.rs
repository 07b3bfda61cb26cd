//! Kernels and events, which go into a stream's queue or into the capture that the stream is in.

use super::captures::Frontier;
use super::queues::{Position, QueueId, Work};
use super::{Answer, Refusal, State, require};
use crate::driver::RawEvent;
use crate::error::code::{INVALID_HANDLE, INVALID_VALUE};
use crate::units::Span;

/// Fills a range with a value, or expects it there.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub address: u64,
    pub len: usize,
    pub value: u64,
    pub writes: bool,
}

impl Kernel {
    pub fn clashes_with(self, other: Self) -> bool {
        let meet = self.span().zip(other.span()).and_then(|(own, theirs)| own.overlap(theirs));
        (self.writes || other.writes) && meet.is_some()
    }

    fn span(self) -> Option<Span> {
        Span::checked(self.address, self.len)
    }
}

/// Where an event stands.
#[derive(Clone)]
pub(super) enum Place {
    Real(Position),
    Captured(Frontier),
}

pub(super) struct SimEvent {
    device: usize,
    place: Option<Place>,
}

impl State {
    pub(super) fn launch(&mut self, stream: QueueId, kernel: Kernel) {
        let problems = match self.captures.frontier(stream) {
            Ok(None) => self.enqueue(stream, kernel),
            Ok(Some(_)) if self.captures.push(stream, kernel) => {
                vec!["another stream of the capture uses that memory"]
            }
            Ok(Some(_)) => vec![],
            Err(_) => vec!["it breaks a capture"],
        };
        let Kernel { address, len, writes, .. } = kernel;
        let verb = if writes { "write" } else { "read" };
        let describe = |problem| format!("a {verb} of {len} bytes at {address:#x}: {problem}");
        self.violations.extend(problems.into_iter().map(describe));
    }

    /// Contents change at the launch. That is the order they would change in, barring a race.
    fn enqueue(&mut self, stream: QueueId, kernel: Kernel) -> Vec<&'static str> {
        let Some(addresses) = kernel.span() else { return vec!["it is not mapped"] };
        let physical = match self.memory.resolve(addresses, stream.device()) {
            Ok(physical) => physical,
            Err(problem) => return vec![problem],
        };
        let (Kernel { value, writes, .. }, contents) = (kernel, &mut self.memory.contents);
        let mut problems = Vec::new();
        if writes {
            physical.iter().for_each(|&piece| contents.write(piece, value));
        } else if !physical.iter().all(|&piece| contents.holds(piece, value)) {
            problems.push("it holds another value");
        }
        if self.queues.push(stream, Work::new(addresses, physical, writes)) {
            problems.push("work on another stream still uses that memory");
        }
        problems
    }

    pub(super) fn end_of(&mut self, stream: QueueId) -> Answer<Place> {
        let frontier = self.captures.frontier(stream)?;
        Ok(frontier.map_or_else(|| Place::Real(self.queues.end(stream)), Place::Captured))
    }

    pub(super) fn make_wait(&mut self, stream: QueueId, place: &Place) -> Answer {
        match place {
            Place::Captured(frontier) => self.captures.join(stream, frontier),
            Place::Real(position) => {
                self.captures.require_outside(stream)?;
                self.queues.make_wait(stream, position);
                Ok(())
            }
        }
    }

    pub(super) fn create_event(&mut self, device: usize) -> RawEvent {
        self.last_event += 1;
        self.events.insert(RawEvent(self.last_event), SimEvent { device, place: None });
        RawEvent(self.last_event)
    }

    pub(super) fn destroy_event(&mut self, event: RawEvent) -> Answer {
        self.events.remove(&event).map(drop).ok_or_else(no_such_event)
    }

    pub(super) fn record(&mut self, event: RawEvent, stream: QueueId) -> Answer {
        let end = self.end_of(stream)?;
        let SimEvent { device, place } = self.events.get_mut(&event).ok_or_else(no_such_event)?;
        require(*device == stream.device(), INVALID_HANDLE, "the stream is another device's")?;
        *place = Some(end);
        Ok(())
    }

    pub(super) fn place(&self, event: RawEvent) -> Answer<Place> {
        let place = self.events.get(&event).ok_or_else(no_such_event)?.place.clone();
        place.ok_or_else(|| Refusal::rule(INVALID_VALUE, "the event was never recorded"))
    }

    /// An event's place, for the host to ask about or to wait for.
    pub(super) fn position(&mut self, event: RawEvent) -> Answer<Position> {
        match self.place(event)? {
            Place::Real(position) => self.captures.require_relaxed().map(|()| position),
            Place::Captured(frontier) => Err(self.captures.refuse_event(&frontier)),
        }
    }
}

fn no_such_event() -> Refusal {
    Refusal::rule(INVALID_HANDLE, "no such event")
}
