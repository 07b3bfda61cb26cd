//! Fences behind every stream at once.
//!
//! Under PyTorch's and CuPy's allocators, memory leaves its stream only through `cudaFree`, which
//! waits for the device. Their programs rely on that, and use blocks on streams that they never
//! record. For them, each fence covers all the streams that we know.

use super::{Fence, StreamId, Streams};
use crate::driver::{Event, Outcome, with_second_try};

#[derive(Default)]
pub(super) struct Barrier {
    is_on: bool,
    /// Serves again until something new depends on the streams' work.
    latest: Option<Recording>,
    /// Behind the last work of the streams that have been closed.
    farewells: Fence,
}

struct Recording {
    fence: Fence,
    /// The only stream that was busy, if there was just one.
    busy_alone: Option<StreamId>,
}

impl<T> Streams<T> {
    pub fn fence_all_streams(&mut self) {
        self.barrier.is_on = true;
    }

    /// Whether the barrier alone is a fence for the stream. Only its own thread can reach a
    /// per-thread stream, and another may have recorded the barrier.
    pub fn is_covered(&self, id: StreamId) -> bool {
        self.barrier.is_on && self.key(id).is_none_or(|key| !key.is_thread_bound())
    }

    /// Something has just come to depend on the streams' work, or a stream has gone.
    #[inline]
    pub fn void_barrier(&mut self) {
        self.barrier.latest = None;
    }

    /// What each fence must include: nothing, unless all streams are fenced. `None` if a capture
    /// is in the way.
    pub fn barrier(&mut self) -> Outcome<Option<Fence>> {
        if !self.barrier.is_on {
            return Ok(Some(Fence::default()));
        }
        // Recording nothing during a capture also keeps us clear of its end, which isn't ours.
        if self.barrier.latest.is_none() && !self.is_capture_open {
            self.barrier.latest = with_second_try(|| self.record_everywhere())?;
        }
        Ok(self.barrier.latest.as_ref().map(|latest| latest.fence.clone()))
    }

    /// Whether all that has been freed waits for no work but this stream's.
    pub fn is_busy_alone(&self, id: StreamId) -> bool {
        self.barrier.latest.as_ref().is_some_and(|latest| latest.busy_alone == Some(id))
    }

    /// Closes a stream that may still have users. Says whether it could: a capture prevents it.
    pub fn retire(&mut self, id: StreamId) -> Outcome<bool> {
        let Some(key) = self.key(id) else { return Ok(true) };
        let Some(farewell) = with_second_try(|| Event::record(&self.device, key.raw))? else {
            return Ok(false);
        };
        self.barrier.farewells.add(farewell);
        self.barrier.farewells.drop_passed();
        self.forget_handle(id);
        Ok(true)
    }

    /// Later barriers must vouch for earlier ones, and will not reach a stream that is closing. So
    /// the fences that are outstanding become part of them.
    pub(super) fn keep_outstanding_fences(&mut self) {
        if self.barrier.is_on {
            let fences: Vec<_> = self.ids().filter_map(|id| self.last_fence(id)).collect();
            fences.into_iter().for_each(|fence| self.barrier.farewells.merge(fence));
        }
    }

    fn record_everywhere(&mut self) -> Outcome<Option<Recording>> {
        self.barrier.farewells.drop_passed();
        let (mut fence, mut busy_alone) = (self.barrier.farewells.clone(), None);
        for id in self.ids() {
            let Some(key) = self.key(id).filter(|key| key.is_here()) else { continue };
            let probe = self.probe.take();
            match self.record(probe, key.raw)? {
                None => return Ok(None),
                Some(event) if event.was_seen_passed() => self.probe = Some(event),
                Some(event) => {
                    busy_alone = fence.is_empty().then_some(id);
                    fence.add(event);
                }
            }
        }
        Ok(Some(Recording { fence, busy_alone }))
    }
}
