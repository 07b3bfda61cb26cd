//! Putting things behind fences, and finding the fences that have passed.
//!
//! An event can't always be recorded: the stream may be in a capture, or another thread's default
//! stream, and the driver may refuse. What waits then passes with the stream's next event. The
//! device is never waited for instead, since that would break every capture.

use super::{Fence, StreamId, Streams};
use crate::driver::{Event, Outcome, RawStream, is_taken_by_capture, with_second_try};

impl<T> Streams<T> {
    /// Puts `cargo` behind the stream's work: all that is queued now or, seen from a thread that
    /// can't name the stream, all that was queued when it was last [marked](Self::mark).
    pub fn fence(&mut self, id: StreamId, cargo: T) {
        self.slot_mut(id).queue.push(cargo);
        // A refusal is reported by whoever has to wait for the cargo.
        let _ = self.seal(id);
    }

    /// Puts `cargo` behind a fence on streams that we don't know.
    pub fn fence_at(&mut self, fence: Fence, cargo: T) {
        self.loose.push_back((fence, cargo));
    }

    /// Something has just come to depend on the stream's work. No other thread can record an event
    /// on a thread's default stream, so this records one for them, or voids the last.
    pub fn mark(&mut self, id: StreamId) {
        self.void_barrier();
        let Some(key) = self.key(id).filter(|key| key.is_thread_bound()) else { return };
        let old = self.slot_mut(id).mark.take();
        if key.is_here() {
            self.slot_mut(id).mark = self.record(old, key.raw).ok().flatten();
        }
    }

    /// Tries every way to put an event behind all that waits. Only a capture excuses a failure.
    pub fn seal_by_all_means(&mut self, id: StreamId) -> Outcome {
        self.seal(id)?;
        let far = self.key(id).filter(|key| !key.is_here());
        far.map_or(Ok(()), |key| self.seal_on(id, key.stand_in()))
    }

    /// A fence behind as much of what waits as can be waited for now.
    pub fn last_fence(&self, id: StreamId) -> Option<Fence> {
        self.slot(id).queue.last_fence()
    }

    pub fn loose_fences(&self) -> impl ExactSizeIterator<Item = Fence> {
        self.loose.iter().map(|(fence, _)| fence.clone())
    }

    pub fn sees_a_capture(&self) -> Outcome<bool> {
        let keys = self.ids().filter_map(|id| self.key(id)).filter(|key| key.is_here());
        // Out of use, the legacy stream tells of a capture on a blocking one that we don't know.
        let mut raws = keys.map(|key| key.raw).chain([RawStream::LEGACY]);
        raws.try_fold(self.is_capture_open, |seen, raw| {
            Ok(seen || self.device.call(|driver| is_taken_by_capture(driver, raw))?)
        })
    }

    pub fn is_awaited(&self, id: StreamId) -> bool {
        !self.slot(id).queue.is_empty()
    }

    /// Whether an event is behind all that waits for the stream.
    pub fn is_sealed(&self, id: StreamId) -> bool {
        self.slot(id).queue.is_sealed()
    }

    /// Adds to `passed` what no longer waits for the stream, oldest first. Says whether the stream
    /// is known to have finished all the work that anything depends on.
    pub fn poll(&mut self, id: StreamId, passed: &mut impl Extend<T>) -> Outcome<bool> {
        let is_idle = self.is_idle(id)?;
        if is_idle {
            passed.extend(self.slot_mut(id).queue.take_all());
        } else {
            let _ = self.seal(id);
            self.poll_fences(id, passed)?;
        }
        Ok(is_idle)
    }

    /// Like [`Self::poll`], but asks only the fences that there are.
    pub fn poll_fences(&mut self, id: StreamId, passed: &mut impl Extend<T>) -> Outcome {
        passed.extend(self.slot_mut(id).queue.take_passed()?);
        Ok(())
    }

    /// Asks at most `count` of the loose fences, each in its turn.
    pub fn poll_loose(&mut self, count: usize, passed: &mut impl Extend<T>) -> Outcome {
        for _ in 0..count.min(self.loose.len()) {
            if self.loose[0].0.has_passed()? {
                passed.extend(self.loose.pop_front().map(|(_, cargo)| cargo));
            } else {
                self.loose.rotate_left(1);
            }
        }
        Ok(())
    }

    pub fn cargo(&self, id: StreamId) -> impl Iterator<Item = &T> {
        self.slot(id).queue.cargo()
    }

    #[cfg(feature = "sim")]
    pub fn loose_cargo(&self) -> impl Iterator<Item = &T> {
        self.loose.iter().map(|(_, cargo)| cargo)
    }

    fn is_idle(&mut self, id: StreamId) -> Outcome<bool> {
        let barrier = unless_refused(self.barrier())?;
        if !barrier.map_or(Ok(false), |barrier| barrier.has_passed())? {
            return Ok(false);
        }
        if self.is_covered(id) { Ok(true) } else { self.is_idle_itself(id) }
    }

    /// `cuStreamQuery` would break a capture that another thread has just begun. An event can't.
    fn is_idle_itself(&mut self, id: StreamId) -> Outcome<bool> {
        let Some(key) = self.key(id) else { return Ok(false) };
        if !key.is_here() {
            return self.slot(id).mark.as_ref().map_or(Ok(false), Event::has_passed);
        }
        let probe = self.probe.take();
        self.probe = unless_refused(self.record(probe, key.raw))?;
        Ok(self.probe.as_ref().is_some_and(Event::was_seen_passed))
    }

    /// Puts a fence behind all that waits, if that disturbs no other stream.
    fn seal(&mut self, id: StreamId) -> Outcome {
        match self.key(id).filter(|key| key.is_here()) {
            Some(key) => self.seal_on(id, key.raw),
            None => self.seal_with(id, |this| Ok(this.slot_mut(id).mark.take())),
        }
    }

    fn seal_on(&mut self, id: StreamId, raw: RawStream) -> Outcome {
        self.seal_with(id, |this| with_second_try(|| this.record(None, raw)))
    }

    /// `own_event` is for the stream itself, where the barrier doesn't cover it.
    fn seal_with(
        &mut self,
        id: StreamId,
        own_event: impl FnOnce(&mut Self) -> Outcome<Option<Event>>,
    ) -> Outcome {
        if self.is_sealed(id) {
            return Ok(());
        }
        let Some(mut fence) = self.barrier()? else { return Ok(()) };
        if !self.is_covered(id) {
            let Some(event) = own_event(self)? else { return Ok(()) };
            fence.add(event);
        }
        self.slot_mut(id).queue.seal(fence);
        Ok(())
    }

    /// `None` if a capture is in the way.
    pub(super) fn record(&self, spare: Option<Event>, raw: RawStream) -> Outcome<Option<Event>> {
        if raw == RawStream::LEGACY && self.is_capture_open {
            return Ok(None);
        }
        spare.map_or_else(|| Event::record(&self.device, raw), |event| event.record_again(raw))
    }
}

/// A stream that is taken for busy costs only memory.
fn unless_refused<T>(answer: Outcome<Option<T>>) -> Outcome<Option<T>> {
    answer.or_else(|error| if error.is_fatal() { Err(error) } else { Ok(None) })
}
