//! Fences behind every stream at once.
//!
//! Under PyTorch's and CuPy's allocators, memory leaves its stream only through `cudaFree`, which
//! waits for the device. Their programs rely on that, and use blocks on streams that they never
//! record. For them, each fence covers all the streams that we know.

use super::events::EventSource;
use super::fence::Fence;
use super::table::StreamTable;
use crate::driver::{Outcome, with_second_try};
use crate::types::StreamId;

/// Each fence that it gives is behind all the work that its earlier ones were.
#[derive(Default)]
pub(super) struct Barrier {
    /// Serves again until something new depends on the streams' work.
    latest: Option<Recording>,
    /// Behind the last work of the streams that have been closed.
    closed: Fence,
}

struct Recording {
    fence: Fence,
    /// The only stream that was busy, if there was just one.
    busy_alone: Option<StreamId>,
}

impl Barrier {
    #[inline]
    pub fn invalidate(&mut self) {
        self.latest = None;
    }

    /// `None` if a capture is in the way.
    pub fn fence(
        &mut self,
        table: &StreamTable,
        events: &mut EventSource,
    ) -> Outcome<Option<Fence>> {
        // Recording nothing during a capture also keeps us clear of its end, which isn't ours.
        if self.latest.is_none() && !events.is_capture_open {
            self.latest = with_second_try(|| self.record(table, events))?;
        }
        Ok(self.latest.as_ref().map(|latest| latest.fence.clone()))
    }

    pub fn is_busy_alone(&self, id: StreamId) -> bool {
        self.latest.as_ref().is_some_and(|latest| latest.busy_alone == Some(id))
    }

    /// Makes a fence part of all later ones, which will not reach a stream that is closing.
    pub fn include(&mut self, fence: Fence) {
        self.closed.merge(fence);
    }

    pub fn drop_passed(&mut self) {
        self.closed.drop_passed();
    }

    fn record(
        &mut self,
        table: &StreamTable,
        events: &mut EventSource,
    ) -> Outcome<Option<Recording>> {
        self.drop_passed();
        let (mut fence, mut busy_alone) = (self.closed.clone(), None);
        for id in table.ids() {
            let Some(key) = table.key_here(id) else { continue };
            match events.record_probe(key.raw)? {
                None => return Ok(None),
                Some(event) if event.was_seen_passed() => events.probe = Some(event),
                Some(event) => {
                    busy_alone = fence.is_empty().then_some(id);
                    fence.add(event);
                }
            }
        }
        Ok(Some(Recording { fence, busy_alone }))
    }
}
