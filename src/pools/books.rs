//! The three moments of a block's life that the statistics and the history count.

use super::Pools;
use super::blocks::Label;
use crate::interval_map::IntervalId;
use crate::snapshot::Action;
use crate::stats::{Breakdown, Stats};
use crate::streams::StreamId;

/// What the statistics leave out.
#[derive(Default)]
pub(super) struct Books {
    /// By interval, for the active ones.
    requested: Vec<usize>,
    /// The sum of that over the live ones.
    live_requested: usize,
    /// The part of the pinned bytes that is in private pools.
    pub pinned_in_graphs: usize,
}

impl Books {
    #[inline]
    pub fn requested(&self, id: IntervalId) -> usize {
        self.requested[id.0 as usize]
    }
}

impl Pools {
    pub fn stats(&self) -> Stats {
        let stats = &self.backing.stats;
        let (requested, graph_pools) = (self.books.live_requested, self.free_in_graphs());
        let partly_used = stats.inactive_split_bytes.all.current - self.books.pinned_in_graphs;
        let breakdown = Breakdown {
            requested,
            rounding: self.live_bytes() - requested,
            pending: stats.pending_bytes.current,
            partly_used,
            graph_pools,
            cache: self.physical() - stats.active_bytes.all.current - partly_used - graph_pools,
        };
        Stats { breakdown, ..*stats }
    }

    pub fn stats_mut(&mut self) -> &mut Stats {
        &mut self.backing.stats
    }

    /// The interval has just become live.
    #[inline(always)]
    pub(super) fn count_allocation(&mut self, id: IntervalId, bytes: usize, stream: StreamId) {
        let (slot, requested) = (id.0 as usize, &mut self.books.requested);
        if requested.len() <= slot {
            requested.resize(slot + 1, 0);
        }
        requested[slot] = bytes;
        self.books.live_requested += bytes;
        let (class, len) =
            (self.blocks.map().value(id).pool.class(), self.blocks.map().span(id).len());
        let appetite = &mut self.account_mut(stream).appetite;
        appetite.live += len;
        appetite.peak = appetite.peak.max(appetite.live);
        let stats = &mut self.backing.stats;
        stats.allocation.add(class, 1);
        stats.allocated_bytes.add(class, len);
        self.count_activity(id, true);
        if self.backing.history.is_on() {
            self.note(Action::Alloc, id, self.streams.handle(stream));
        }
    }

    /// Its owner has freed the block.
    #[inline(always)]
    pub(super) fn count_free(&mut self, id: IntervalId, stream: StreamId) {
        self.books.live_requested -= self.books.requested(id);
        let (class, len) =
            (self.blocks.map().value(id).pool.class(), self.blocks.map().span(id).len());
        self.account_mut(stream).appetite.live -= len;
        let stats = &mut self.backing.stats;
        stats.allocation.sub(class, 1);
        stats.allocated_bytes.sub(class, len);
        if self.backing.history.is_on() {
            self.note(Action::FreeRequested, id, self.streams.handle(stream));
        }
    }

    /// The block is about to become reusable. `handle` gives that of its stream.
    #[inline(always)]
    pub(super) fn count_completion(&mut self, id: IntervalId, handle: impl Fn(&Self) -> u64) {
        self.count_activity(id, false);
        if self.backing.history.is_on() {
            self.note(Action::FreeCompleted, id, handle(self));
        }
    }

    #[inline(always)]
    fn count_activity(&mut self, id: IntervalId, is_active: bool) {
        let (Label { pool, .. }, span) = (self.blocks.map().value(id), self.blocks.map().span(id));
        let (class, sign) = (pool.class(), if is_active { 1 } else { -1 });
        let pinned = self.blocks.count_pins(id, is_active);
        let stats = &mut self.backing.stats;
        for (gauges, amount) in [
            (&mut stats.active, 1),
            (&mut stats.active_bytes, span.len()),
            (&mut stats.requested_bytes, self.books.requested(id)),
        ] {
            if is_active { gauges.add(class, amount) } else { gauges.sub(class, amount) }
        }
        stats.inactive_split.change(class, sign * pinned.stretches);
        stats.inactive_split_bytes.change(class, sign * pinned.bytes);
        if pool.is_private() {
            let (books, graphs) = (&mut self.books, &mut self.graphs);
            books.pinned_in_graphs =
                books.pinned_in_graphs.wrapping_add_signed(sign * pinned.bytes);
            graphs.taken = graphs.taken.wrapping_add_signed(sign * span.len() as isize);
        }
    }

    #[cold]
    fn note(&mut self, action: Action, id: IntervalId, stream: u64) {
        let address = self.blocks.map().span(id).start.0;
        self.backing.history.note(action, address, self.books.requested(id), stream);
    }
}
