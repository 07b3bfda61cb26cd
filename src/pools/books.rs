//! The moments of a block's life, and of a chunk's, that the statistics and the history count.

use super::Pools;
use super::blocks::{Label, Pool, PoolNumber, State};
use crate::interval_map::IntervalId;
use crate::snapshot::Action;
use crate::stats::{Breakdown, Gauge, PoolStats, Stats};
use crate::streams::StreamId;

/// What the statistics leave out.
#[derive(Default)]
pub(super) struct Books {
    /// By interval, for the active ones.
    requested: Vec<usize>,
    /// The sum of that over the live ones.
    live_requested: usize,
    /// The parts of the active bytes and of the pinned ones that are in memory that is kept.
    active_in_kept: usize,
    pinned_in_kept: usize,
}

impl Books {
    #[inline]
    pub fn requested(&self, id: IntervalId) -> usize {
        self.requested[id.0 as usize]
    }

    fn count_in_kept(&mut self, active: isize, pinned: isize) {
        self.active_in_kept = self.active_in_kept.wrapping_add_signed(active);
        self.pinned_in_kept = self.pinned_in_kept.wrapping_add_signed(pinned);
    }
}

impl Pools {
    pub fn stats(&self) -> Stats {
        let stats = &self.backing.stats;
        let (requested, kept) = (self.books.live_requested, self.free_but_kept());
        let partly_used = stats.inactive_split_bytes.all.current - self.books.pinned_in_kept;
        let breakdown = Breakdown {
            requested,
            rounding: self.live_bytes() - requested,
            pending: stats.pending_bytes.current,
            partly_used,
            kept,
            cache: self.physical() - stats.active_bytes.all.current - partly_used - kept,
        };
        Stats { breakdown, ..*stats }
    }

    pub fn stats_mut(&mut self) -> &mut Stats {
        &mut self.backing.stats
    }

    pub fn pool_stats_mut(&mut self, number: PoolNumber) -> &mut PoolStats {
        &mut self.private[number].stats
    }

    pub fn pool_gauges_mut(&mut self) -> impl Iterator<Item = &mut Gauge> {
        self.private.all_mut().flat_map(|pool| pool.stats.each_mut()).map(|(_, gauge)| gauge)
    }

    pub(super) fn free_but_kept(&self) -> usize {
        self.backing.stats.kept_bytes.current - self.books.active_in_kept
    }

    /// The interval has just become live.
    #[inline(always)]
    pub(super) fn count_allocation(&mut self, id: IntervalId, bytes: usize, stream: StreamId) {
        let (slot, requested) = (id.0 as usize, &mut self.books.requested);
        if requested.len() <= slot {
            requested.resize(slot + 1, 0);
        }
        requested[slot] = bytes;
        self.count_life(id, stream, true);
        self.count_activity(id, true, [false; 2]);
        if self.backing.history.is_on() {
            self.note(Action::Alloc, id, self.streams.handle(stream));
        }
    }

    /// Its owner has freed the block, which is awake.
    #[inline(always)]
    pub(super) fn count_free(&mut self, id: IntervalId, stream: StreamId) {
        self.count_life(id, stream, false);
        if self.backing.history.is_on() {
            self.note(Action::FreeRequested, id, self.streams.handle(stream));
        }
    }

    /// The block is about to become reusable. `handle` gives that of its stream.
    #[inline(always)]
    pub(super) fn count_completion(&mut self, id: IntervalId, handle: impl Fn(&Self) -> u64) {
        self.count_activity(id, false, [false; 2]);
        if self.backing.history.is_on() {
            self.note(Action::FreeCompleted, id, handle(self));
        }
    }

    /// An active block falls asleep, which counts as its free, or wakes, which counts as its
    /// allocation. The blocks of a chain must take their turns from the lowest up.
    pub(super) fn count_sleep(&mut self, id: IntervalId, wakes: bool) {
        let (len, sign) = (self.blocks.map().span(id).len() as isize, if wakes { 1 } else { -1 });
        self.count_sleeping_bytes(id, -sign);
        self.count_activity(id, wakes, [!wakes, wakes]);
        let (handle, is_live) = match self.blocks.map().value(id).state {
            State::Live(owner) | State::Tied(owner) => {
                self.count_life(id, owner, wakes);
                (self.streams.handle(owner), true)
            }
            _ => {
                self.backing.stats.pending_bytes.change(sign * len);
                (self.ties.get(&id).map_or(0, |ties| ties.home), false)
            }
        };
        let actions = [
            (Action::Alloc, wakes),
            (Action::FreeRequested, wakes != is_live),
            (Action::FreeCompleted, !wakes),
        ];
        for (action, _) in actions.into_iter().filter(|&(_, happens)| happens) {
            self.note(action, id, handle);
        }
    }

    pub(super) fn count_sleeping_bytes(&mut self, id: IntervalId, sign: isize) {
        let (Label { pool, .. }, span) = (self.blocks.map().value(id), self.blocks.map().span(id));
        self.backing.stats.sleeping_bytes.change(sign * span.len() as isize);
        self.private[pool.id().number()].stats.sleeping_bytes.change(sign * span.len() as isize);
    }

    /// The pool has gained memory, or lost some.
    pub(super) fn count_held(&mut self, pool: Pool, bytes: isize) {
        if pool.is_private() {
            self.private[pool.id().number()].stats.reserved_bytes.change(bytes);
        }
        if self.private.is_kept(pool) {
            self.backing.stats.kept_bytes.change(bytes);
        }
    }

    /// A whole chain comes to be kept in place, stops being so or, with 0, neither.
    pub(super) fn count_kept(&mut self, lowest: IntervalId, sign: isize) {
        let (map, chain) = (self.blocks.map(), self.blocks.chain_of(lowest));
        let units = || self.backing.units_in(chain.span);
        let is_awake = !self.private.is_asleep(map.value(lowest).pool);
        let active =
            self.blocks.chain(lowest).filter(|&id| is_awake && map.value(id).state.is_taken());
        let sums: [usize; 3] = [
            units().map(|unit| unit.len()).sum(),
            active.map(|id| map.span(id).len()).sum(),
            units().map(|unit| chain.pinned_in(unit)).sum(),
        ];
        let [held, active, pinned] = sums.map(|bytes| sign * bytes as isize);
        self.backing.stats.kept_bytes.change(held);
        self.books.count_in_kept(active, pinned);
    }

    #[inline(always)]
    fn count_life(&mut self, id: IntervalId, stream: StreamId, is_live: bool) {
        let (Label { pool, .. }, len) =
            (self.blocks.map().value(id), self.blocks.map().span(id).len());
        let (class, requested) = (pool.class(), self.books.requested(id));
        let (appetite, stats) =
            (&mut self.accounts[stream.0 as usize].appetite, &mut self.backing.stats);
        if is_live {
            self.books.live_requested += requested;
            appetite.live += len;
            appetite.peak = appetite.peak.max(appetite.live);
            stats.allocation.add(class, 1);
            stats.allocated_bytes.add(class, len);
        } else {
            self.books.live_requested -= requested;
            appetite.live -= len;
            stats.allocation.sub(class, 1);
            stats.allocated_bytes.sub(class, len);
        }
        if pool.is_private() {
            self.count_private_life(pool, len, if is_live { 1 } else { -1 });
        }
    }

    #[inline(always)]
    fn count_activity(&mut self, id: IntervalId, is_active: bool, is_uncounted: [bool; 2]) {
        let (Label { pool, .. }, span) = (self.blocks.map().value(id), self.blocks.map().span(id));
        let (class, sign) = (pool.class(), if is_active { 1 } else { -1 });
        let pinned = self.blocks.count_pins(id, is_active, is_uncounted);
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
            self.count_private_activity(id, pinned.bytes, sign);
        }
    }

    #[cold]
    fn count_private_life(&mut self, pool: Pool, len: usize, sign: isize) {
        let stats = &mut self.private[pool.id().number()].stats;
        stats.allocation.change(sign);
        stats.allocated_bytes.change(sign * len as isize);
    }

    #[cold]
    fn count_private_activity(&mut self, id: IntervalId, pinned: isize, sign: isize) {
        let (Label { pool, .. }, span) = (self.blocks.map().value(id), self.blocks.map().span(id));
        let requested = sign * self.books.requested(id) as isize;
        self.private[pool.id().number()].stats.requested_bytes.change(requested);
        if self.private.is_kept(pool) {
            self.books.count_in_kept(sign * span.len() as isize, sign * pinned);
        }
    }

    #[cold]
    fn note(&mut self, action: Action, id: IntervalId, stream: u64) {
        let address = self.blocks.map().span(id).start.0;
        self.backing.history.note(action, address, self.books.requested(id), stream);
    }
}
