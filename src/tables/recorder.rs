//! The statistics and the history.

use std::time::Duration;

use crate::snapshot::{Action, History};
use crate::stats::{Breakdown, Counters, Gauge, Meter, PoolStats, SizeClass, Stats};
use crate::types::{
    BlockRecord, ChunkKind, DriverEvent, InactiveSplit, PoolId, SizePool, Surroundings,
};
use crate::units::Span;

/// The core writes here and decides nothing by it, so reading or resetting it changes no placement.
#[derive(Default)]
pub(crate) struct Recorder {
    /// Those that every allocation and free changes.
    counters: Counters,
    /// The rest.
    stats: Stats,
    /// By id, less one.
    pools: Vec<PoolStats>,
    live_requested: usize,
    /// [`Self::highest`], as of the last reset of the peaks.
    earlier_peaks: [usize; 2],
    pub history: History,
}

impl Recorder {
    /// `kept_free` is free in the memory that is kept in place, and `kept_split` the part of that in
    /// chunks with an active block.
    pub fn stats(&self, kept_free: usize, kept_split: usize) -> Stats {
        let stats = self.counters.with(&self.stats);
        let [held, active, live] =
            [stats.reserved_bytes, stats.active_bytes, stats.allocated_bytes]
                .map(|it| it.all.current);
        let partly_used = stats.inactive_split_bytes.all.current - kept_split;
        let breakdown = Breakdown {
            requested: self.live_requested,
            rounding: live - self.live_requested,
            pending: stats.pending_bytes.current,
            partly_used,
            kept_free,
            releasable: held - active - partly_used - kept_free,
        };
        Stats { breakdown, ..stats }
    }

    pub fn pool_stats(&self, id: PoolId) -> PoolStats {
        self.pools[id.0 as usize - 1]
    }

    /// The most that has ever been requested, and held.
    pub fn highest(&self) -> [usize; 2] {
        let (stats, [requested, held]) = (self.counters.with(&self.stats), self.earlier_peaks);
        [requested.max(stats.requested_bytes.all.peak), held.max(stats.reserved_bytes.all.peak)]
    }

    pub fn reset_peaks(&mut self) {
        self.earlier_peaks = self.highest();
        self.counters.reset_peaks();
        self.stats.reset_peaks();
        self.pool_gauges().for_each(Gauge::reset_peak);
    }

    pub fn reset_totals(&mut self) {
        self.counters.reset_totals();
        self.stats.reset_totals();
        self.pool_gauges().for_each(Gauge::reset_totals);
    }

    /// A block becomes live, or stops being so.
    #[inline(always)]
    pub fn count_live(&mut self, block: BlockRecord, is_live: bool) {
        let (class, counters) = (block.pool.class(), &mut self.counters);
        change(&mut counters.allocation, class, 1, is_live);
        change(&mut counters.allocated_bytes, class, block.span.len(), is_live);
        if is_live {
            self.live_requested += block.requested;
        } else {
            self.live_requested -= block.requested;
        }
    }

    /// A block becomes active, or stops being so.
    #[inline(always)]
    pub fn count_active(&mut self, block: BlockRecord, is_active: bool) {
        let (class, counters) = (block.pool.class(), &mut self.counters);
        change(&mut counters.active, class, 1, is_active);
        change(&mut counters.active_bytes, class, block.span.len(), is_active);
        change(&mut counters.requested_bytes, class, block.requested, is_active);
    }

    /// The same for what its bytes split off their chunks.
    #[inline(always)]
    pub fn count_split(&mut self, class: SizeClass, split: InactiveSplit, sign: isize) {
        self.counters.inactive_split.add_signed(class, sign * split.ranges);
        self.counters.inactive_split_bytes.add_signed(class, sign * split.bytes);
    }

    pub fn count_pending(&mut self, bytes: isize) {
        self.stats.pending_bytes.change(bytes);
    }

    pub fn count_sleeping(&mut self, pool: PoolId, bytes: isize) {
        self.stats.sleeping_bytes.change(bytes);
        self.count_in_pool(pool, |stats| stats.sleeping_bytes.change(bytes));
    }

    pub fn count_workspace(&mut self, bytes: isize) {
        self.stats.workspace_bytes.change(bytes);
    }

    /// Changes a named pool's own statistics. The general pool has none.
    pub fn count_in_pool(&mut self, id: PoolId, change: impl FnOnce(&mut PoolStats)) {
        if let Some(index) = (id.0 as usize).checked_sub(1) {
            self.pools.resize(self.pools.len().max(index + 1), PoolStats::default());
            change(&mut self.pools[index]);
        }
    }

    pub fn set_kept(&mut self, bytes: isize) {
        self.stats.kept_bytes.change(bytes - self.stats.kept_bytes.current as isize);
    }

    /// A pool gains memory at these addresses, or loses it.
    pub fn count_chunk(&mut self, pool: SizePool, span: Span, around: Surroundings, is_new: bool) {
        let (action, sign) = if is_new { (Action::Map, 1) } else { (Action::Unmap, -1) };
        let neighbours = around.is_mapped.into_iter().map(isize::from).sum::<isize>();
        self.stats.segment.change(pool.class(), sign * (1 - neighbours));
        self.history.note_range(action, span, around.is_reserved);
    }

    pub fn count_move(&mut self, from: SizeClass, to: SizeClass, bytes: usize) {
        self.stats.reserved_bytes.transfer(from, to, bytes);
        self.stats.chunks.moved += 1;
    }

    /// Chunks have been mapped in an alias.
    pub fn count_aliased(&mut self, chunks: usize) {
        self.stats.chunks.moved += chunks as u64;
    }

    pub fn count_driver(&mut self, events: impl IntoIterator<Item = DriverEvent>, time: Duration) {
        let Stats { reserved_bytes, overflow_bytes, address_bytes, chunks, driver_time, .. } =
            &mut self.stats;
        let mut count = |ChunkKind { class, on_host }, bytes| {
            reserved_bytes.change(class, bytes);
            overflow_bytes.change(if on_host { bytes } else { 0 });
        };
        *driver_time += time;
        for event in events {
            match event {
                DriverEvent::Reserved(len) => address_bytes.add(len),
                DriverEvent::Unreserved(len) => address_bytes.sub(len),
                DriverEvent::Created(kind, len) => {
                    count(kind, len as isize);
                    chunks.created += 1;
                }
                DriverEvent::Released(kind, len) => {
                    count(kind, -(len as isize));
                    chunks.released += 1;
                }
                DriverEvent::Lost(kind, len) => count(kind, -(len as isize)),
                DriverEvent::Mapped => chunks.mapped += 1,
                DriverEvent::Unmapped => chunks.unmapped += 1,
            }
        }
    }

    pub fn count_retry(&mut self) {
        self.stats.num_alloc_retries += 1;
    }

    pub fn count_out_of_memory(&mut self) {
        self.stats.num_ooms += 1;
    }

    fn pool_gauges(&mut self) -> impl Iterator<Item = &mut Gauge> {
        self.pools.iter_mut().flat_map(PoolStats::each_mut).map(|(_, gauge)| gauge)
    }
}

#[inline(always)]
fn change(meter: &mut Meter, class: SizeClass, amount: usize, rises: bool) {
    if rises { meter.add(class, amount) } else { meter.sub(class, amount) }
}
