//! The work queued on simulated streams, and the events between it.

use std::collections::{HashMap, VecDeque};

use super::{Answer, Refusal, require};
use crate::driver::{RawEvent, RawStream};
use crate::error::code::{INVALID_HANDLE, INVALID_VALUE};
use crate::units::Span;

/// Above the handles with special meanings.
const FIRST_HANDLE: usize = 0x100;

/// Names a stream for good, unlike its handle, which the next new stream gets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum QueueId {
    Legacy { device: usize },
    Created { device: usize, serial: u64 },
}

impl QueueId {
    pub fn device(self) -> usize {
        let (Self::Legacy { device } | Self::Created { device, .. }) = self;
        device
    }
}

/// The place in a stream that is reached once it has done this many pieces of work.
#[derive(Clone, Copy)]
pub(super) struct Position(QueueId, u64);

/// A kernel, reduced to the memory that it touches.
pub(super) struct Work {
    pub addresses: Span,
    pub physical: Vec<Span>,
    pub writes: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    pub work: VecDeque<Work>,
    /// While set, a host that waits for this stream blocks.
    pub is_paused: bool,
    done: u64,
}

impl Queue {
    pub fn advance(&mut self, pieces: usize) {
        self.done += self.work.drain(..pieces.min(self.work.len())).count() as u64;
    }
}

#[derive(Default)]
pub(super) struct Queues {
    queues: HashMap<QueueId, Queue>,
    /// By handle, from [`FIRST_HANDLE`].
    streams: Vec<Option<QueueId>>,
    /// Each event's device, and its place once it has been recorded.
    events: HashMap<RawEvent, (usize, Option<Position>)>,
    serial: u64,
}

impl Queues {
    pub fn create_stream(&mut self, device: usize) -> RawStream {
        self.serial += 1;
        let slot = self.streams.iter().position(Option::is_none).unwrap_or_else(|| {
            self.streams.push(None);
            self.streams.len() - 1
        });
        self.streams[slot] = Some(QueueId::Created { device, serial: self.serial });
        RawStream(FIRST_HANDLE + slot)
    }

    /// Queued work outlives its stream, as on a real device.
    pub fn destroy_stream(&mut self, stream: RawStream) -> Answer {
        let slot = stream.0.checked_sub(FIRST_HANDLE).and_then(|slot| self.streams.get_mut(slot));
        let id = slot.and_then(Option::take).ok_or_else(no_such_stream)?;
        self.queue(id).is_paused = false;
        self.queues.retain(|&id, queue| {
            let is_named = matches!(id, QueueId::Legacy { .. }) || self.streams.contains(&Some(id));
            is_named || !queue.work.is_empty()
        });
        Ok(())
    }

    /// The stream that a handle names while `device`'s context is current.
    pub fn find(&self, stream: RawStream, device: usize) -> Answer<QueueId> {
        if matches!(stream, RawStream::NULL | RawStream::LEGACY) {
            return Ok(QueueId::Legacy { device });
        }
        let slot = stream.0.checked_sub(FIRST_HANDLE).and_then(|slot| self.streams.get(slot));
        slot.copied().flatten().ok_or_else(no_such_stream)
    }

    pub fn queue(&mut self, id: QueueId) -> &mut Queue {
        self.queues.entry(id).or_default()
    }

    pub fn finish_all(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.advance(usize::MAX));
    }

    pub fn is_in_use(&self, addresses: Span) -> bool {
        let mut queued = self.queues.values().flat_map(|queue| &queue.work);
        queued.any(|work| work.addresses.overlap(addresses).is_some())
    }

    /// Whether another stream's queued work touches the same bytes, and either of the two writes.
    pub fn would_race(&self, stream: QueueId, new: &Work) -> bool {
        let others = self.queues.iter().filter(|&(&id, _)| id != stream);
        others
            .flat_map(|(_, queue)| &queue.work)
            .filter(|old| old.writes || new.writes)
            .flat_map(|old| &old.physical)
            .any(|old| new.physical.iter().any(|piece| piece.overlap(*old).is_some()))
    }

    /// The ends of all the work on a device.
    pub fn ends(&self, device: usize) -> Vec<Position> {
        self.queues.keys().filter(|id| id.device() == device).map(|&id| self.end(id)).collect()
    }

    pub fn end(&self, id: QueueId) -> Position {
        Position(id, self.queues.get(&id).map_or(0, |queue| queue.done + queue.work.len() as u64))
    }

    pub fn has_reached(&self, Position(id, count): Position) -> bool {
        self.queues.get(&id).is_none_or(|queue| queue.done >= count)
    }

    /// Runs a stream as far as `position`, unless it is paused. Says whether it is there.
    pub fn run_to(&mut self, position @ Position(id, count): Position) -> bool {
        if let Some(queue) = self.queues.get_mut(&id).filter(|queue| !queue.is_paused) {
            queue.advance(count.saturating_sub(queue.done) as usize);
        }
        self.has_reached(position)
    }

    pub fn create_event(&mut self, device: usize) -> RawEvent {
        self.serial += 1;
        let event = RawEvent(self.serial as usize);
        self.events.insert(event, (device, None));
        event
    }

    pub fn destroy_event(&mut self, event: RawEvent) -> Answer {
        self.events.remove(&event).map(drop).ok_or_else(no_such_event)
    }

    pub fn record(&mut self, event: RawEvent, stream: QueueId) -> Answer {
        let end = self.end(stream);
        let (device, position) = self.events.get_mut(&event).ok_or_else(no_such_event)?;
        require(*device == stream.device(), INVALID_HANDLE, "the stream is another device's")?;
        *position = Some(end);
        Ok(())
    }

    pub fn position(&self, event: RawEvent) -> Answer<Position> {
        let (_, position) = self.events.get(&event).ok_or_else(no_such_event)?;
        position.ok_or_else(|| Refusal::rule(INVALID_VALUE, "the event was never recorded"))
    }

    pub fn event_count(&self) -> usize {
        self.events.len()
    }
}

fn no_such_stream() -> Refusal {
    Refusal::rule(INVALID_HANDLE, "no such stream")
}

fn no_such_event() -> Refusal {
    Refusal::rule(INVALID_HANDLE, "no such event")
}
