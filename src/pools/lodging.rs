//! Keeping middling blocks that live long from pinning large chunks.
//!
//! One that is put just above a larger block is left alone in its chunk when that is freed. In the
//! small pool it pins next to nothing, and costs more driver calls. So it lodges there only in a job
//! that has had a chunk's worth of middling blocks, and in which they are few and seldom freed.

use super::labels::{Pool, SMALL_REQUEST, State};
use super::policy::USUAL_CHUNK;
use super::{Pools, Request};
use crate::backend::Backend;

/// "Few" and "seldom" mean at most one byte in this many.
const RARITY: u64 = 8;

/// Bytes since the last trim.
#[derive(Default)]
pub(super) struct Habits {
    allocated: u64,
    middling: u64,
    middling_freed: u64,
    /// The verdict of the last slow path.
    has_survivors: bool,
}

#[inline(always)]
fn is_middling(len: usize) -> bool {
    (SMALL_REQUEST + 1..=USUAL_CHUNK).contains(&len)
}

impl Habits {
    #[inline(always)]
    pub fn note(&mut self, len: usize, is_live: bool) {
        let add = |sum: &mut u64, len| *sum = sum.wrapping_add(len as u64);
        let middling = if is_middling(len) { len } else { 0 };
        if is_live {
            add(&mut self.allocated, len);
            add(&mut self.middling, middling);
        } else {
            add(&mut self.middling_freed, middling);
        }
    }
}

impl Pools {
    pub(super) fn review_habits(&mut self) {
        let Habits { allocated, middling, middling_freed, .. } = self.habits;
        self.habits.has_survivors = self.backing.kind.backend() == Backend::Vmm
            && (USUAL_CHUNK as u64..=allocated / RARITY).contains(&middling)
            && middling_freed <= middling / RARITY;
    }

    #[inline(always)]
    pub(super) fn is_lodger(&self, request: Request) -> bool {
        self.habits.has_survivors && is_middling(request.len()) && self.would_be_exposed(request)
    }

    /// Whether the request would go on top of a much larger block, with no memory above it.
    #[cold]
    fn would_be_exposed(&self, request: Request) -> bool {
        let (map, len) = (self.blocks.map(), request.len());
        let is_exposed = |id| {
            let above = map.above(id).map(|above| map.value(above).state);
            above.is_none_or(|state| matches!(state, State::Hole | State::Vacated))
                && map.below(id).is_some_and(|below| map.span(below).len() >= 2 * len)
        };
        request.pool() == Pool::LARGE
            && self
                .blocks
                .best_fit(Pool::LARGE, request.stream, len)
                .is_none_or(|fit| is_exposed(fit.entry.id))
    }
}
