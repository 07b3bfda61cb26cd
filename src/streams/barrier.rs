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
use crate::units::MIB;

/// A barrier takes calls for each stream. Up to this many, every miss may record one.
const FEW_STREAMS: usize = 32;
/// Each further stream must be paid for, by a part of a miss or by growth that takes as long.
const STREAMS_FOR_A_MISS: usize = 16;
const BYTES_FOR_A_STREAM: usize = MIB;

/// Each fence that it gives is behind all the work that its earlier ones were.
#[derive(Default)]
pub(super) struct Barrier {
    /// Serves again until something new depends on the streams' work.
    latest: Option<Recording>,
    /// Behind the last work of the streams that have been closed.
    closed: Fence,
    /// The streams that have been paid for since the last recording.
    credit: usize,
    /// While set, no new one is recorded.
    pub is_withheld: bool,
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

    /// Counts a miss for `bytes`, and says whether a barrier on this many streams is now worth its cost.
    pub fn is_paid_for(&mut self, bytes: usize, streams: usize) -> bool {
        self.credit = self.credit.saturating_add(STREAMS_FOR_A_MISS + bytes / BYTES_FOR_A_STREAM);
        self.credit >= streams.saturating_sub(FEW_STREAMS)
    }

    /// `None` if a capture is in the way, or it is withheld.
    pub fn fence(
        &mut self,
        table: &StreamTable,
        events: &mut EventSource,
    ) -> Outcome<Option<Fence>> {
        // Recording nothing during a capture also keeps us clear of its end, which isn't ours.
        if self.latest.is_none() && !events.is_capture_open() && !self.is_withheld {
            self.latest = with_second_try(|| self.record(table, events))?;
            self.credit = 0;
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
