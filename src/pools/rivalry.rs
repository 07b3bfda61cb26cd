//! How streams share the idle memory.
//!
//! What a busy stream takes from the idle blocks, it frees into a cache that the others can't reach.
//! If it always took the best fit, they would have to grow. So a stream with a rival is held to the
//! rule that holds the whole allocator: past its own peak, it moves what it has before it takes more.

use super::labels::Pool;
use super::{Grant, Pools, Request};
use crate::size_index::Entry;
use crate::streams::StreamId;

/// Collecting takes a few driver calls, which this many allocations hardly notice. Without a pause,
/// threads would also take each other's caches away for ever.
const ALLOCATIONS_BETWEEN_TAKEOVERS: usize = 128;

/// A stream's use of memory.
#[derive(Default)]
pub(super) struct Appetite {
    pub live: usize,
    /// Since the last trim.
    pub peak: usize,
    /// Whether another stream has drawn while this one had a cache, since it was last found idle.
    pub has_rival: bool,
}

/// To draw is to take a large idle block, or to take the slow path.
#[derive(Default)]
pub(super) struct Draws {
    last_stream: StreamId,
    /// Since the last takeover.
    pub allocations: usize,
}

impl Pools {
    /// Whether the stream can take an idle block with no second thought.
    #[inline]
    pub(super) fn is_unrivalled(&self, stream: StreamId) -> bool {
        self.draws.last_stream == stream && !self.account(stream).appetite.has_rival
    }

    /// The fast path for any other stream, where the best fit is an idle block of the large pool.
    #[cold]
    pub(super) fn allocate_among_rivals(&mut self, request: Request) -> Option<Grant> {
        self.take_over(request.stream);
        self.note_draw(request.stream);
        if self.must_be_thrifty(request) {
            self.allocate_from_cache(request)
        } else {
            self.allocate_from(request.pool(), request)
        }
    }

    pub(super) fn allocate_from_cache(&mut self, request: Request) -> Option<Grant> {
        let best = self.blocks.best_cached_fit(request.pool(), request.stream, request.len())?;
        self.allocate_at(best, request.pool(), request)
    }

    pub(super) fn note_draw(&mut self, stream: StreamId) {
        let previous = std::mem::replace(&mut self.draws.last_stream, stream);
        if previous != stream && self.has_cache(stream) {
            self.account_mut(stream).appetite.has_rival = true;
        }
    }

    /// Whether the request must make do with its stream's cache, as far as that goes.
    pub(super) fn must_be_thrifty(&self, request: Request) -> bool {
        let Appetite { live, peak, has_rival } = self.account(request.stream).appetite;
        let cached = self.blocks.cached(Pool::LARGE, request.stream).bytes();
        has_rival
            && request.pool() == Pool::LARGE
            && cached > 0
            && live + cached + request.len() > self.policy.stream_budget(peak)
    }

    /// Where all streams are fenced together, a stream's own work would keep the others' caches
    /// from it. It is given those that wait for nothing else, as far as it needs them.
    pub(super) fn inherit(&mut self, request: Request) {
        let (heir, pool) = (request.stream, Pool::LARGE);
        if request.pool() != pool || !self.streams.is_busy_alone(heir) {
            return;
        }
        let mut at_hand = self.blocks.cached(pool, heir).bytes() + self.blocks.idle(pool).bytes();
        let is_needed = |block: &Entry| {
            at_hand += block.len;
            at_hand - block.len < request.len()
        };
        let others = self.streams.ids().filter(|&it| it != heir && self.streams.is_covered(it));
        let caches = others.flat_map(|other| self.blocks.cached(pool, other).at_least(0).rev());
        // Each merges only with the heir's blocks, so the ids of the rest stay valid.
        for block in caches.take_while(is_needed).collect::<Vec<_>>() {
            let state = self.spare_state(request);
            self.blocks.set_state(block.id, state);
        }
    }

    /// A stream that takes over from another first collects the caches, so that it starts from
    /// whole blocks and not from the scraps between them.
    fn take_over(&mut self, stream: StreamId) {
        let Draws { last_stream, allocations } = self.draws;
        // Collecting closes the streams that have no user, and this one is about to be served.
        if last_stream != stream
            && self.streams.users(stream) > 0
            && !self.is_growing
            && self.has_cache(last_stream)
            && allocations >= ALLOCATIONS_BETWEEN_TAKEOVERS
        {
            self.draws.allocations = 0;
            // What the driver won't say now, the slow path asks again.
            let _ = self.collect_all(None);
        }
    }
}
