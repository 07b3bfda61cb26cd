//! The work queued on simulated streams, and the order between it.

use std::collections::{HashMap, VecDeque};

use super::{Answer, Refusal};
use crate::driver::RawStream;
use crate::error::code::INVALID_HANDLE;
use crate::sync::thread::{self, ThreadId};
use crate::units::Span;

/// Above the handles with special meanings.
const FIRST_HANDLE: usize = 0x100;

/// Names a stream for good, unlike its handle, which the next new stream gets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum QueueId {
    Legacy { device: usize },
    PerThread { device: usize, thread: ThreadId },
    Created { device: usize, serial: u64 },
}

impl QueueId {
    pub fn device(self) -> usize {
        let (Self::Legacy { device }
        | Self::PerThread { device, .. }
        | Self::Created { device, .. }) = self;
        device
    }

    /// The legacy stream and the per-thread ones wait for each other. Created ones are
    /// non-blocking.
    pub fn is_blocked_by(self, other: Self) -> bool {
        use QueueId::{Legacy, PerThread};
        let is_pair = matches!(
            (self, other),
            (Legacy { .. }, PerThread { .. }) | (PerThread { .. }, Legacy { .. })
        );
        is_pair && self.device() == other.device()
    }
}

/// For each stream, the serial of the last work that must have run. It includes all that such work
/// waits for in turn.
#[derive(Clone, Default)]
pub(super) struct Position(HashMap<QueueId, u64>);

impl Position {
    fn include(&mut self, id: QueueId, serial: u64) {
        let last = self.0.entry(id).or_default();
        *last = serial.max(*last);
    }

    fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&id, &serial)| self.include(id, serial));
    }

    fn is_after(&self, id: QueueId, serial: u64) -> bool {
        self.0.get(&id).is_some_and(|&last| last >= serial)
    }
}

/// A kernel, reduced to the memory that it touches.
pub(super) struct Work {
    addresses: Span,
    /// Lowest first.
    physical: Vec<Span>,
    writes: bool,
}

impl Work {
    pub fn new(addresses: Span, mut physical: Vec<Span>, writes: bool) -> Self {
        physical.sort_unstable();
        Self { addresses, physical, writes }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        let mut theirs = other.physical.iter().peekable();
        let meets = |own: &Span| {
            while theirs.next_if(|piece| piece.end <= own.start).is_some() {}
            theirs.peek().is_some_and(|piece| piece.start < own.end)
        };
        (self.writes || other.writes) && self.physical.iter().any(meets)
    }
}

struct Queued {
    work: Work,
    serial: u64,
    /// Reached when this has run.
    end: Position,
}

#[derive(Default)]
struct Queue {
    work: VecDeque<Queued>,
    /// What the next work will come after.
    end: Position,
    /// While set, a host that waits for this stream blocks.
    is_paused: bool,
}

#[derive(Default)]
pub(super) struct Queues {
    /// A stream that is not here is idle.
    queues: HashMap<QueueId, Queue>,
    /// By handle, from [`FIRST_HANDLE`].
    streams: Vec<Option<QueueId>>,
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
        self.set_paused(id, false);
        Ok(())
    }

    pub fn stream_count(&self) -> usize {
        self.streams.iter().flatten().count()
    }

    /// The stream that a handle names on this thread, while `device`'s context is current.
    pub fn find(&self, stream: RawStream, device: usize) -> Answer<QueueId> {
        match stream {
            RawStream::NULL | RawStream::LEGACY => Ok(QueueId::Legacy { device }),
            RawStream::PER_THREAD => {
                Ok(QueueId::PerThread { device, thread: thread::current().id() })
            }
            _ => self.find_created(stream),
        }
    }

    pub fn find_created(&self, stream: RawStream) -> Answer<QueueId> {
        let slot = stream.0.checked_sub(FIRST_HANDLE).and_then(|slot| self.streams.get(slot));
        slot.copied().flatten().ok_or_else(no_such_stream)
    }

    pub fn set_paused(&mut self, id: QueueId, is_paused: bool) {
        self.queues.entry(id).or_default().is_paused = is_paused;
        self.forget_the_past();
    }

    pub fn len(&self, id: QueueId) -> usize {
        self.queues.get(&id).map_or(0, |queue| queue.work.len())
    }

    /// Queues work. Says whether it races: whether it clashes with work that it doesn't come after.
    pub fn push(&mut self, id: QueueId, work: Work) -> bool {
        let mut end = self.end(id);
        let races = self.queues.iter().any(|(&other, queue)| {
            let mut unordered =
                queue.work.iter().rev().take_while(|it| !end.is_after(other, it.serial));
            unordered.any(|old| old.work.clashes_with(&work))
        });
        self.serial += 1;
        end.include(id, self.serial);
        let queue = self.queues.entry(id).or_default();
        queue.end = end.clone();
        queue.work.push_back(Queued { work, serial: self.serial, end });
        races
    }

    pub fn make_wait(&mut self, id: QueueId, position: &Position) {
        self.queues.entry(id).or_default().end.merge(position);
    }

    pub fn is_in_use(&self, addresses: Span) -> bool {
        let mut queued = self.queues.values().flat_map(|queue| &queue.work);
        queued.any(|queued| queued.work.addresses.overlap(addresses).is_some())
    }

    /// Where an event that is recorded now stands.
    pub fn end(&mut self, id: QueueId) -> Position {
        let end = self.end_of_all(|other| other == id || id.is_blocked_by(other));
        if !end.0.is_empty() {
            self.make_wait(id, &end);
        }
        end
    }

    pub fn end_of_all(&self, is_chosen: impl Fn(QueueId) -> bool) -> Position {
        let mut end = Position::default();
        self.queues.iter().filter(|(id, _)| is_chosen(**id)).for_each(|(_, it)| end.merge(&it.end));
        end
    }

    pub fn has_reached(&self, position: &Position) -> bool {
        self.short_of(position).next().is_none()
    }

    /// Runs the streams as far as `position`, unless one is paused. Says whether they are there.
    pub fn try_run_to(&mut self, position: &Position) -> bool {
        let is_free = !self.short_of(position).any(|queue| queue.is_paused);
        if is_free {
            self.run_to(position);
        }
        is_free
    }

    /// Runs the stream's next few pieces of work, and all that they wait for.
    pub fn advance(&mut self, id: QueueId, pieces: usize) {
        let Some((queue, last)) = self.queues.get(&id).zip(pieces.checked_sub(1)) else { return };
        self.run_to(&queue.work.get(last).map_or(&queue.end, |queued| &queued.end).clone());
    }

    pub fn finish_all(&mut self) {
        self.run_to(&self.end_of_all(|_| true));
    }

    fn run_to(&mut self, position: &Position) {
        for (&id, queue) in &mut self.queues {
            let count = queue.work.partition_point(|queued| position.is_after(id, queued.serial));
            queue.work.drain(..count);
        }
        self.forget_the_past();
    }

    fn short_of(&self, position: &Position) -> impl Iterator<Item = &Queue> {
        position.0.iter().filter_map(|(id, &last)| {
            self.queues.get(id).filter(|it| it.work.front().is_some_and(|next| next.serial <= last))
        })
    }

    /// Keeps positions short, and dead streams from piling up.
    fn forget_the_past(&mut self) {
        let fronts = self.queues.iter().filter_map(|(&id, it)| Some((id, it.work.front()?.serial)));
        let fronts: HashMap<_, _> = fronts.collect();
        self.queues.retain(|_, queue| {
            queue.end.0.retain(|id, last| fronts.get(id).is_some_and(|next| next <= last));
            queue.is_paused || !queue.end.0.is_empty()
        });
    }
}

fn no_such_stream() -> Refusal {
    Refusal::rule(INVALID_HANDLE, "no such stream")
}
