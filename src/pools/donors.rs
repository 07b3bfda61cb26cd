//! Finding the chunks that a request may take from elsewhere.

use super::Pools;
use super::labels::{Pool, PoolId, State};
use super::site::Site;
use crate::driver::ChunkFlags;
use crate::interval_map::IntervalId;
use crate::streams::StreamId;
use crate::units::Span;

/// Whole chunks are sought around the largest free blocks of each index: this many, and one more for
/// each granule that is missing. A bound keeps the search from growing with the heap, and a shortage
/// releases the rest once they are idle.
const MOST_LEADS: usize = 256;

/// A chunk with no live block in it, and no work on it but the requesting stream's.
#[derive(Clone, Copy)]
pub(super) struct Donor {
    pub near: IntervalId,
    pub span: Span,
    pub pool: Pool,
    pub sort: Sort,
}

/// All that a plan needs to know of a donor.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sort {
    pub len: usize,
    /// Whether the requesting stream's queued work may still use it.
    pub is_busy: bool,
    /// Whether it is in another private pool than the request's, or only one of them is in one.
    pub is_foreign: bool,
    /// A chunk with flags never leaves its pool, and none without them enters such a pool.
    pub can_move: bool,
}

/// Free blocks side by side, all of which one stream may use.
struct Stretch {
    near: IntervalId,
    span: Span,
    /// Whether there is no memory next to it, below and above.
    is_open: [bool; 2],
}

impl Stretch {
    /// Lowest first. Each hole makes two more edges for memory to be stranded at, so the best
    /// donors close a hole, the next best widen one, and the rest open as few as they can.
    fn rank(&self) -> (u8, usize) {
        match self.is_open {
            [true, true] => (0, self.span.len()),
            [true, false] | [false, true] => (1, self.span.len()),
            [false, false] => (2, usize::MAX - self.span.len()),
        }
    }
}

impl Pools {
    /// The donors outside `site`, best first: idle ones, and those in the cache of `stream`.
    pub(super) fn donors(
        &self,
        site: Site,
        taker: PoolId,
        stream: Option<StreamId>,
        stream_is_idle: bool,
        granule: usize,
    ) -> Vec<Donor> {
        let mut stretches =
            self.free_stretches(stream, granule, MOST_LEADS + site.missing / granule);
        stretches.sort_by_key(Stretch::rank);
        let (mut donors, flags) = (Vec::new(), self.private.flags(taker));
        for Stretch { near, span, is_open } in stretches {
            let (first, pool) = (donors.len(), self.blocks.map().value(near).pool);
            let is_foreign = pool.id().number() != taker.number();
            let chunks = self.backing.units_in(span);
            donors.extend(chunks.filter(|chunk| chunk.overlap(site.span).is_none()).map(|span| {
                let mut parts = self.blocks.covering(near, span);
                let is_cached = |id| self.blocks.map().value(id).state != State::Idle;
                let is_busy = !stream_is_idle && parts.any(is_cached);
                let can_move = self.backing.flags_of(span) == Some(flags)
                    && (!is_foreign || flags == ChunkFlags::default());
                Donor {
                    near,
                    span,
                    pool,
                    sort: Sort { len: span.len(), is_busy, is_foreign, can_move },
                }
            }));
            // From the open end, or else from the top, where best fit comes last.
            if is_open != [true, false] {
                donors[first..].reverse();
            }
        }
        donors
    }

    /// The stretches that may hold a whole chunk, lowest first.
    fn free_stretches(
        &self,
        stream: Option<StreamId>,
        granule: usize,
        most: usize,
    ) -> Vec<Stretch> {
        let mut leads = Vec::new();
        for pool in self.private.giving() {
            let idle = self.blocks.idle(pool);
            if let Some(stream) = stream {
                // Blocks that differ in their fences don't merge, so a chunk may be in many
                // pieces. One of those is then a cached one.
                let may_be_in_pieces = !idle.is_empty() || self.streams.is_awaited(stream);
                let least = if may_be_in_pieces { 0 } else { granule };
                leads.extend(self.blocks.cached(pool, stream).at_least(least).rev().take(most));
            }
            leads.extend(idle.at_least(granule).rev().take(most));
        }
        leads.sort_unstable_by_key(|lead| lead.start);

        let map = self.blocks.map();
        let lacks_memory = |id: Option<IntervalId>| {
            id.is_none_or(|id| matches!(map.value(id).state, State::Hole | State::Vacated))
        };
        let mut stretches: Vec<Stretch> = Vec::new();
        for lead in leads {
            if stretches.last().is_none_or(|last| last.span.end <= lead.start) {
                let run = self.blocks.run_around(lead.id, usize::MAX, |it| it.is_free_for(stream));
                let is_open = [map.below(run.lowest), map.above(run.highest)].map(lacks_memory);
                stretches.push(Stretch { near: lead.id, span: run.span, is_open });
            }
        }
        stretches
    }
}
