//! The moments of a block's life, and of a chunk's, that the statistics and the history count.

use super::Pools;
use super::blocks::View;
use super::labels::{Label, Pool, PoolNumber, State};
use crate::interval_map::IntervalId;
use crate::snapshot::Action;
use crate::stats::{Breakdown, Gauge, Meter, PoolStats, Stats, Tally};
use crate::streams::StreamId;

/// What the backing's statistics leave out.
#[derive(Default)]
pub(super) struct Books {
    pub tally: Tally,
    /// By interval, for the active ones.
    requested: Vec<usize>,
    /// The sum of that over the live ones.
    live_requested: usize,
    /// The parts of the active bytes and of the pinned ones that are in memory that is kept.
    active_in_kept: usize,
    pinned_in_kept: usize,
}

/// What is counted of an active block.
#[derive(Clone, Copy)]
pub(super) struct Posting {
    pub block: View,
    requested: usize,
}

impl Books {
    #[inline]
    pub fn requested(&self, id: IntervalId) -> usize {
        self.requested[id.0 as usize]
    }

    #[cold]
    fn extend_to(&mut self, id: IntervalId, requested: usize) {
        self.requested.resize(id.0 as usize + 1, requested);
    }

    fn count_in_kept(&mut self, active: isize, pinned: isize) {
        self.active_in_kept = self.active_in_kept.wrapping_add_signed(active);
        self.pinned_in_kept = self.pinned_in_kept.wrapping_add_signed(pinned);
    }
}

impl Pools {
    pub fn stats(&self) -> Stats {
        let stats = self.books.tally.with(&self.backing.stats);
        let (requested, kept) = (self.books.live_requested, self.free_but_kept());
        let partly_used = stats.inactive_split_bytes.all.current - self.books.pinned_in_kept;
        let breakdown = Breakdown {
            requested,
            rounding: self.live_bytes() - requested,
            pending: stats.pending_bytes.current,
            partly_used,
            kept_free: kept,
            releasable: self.physical() - stats.active_bytes.all.current - partly_used - kept,
        };
        Stats { breakdown, ..stats }
    }

    pub fn requested(&self, id: IntervalId) -> usize {
        self.books.requested(id)
    }

    pub fn stats_mut(&mut self) -> &mut Stats {
        &mut self.backing.stats
    }

    pub fn pool_stats_mut(&mut self, number: PoolNumber) -> &mut PoolStats {
        &mut self.private[number].stats
    }

    pub fn reset_peaks(&mut self) {
        self.books.tally.reset_peaks();
        self.backing.stats.reset_peaks();
        self.pool_gauges_mut().for_each(Gauge::reset_peak);
    }

    pub fn reset_totals(&mut self) {
        self.books.tally.reset_totals();
        self.backing.stats.reset_totals();
        self.pool_gauges_mut().for_each(Gauge::reset_totals);
    }

    fn pool_gauges_mut(&mut self) -> impl Iterator<Item = &mut Gauge> {
        self.private.all_mut().flat_map(|pool| pool.stats.each_mut()).map(|(_, gauge)| gauge)
    }

    pub(super) fn free_but_kept(&self) -> usize {
        self.backing.stats.kept_bytes.current - self.books.active_in_kept
    }

    #[inline(always)]
    pub(super) fn posting(&self, id: IntervalId) -> Posting {
        Posting { block: self.blocks.view(id), requested: self.books.requested(id) }
    }

    /// The interval has just become live.
    #[inline(always)]
    pub(super) fn count_allocation(&mut self, block: View, requested: usize, stream: StreamId) {
        match self.books.requested.get_mut(block.id.0 as usize) {
            Some(slot) => *slot = requested,
            None => self.books.extend_to(block.id, requested),
        }
        self.count_life(Posting { block, requested }, stream, true);
        self.count_activity(Posting { block, requested }, true);
        if self.backing.history.is_on() {
            self.note(Action::Alloc, block.id, self.streams.handle(stream));
        }
    }

    /// Its owner has freed the block, which is awake.
    #[inline(always)]
    pub(super) fn count_free(&mut self, posting: Posting, stream: StreamId) {
        self.count_life(posting, stream, false);
        if self.backing.history.is_on() {
            self.note(Action::FreeRequested, posting.block.id, self.streams.handle(stream));
        }
    }

    /// The block is about to become reusable. `handle` gives that of its stream.
    #[inline(always)]
    pub(super) fn count_completion(&mut self, posting: Posting, handle: impl Fn(&Self) -> u64) {
        self.count_activity(posting, false);
        if self.backing.history.is_on() {
            self.note(Action::FreeCompleted, posting.block.id, handle(self));
        }
    }

    /// An active block falls asleep, which counts as its free, or wakes, which counts as its
    /// allocation. The blocks of a chain must take their turns from the lowest up.
    pub(super) fn count_sleep(&mut self, id: IntervalId, wakes: bool) {
        let (len, sign) = (self.blocks.map().span(id).len() as isize, if wakes { 1 } else { -1 });
        self.count_sleeping_bytes(id, -sign);
        // The neighbour whose turn has come, or is yet to come, is not counted.
        let mut posting = self.posting(id);
        posting.block.is_free_beside[usize::from(wakes)] = true;
        self.count_activity(posting, wakes);
        let (handle, is_live) = match self.blocks.map().value(id).state {
            State::Live(owner) | State::Tied(owner) => {
                self.count_life(posting, owner, wakes);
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
    fn count_life(
        &mut self,
        Posting { block, requested }: Posting,
        stream: StreamId,
        is_live: bool,
    ) {
        let (pool, len) = (block.label.pool, block.span.len());
        let (appetite, books) = (&mut self.accounts[stream.0 as usize].appetite, &mut self.books);
        self.habits.note(len, is_live);
        if is_live {
            appetite.live += len;
            appetite.peak = appetite.peak.max(appetite.live);
            books.live_requested += requested;
            books.tally.allocation.add(pool.class(), 1);
            books.tally.allocated_bytes.add(pool.class(), len);
        } else {
            appetite.live -= len;
            books.live_requested -= requested;
            books.tally.allocation.sub(pool.class(), 1);
            books.tally.allocated_bytes.sub(pool.class(), len);
        }
        if pool.is_private() {
            self.count_private_life(pool, len, if is_live { 1 } else { -1 });
        }
    }

    #[inline(always)]
    fn count_activity(&mut self, Posting { block, requested }: Posting, is_active: bool) {
        let (class, sign) = (block.label.pool.class(), if is_active { 1 } else { -1 });
        let (pinned, tally) = (self.blocks.count_pins(block, is_active), &mut self.books.tally);
        let count = |meter: &mut Meter, amount| {
            if is_active { meter.add(class, amount) } else { meter.sub(class, amount) }
        };
        count(&mut tally.active, 1);
        count(&mut tally.active_bytes, block.span.len());
        count(&mut tally.requested_bytes, requested);
        tally.inactive_split.add_signed(class, sign * pinned.stretches);
        tally.inactive_split_bytes.add_signed(class, sign * pinned.bytes);
        if block.label.pool.is_private() {
            self.count_private_activity(block.id, pinned.bytes, sign);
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
