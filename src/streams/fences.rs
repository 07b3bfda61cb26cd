//! Putting things behind fences, and finding the fences that have passed.
//!
//! An event can't always be recorded: the stream may be in a capture, or another thread's default
//! stream, and the driver may refuse. What waits then passes with the stream's next event. The
//! device is never waited for instead, since that would break every capture.

use std::collections::VecDeque;
use std::sync::Arc;

use super::barrier::Barrier;
use super::events::EventSource;
use super::fence::Fence;
use super::key::StreamKey;
use super::owner::StreamOwner;
use super::queue::Queue;
use super::table::StreamTable;
use crate::driver::{Device, Event, Outcome, RawStream, is_taken_by_capture, with_second_try};
use crate::types::StreamId;

struct Waiting<T> {
    queue: Queue<T>,
    /// On a thread's default stream, an event behind all that depends on the stream so far.
    last_event: Option<Event>,
}

/// A `T` that is deferred comes back once, and only after the work that it was put behind.
pub(crate) struct StreamFences<T> {
    pub table: StreamTable,
    /// By stream.
    waiting: Vec<Waiting<T>>,
    /// Behind the work of streams that we don't know, in no order.
    foreign: VecDeque<(Fence, T)>,
    /// If there is one, every fence includes it.
    barrier: Option<Barrier>,
    events: EventSource,
}

impl<T> StreamFences<T> {
    pub fn new(device: Arc<Device>) -> Self {
        let (table, waiting, foreign) = Default::default();
        let events =
            EventSource { device, has_own_capture: false, outside_captures: 0, probe: None };
        Self { table, waiting, foreign, barrier: None, events }
    }

    /// From now on, each fence is behind the work of every known stream.
    pub fn use_barriers(&mut self) {
        self.barrier.get_or_insert_default();
    }

    pub fn set_capture_open(&mut self, is_open: bool) {
        self.events.has_own_capture = is_open;
    }

    /// A capture that gets no memory from us is about to begin, or has ended.
    pub fn count_outside_capture(&mut self, begins: bool) {
        let count = &mut self.events.outside_captures;
        *count = if begins { *count + 1 } else { *count - 1 };
    }

    /// All work has run or never will, and the driver is about to destroy its events and the streams
    /// that were created. Gives all that was waiting.
    pub fn reset(&mut self) -> Vec<T> {
        let mut passed = Vec::from_iter(self.foreign.drain(..).map(|(_, item)| item));
        for id in self.table.ids() {
            let Waiting { queue, last_event } = &mut self.waiting[id.0 as usize];
            passed.extend(queue.take_all());
            *last_event = None;
            if self.table.key(id).is_some_and(|key| !key.is_default()) {
                self.forget_handle(id);
            }
        }
        self.barrier = self.barrier.take().map(|_| Barrier::default());
        self.events.probe = None;
        passed
    }

    /// Adds a user to a stream, which gets a slot if it has none.
    pub fn open(&mut self, key: StreamKey, owner: Option<StreamOwner>) -> StreamId {
        let reusable = |id: StreamId| self.waiting[id.0 as usize].queue.is_empty();
        let id = self.table.open(key, owner, reusable, &self.events.device);
        let new = || Waiting { queue: Queue::new(), last_event: None };
        self.waiting.resize_with(self.table.ids().len(), new);
        id
    }

    /// The slot stays taken until it has no users and its fences have passed.
    pub fn close(&mut self, id: StreamId) {
        // Under barriers, its work may use memory that has no fence yet.
        if self.is_covered(id) {
            let _ = self.close_early(id);
        }
        if self.table.key(id).is_some() {
            if let Some(barrier) = &mut self.barrier {
                let outstanding = self.waiting.iter().filter_map(|it| it.queue.last_fence());
                outstanding.for_each(|fence| barrier.include(fence));
            }
            self.forget_handle(id);
        }
    }

    /// Closes a stream that may still have users, whose work later barriers then cover. Says whether
    /// it could: a capture prevents it.
    pub fn close_early(&mut self, id: StreamId) -> Outcome<bool> {
        let Some(key) = self.table.key(id) else { return Ok(true) };
        let last = with_second_try(|| Event::record(&self.events.device, key.raw))?;
        let Some((barrier, last)) = self.barrier.as_mut().zip(last) else { return Ok(false) };
        barrier.include(last.into());
        barrier.drop_passed();
        self.forget_handle(id);
        Ok(true)
    }

    /// Something has just come to depend on the work of any stream.
    #[inline]
    pub fn invalidate_barrier(&mut self) {
        self.barrier.iter_mut().for_each(Barrier::invalidate);
    }

    /// Something has just come to depend on the stream's work. No other thread can record an event
    /// on a thread's default stream, so this records one for them, or drops the last.
    pub fn note_dependency(&mut self, id: StreamId) {
        self.invalidate_barrier();
        let Some(key) = self.table.key(id).filter(|key| key.is_thread_bound()) else { return };
        let last_event = &mut self.waiting[id.0 as usize].last_event;
        if !key.is_here() {
            *last_event = None;
        } else if last_event.as_mut().is_none_or(|it| it.record_on_own_stream() != Ok(true)) {
            *last_event = self.events.record(None, key.raw).ok().flatten();
        }
    }

    /// Puts `item` behind the stream's work: all that is queued now or, seen from a thread that
    /// can't name the stream, all that was queued at the last [`Self::note_dependency`].
    pub fn defer(&mut self, id: StreamId, item: T) {
        self.waiting[id.0 as usize].queue.push(item);
        self.table.watch(id);
        // A refusal is reported by whoever has to wait for the item.
        let _ = self.record_fence(id);
    }

    /// Puts `item` behind all the work that is queued on the stream now.
    pub fn defer_from_now(&mut self, id: StreamId, item: T) {
        self.note_dependency(id);
        self.defer(id, item);
    }

    /// Puts `item` behind a fence on streams that we don't know.
    pub fn defer_foreign(&mut self, fence: Fence, item: T) {
        self.foreign.push_back((fence, item));
    }

    /// A fence behind as much of what waits for the stream as can be waited for now. It tries every
    /// way to cover it all, and only a capture excuses a failure.
    pub fn final_fence(&mut self, id: StreamId) -> Outcome<Option<Fence>> {
        self.record_fence(id)?;
        if let Some(far) = self.table.key(id).filter(|key| !key.is_here()) {
            self.record_fence_on(id, Some(far.stand_in()))?;
        }
        Ok(self.queue(id).last_fence())
    }

    /// A new barrier. `None` if a capture is in the way.
    pub fn fence_everything(&mut self) -> Outcome<Option<Fence>> {
        self.invalidate_barrier();
        self.barrier()
    }

    /// Counts a miss for this many bytes, and says whether it may record a barrier.
    pub fn is_barrier_paid_for(&mut self, bytes: usize) -> bool {
        self.barrier.as_mut().is_none_or(|it| it.is_paid_for(bytes, self.table.open_count()))
    }

    /// Until this is undone, streams count as busy unless the last barrier still serves.
    pub fn withhold_barriers(&mut self, is_withheld: bool) {
        self.barrier.iter_mut().for_each(|barrier| barrier.is_withheld = is_withheld);
    }

    pub fn foreign_fences(&self) -> impl ExactSizeIterator<Item = Fence> {
        self.foreign.iter().map(|(fence, _)| fence.clone())
    }

    /// What waits for the stream.
    pub fn queue(&self, id: StreamId) -> &Queue<T> {
        &self.waiting[id.0 as usize].queue
    }

    /// What waits for any known stream.
    pub fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.waiting.iter_mut().flat_map(|it| it.queue.items_mut())
    }

    #[cfg(feature = "sim")]
    pub fn foreign_items(&self) -> impl Iterator<Item = &T> {
        self.foreign.iter().map(|(_, item)| item)
    }

    /// Whether the barrier alone is a fence for the stream. Only its own thread can reach a
    /// per-thread stream, and another may have recorded the barrier.
    pub fn is_covered(&self, id: StreamId) -> bool {
        self.barrier.is_some() && !self.table.is_thread_bound(id)
    }

    /// Whether all that has been freed waits for no work but this stream's.
    pub fn is_busy_alone(&self, id: StreamId) -> bool {
        self.barrier.as_ref().is_some_and(|barrier| barrier.is_busy_alone(id))
    }

    /// Whether a wait for the whole device would break a capture that we can know of.
    pub fn sees_a_capture(&self) -> Outcome<bool> {
        let keys = self.table.ids().filter_map(|id| self.table.key_here(id));
        // Out of use, the legacy stream tells of a capture on a blocking one that we don't know.
        let mut raws = keys.map(|key| key.raw).chain([RawStream::LEGACY]);
        raws.try_fold(self.events.is_capture_open(), |seen, raw| {
            Ok(seen || self.events.device.call(|driver| is_taken_by_capture(driver, raw))?)
        })
    }

    /// Adds to `passed` what no longer waits for the stream, oldest first. Says whether the stream
    /// is known to have finished all the work that anything depends on.
    pub fn poll(&mut self, id: StreamId, passed: &mut impl Extend<T>) -> Outcome<bool> {
        let is_idle = self.is_idle(id)?;
        if is_idle {
            passed.extend(self.waiting[id.0 as usize].queue.take_all());
        } else {
            let _ = self.record_fence(id);
            self.poll_recorded(id, passed)?;
        }
        Ok(is_idle)
    }

    /// Like [`Self::poll`], but asks only the fences that there are.
    pub fn poll_recorded(&mut self, id: StreamId, passed: &mut impl Extend<T>) -> Outcome {
        passed.extend(self.waiting[id.0 as usize].queue.take_passed()?);
        Ok(())
    }

    /// Asks at most `count` of the foreign fences, each in its turn.
    pub fn poll_foreign(&mut self, count: usize, passed: &mut impl Extend<T>) -> Outcome {
        for _ in 0..count.min(self.foreign.len()) {
            if self.foreign[0].0.has_passed()? {
                passed.extend(self.foreign.pop_front().map(|(_, item)| item));
            } else {
                self.foreign.rotate_left(1);
            }
        }
        Ok(())
    }

    /// What each fence must include. `None` if a capture is in the way, or it is withheld.
    fn barrier(&mut self) -> Outcome<Option<Fence>> {
        match &mut self.barrier {
            Some(barrier) => barrier.fence(&self.table, &mut self.events),
            None => Ok(Some(Fence::default())),
        }
    }

    /// `cuStreamQuery` would break a capture that another thread has just begun. An event can't.
    fn is_idle(&mut self, id: StreamId) -> Outcome<bool> {
        if !unless_refused(self.barrier())?.map_or(Ok(false), |barrier| barrier.has_passed())? {
            return Ok(false);
        }
        if self.is_covered(id) {
            return Ok(true);
        }
        let Some(key) = self.table.key_here(id) else {
            return self.waiting[id.0 as usize]
                .last_event
                .as_ref()
                .map_or(Ok(false), Event::has_passed);
        };
        self.events.probe = unless_refused(self.events.record_probe(key.raw))?;
        Ok(self.events.probe.as_ref().is_some_and(Event::was_seen_passed))
    }

    /// Puts a fence behind all that waits, if that disturbs no other stream.
    fn record_fence(&mut self, id: StreamId) -> Outcome {
        self.record_fence_on(id, self.table.key_here(id).map(|key| key.raw))
    }

    /// Where the barrier doesn't cover the stream, its own event is a new one on `raw`, or its last.
    fn record_fence_on(&mut self, id: StreamId, raw: Option<RawStream>) -> Outcome {
        if self.queue(id).is_fenced() {
            return Ok(());
        }
        let Some(mut fence) = self.barrier()? else { return Ok(()) };
        if !self.is_covered(id) {
            let own = match raw {
                Some(raw) => with_second_try(|| self.events.record(None, raw))?,
                None => self.waiting[id.0 as usize].last_event.take(),
            };
            let Some(own) = own else { return Ok(()) };
            fence.add(own);
        }
        self.waiting[id.0 as usize].queue.set_fence(fence);
        Ok(())
    }

    fn forget_handle(&mut self, id: StreamId) {
        self.invalidate_barrier();
        self.waiting[id.0 as usize].last_event = None;
        self.table.close(id, &self.events.device);
    }
}

impl<T> Drop for StreamFences<T> {
    fn drop(&mut self) {
        self.table.ids().for_each(|id| self.forget_handle(id));
    }
}

/// A stream that is taken for busy costs only memory.
fn unless_refused<T>(answer: Outcome<Option<T>>) -> Outcome<Option<T>> {
    answer.or_else(|error| if error.is_fatal() { Err(error) } else { Ok(None) })
}
