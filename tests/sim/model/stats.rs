//! Every statistic, worked out again from the model's blocks and the driver's mappings.
//!
//! Two things are the allocator's to choose, and are read from its snapshot: which pool a block
//! lies in, and when a pending free completes. The simulated driver catches one that completes too
//! early.

use std::collections::BTreeMap;
use std::ops::Range;

use cuvmm::sim::Ledger;
use cuvmm::{Backend, BlockState, Snapshot, Stats};

use super::Model;
use super::figures::Kind::{self, *};
use super::figures::{Figures, Part, gauges};
use super::pools::Home;

/// Those that rise only when a block is allocated, so that the model sees every rise and peak.
const BY_BLOCK: [Kind; 5] = [Allocation, AllocatedBytes, Active, ActiveBytes, RequestedBytes];

#[derive(Clone, Copy)]
pub struct Extent {
    pub address: u64,
    pub size: usize,
    pub requested: usize,
    pub is_small: bool,
}

#[derive(Default)]
pub struct Shadow {
    /// Freed blocks that may not have completed.
    pub pending: Vec<(Extent, Home)>,
    pub imported_chunks: u64,
    /// A copy is mapped twice before it takes a chunk's place.
    pub has_rebalanced: bool,
    pub ooms: u64,
    pub requests: u64,
    pub requests_that_waited: u64,
    currents: Figures,
    peaks: Figures,
    rises: Figures,
    /// As the allocator had them after the last step.
    last_rises: Figures,
    at_reset: Figures,
    /// The driver's counts when the totals were last zero.
    ledger_at_reset: Ledger,
}

impl Figures {
    fn add_block(&mut self, block: Extent, is_live: bool) {
        let amounts = [1, block.size, 1, block.size, block.requested];
        for (name, amount) in BY_BLOCK.into_iter().zip(amounts).skip(if is_live { 0 } else { 2 }) {
            self.add(name, block.is_small, amount);
        }
    }
}

impl Shadow {
    pub fn note_allocation(&mut self, block: Extent) {
        self.rises.add_block(block, true);
    }

    /// A waking counts as the allocation of those pending blocks that have not completed unseen.
    pub fn accept_rises(&mut self, stats: &Stats) {
        gauges(stats).for_each(|(name, gauge)| self.rises[name] = gauge.allocated);
    }

    pub fn reset_peaks(&mut self) {
        self.peaks = self.currents;
    }

    pub fn reset_totals(&mut self, ledger: Ledger) {
        (self.rises, self.at_reset) = (Figures::default(), self.currents);
        (self.ooms, self.requests, self.requests_that_waited) = (0, 0, 0);
        self.imported_chunks = 0;
        (self.last_rises, self.ledger_at_reset) = (Figures::default(), ledger);
    }
}

impl Model {
    pub fn check_stats(&mut self, snapshot: &Snapshot) {
        let currents = self.currents(snapshot);
        let before = std::mem::replace(&mut self.shadow.currents, currents);
        let shadow = &mut self.shadow;
        for (name @ (kind, part), gauge) in gauges(&self.rig.stats()) {
            let (current, peak) = (gauge.current, gauge.peak);
            let (rises, falls) = (gauge.allocated, gauge.freed);
            // What the driver has refused to take back is in no segment.
            let is_known = !(self.was_faulty && kind == ReservedBytes && part != Part::All);
            assert!(!is_known || current == shadow.currents[name], "{name:?}");
            assert_eq!(shadow.at_reset[name] + rises - falls, current, "{name:?}");
            // A step may pass through a peak, but only as high as its rises can take it.
            let seen = shadow.peaks[name].max(current);
            let most = seen.max(before[name] + rises - shadow.last_rises[name]);
            assert!((seen..=most).contains(&peak), "{name:?}");
            (shadow.currents[name], shadow.peaks[name], shadow.last_rises[name]) =
                (current, peak, rises);
            if BY_BLOCK.contains(&kind) {
                assert_eq!(rises, shadow.rises[name], "{name:?}");
                // Collecting garbage may complete a free after the allocation, in the same step.
                let may_miss_peaks = self.machine.collects_garbage || self.check_period > 1;
                assert!(peak == seen || may_miss_peaks, "{name:?}");
            }
        }
        self.check_counts();
    }

    /// Whether the chunk at this address has another.
    pub fn is_mapped_twice(&self, address: u64) -> bool {
        let (mappings, starts) = (self.rig.sim.mappings(), self.rig.sim.physical_starts());
        let own = mappings.iter().position(|it| it.contains(&address)).map(|at| starts[at]);
        starts.iter().filter(|&&it| Some(it) == own).count() > 1
    }

    fn check_counts(&self) {
        let (stats, shadow) = (self.rig.stats(), &self.shadow);
        let [ours, now, then] =
            [stats.chunks, self.rig.sim.ledger().chunks, shadow.ledger_at_reset.chunks]
                .map(|it| [it.created, it.mapped, it.unmapped, it.released]);
        assert_eq!(ours, [0, 1, 2, 3].map(|at| now[at] - then[at]));
        let moves =
            stats.chunks.mapped.saturating_sub(stats.chunks.created + shadow.imported_chunks);
        assert!(stats.chunks.moved == moves || self.was_faulty || shadow.has_rebalanced);
        assert!(ours == [0; 4] || !stats.driver_time.is_zero());
        assert_eq!(stats.num_ooms, shadow.ooms);
        let may_wait_to_free = self.machine.backend == Backend::Fallback;
        assert!(
            stats.num_alloc_retries >= shadow.requests_that_waited
                || may_wait_to_free
                || self.may_owe_a_wait()
        );
        assert!(stats.num_alloc_retries <= shadow.requests);
    }

    fn currents(&mut self, snapshot: &Snapshot) -> Figures {
        let shown = |state| {
            let blocks = snapshot.segments.iter().flat_map(|segment| &segment.blocks);
            let blocks = blocks.filter(|block| block.state == state);
            Vec::from_iter(blocks.map(|it| (it.address, it.size, it.requested_size)))
        };
        let sorted = |mut blocks: Vec<Extent>| {
            blocks.sort_unstable_by_key(|block| block.address);
            Vec::from_iter(blocks.iter().map(|it| (it.address, it.size, it.requested)))
        };
        let still_pending = shown(BlockState::PendingFree);
        self.shadow.pending.retain(|(it, home)| {
            home.is_asleep() || still_pending.iter().any(|shown| shown.0 == it.address)
        });
        let live = Vec::from_iter(self.extents());
        let [pending, maybe_asleep] = [false, true].map(|is_asleep| {
            let chosen =
                self.shadow.pending.iter().filter(|(_, home)| home.is_asleep() == is_asleep);
            Vec::from_iter(chosen.map(|&(extent, _)| extent))
        });
        assert_eq!(
            (shown(BlockState::Allocated), still_pending),
            (sorted(live.clone()), sorted(pending.clone()))
        );

        let mut figures = Figures::default();
        let workspaces = self.workspaces.iter().map(|it| it.extent.requested).sum();
        figures[(WorkspaceBytes, Part::All)] = workspaces;
        let least =
            self.live.iter().filter(|it| it.home.is_asleep()).map(|it| it.extent.size).sum();
        let most = least + maybe_asleep.iter().map(|it| it.size).sum::<usize>();
        let sleeping = self.rig.stats().sleeping_bytes.current.clamp(least, most);
        figures[(SleepingBytes, Part::All)] = sleeping;
        live.iter().for_each(|&block| figures.add_block(block, true));
        pending.iter().for_each(|&block| figures.add_block(block, false));
        let active = sorted([live.clone(), pending.clone()].concat());
        assert!(active.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0));

        // A chunk may be used through several addresses, so bytes are counted by their chunk.
        let (mappings, starts) = (self.rig.sim.mappings(), self.rig.sim.physical_starts());
        let physical = |start: u64, len: usize| {
            mappings.iter().zip(&starts).filter_map(move |(it, &base)| {
                let part = it.start.max(start)..it.end.min(start + len as u64);
                (!part.is_empty())
                    .then(|| (base, base + part.start - it.start..base + part.end - it.start))
            })
        };
        let mut used =
            Vec::from_iter(active.iter().flat_map(|it| physical(it.0, it.1)).map(|it| it.1));
        used.sort_unstable_by_key(|it| it.start);
        assert!(used.is_sorted_by(|low, high| low.end <= high.start), "two blocks share a byte");

        let (mut chunks, mut parts) = (BTreeMap::<_, (Vec<_>, _)>::new(), Parts::default());
        for segment in &snapshot.segments {
            assert!(segment.pool != 0 || !segment.is_kept);
            let is_shown = |it: &cuvmm::SegmentBlock| {
                it.overflow_size == self.rig.sim.host_bytes_in(it.address, it.size)
            };
            assert!(segment.blocks.iter().all(is_shown));
            let mut covered = 0;
            for (base, part) in physical(segment.address, segment.size) {
                covered += (part.end - part.start) as usize;
                chunks.entry(base).or_insert((Vec::new(), segment)).0.push(part);
            }
            assert_eq!(covered, segment.size, "a segment is not all mapped");
            // A fallback segment may have a few bytes that are not aligned.
            let whole = mappings.iter().find(|it| it.contains(&segment.address)).unwrap();
            let held = if snapshot.backend == Backend::Vmm {
                covered
            } else {
                (whole.end - whole.start) as usize
            };
            figures.add(ReservedBytes, segment.is_small, held);
            figures[(KeptBytes, Part::All)] += if segment.is_kept { covered } else { 0 };
        }
        for (shown, segment) in chunks.values_mut() {
            shown.sort_unstable_by_key(|it| it.start);
            assert!(
                shown.is_sorted_by(|low, high| low.end == high.start),
                "a byte is not shown once"
            );
            let unit = shown[0].start..shown[shown.len() - 1].end;
            let (len, gaps) = ((unit.end - unit.start) as usize, gaps(unit, &used));
            let free = gaps.iter().sum();
            if free < len {
                figures.add(InactiveSplit, segment.is_small, gaps.len());
                figures.add(InactiveSplitBytes, segment.is_small, free);
            }
            parts.kept += if segment.is_kept { free } else { 0 };
            parts.partly_used += if !segment.is_kept && free < len { free } else { 0 };
        }
        // The count of segments goes by the chunks' own addresses, which a block in an alias hides.
        let may_be_aliased = |it: &&cuvmm::Segment| {
            it.blocks[0].state != BlockState::Free && self.is_mapped_twice(it.address)
        };
        let (small, large): (Vec<_>, Vec<_>) = snapshot.segments.iter().partition(|it| it.is_small);
        let counted = self.rig.stats().segment.large_pool.current;
        figures.add(Segment, true, small.len());
        figures.add(
            Segment,
            false,
            if large.iter().any(may_be_aliased) { counted } else { large.len() },
        );
        let pending = pending.iter().map(|block| block.size).sum();
        figures[(PendingBytes, Part::All)] = pending;
        figures[(ReservedBytes, Part::All)] = self.rig.held_anywhere();
        figures[(OverflowBytes, Part::All)] = self.rig.on_host();
        figures[(AddressBytes, Part::All)] = self.rig.sim.ledger().address_bytes;

        let requested = live.iter().map(|block| block.requested).sum();
        let ours = self.rig.stats().breakdown;
        let known =
            [requested, self.allocated() - requested, pending, parts.partly_used, parts.kept];
        assert_eq!(
            [ours.requested, ours.rounding, ours.pending, ours.partly_used, ours.kept_free],
            known
        );
        assert_eq!(ours.releasable, self.rig.held_anywhere() - known.iter().sum::<usize>());
        figures
    }
}

#[derive(Default)]
struct Parts {
    partly_used: usize,
    kept: usize,
}

/// The sizes of the stretches of a unit that no block covers. The blocks are sorted.
fn gaps(unit: Range<u64>, blocks: &[Range<u64>]) -> Vec<usize> {
    let (mut gaps, mut at) = (Vec::new(), unit.start);
    for block in blocks.iter().filter(|it| it.start < unit.end) {
        gaps.push(block.start.saturating_sub(at) as usize);
        at = at.max(block.end);
    }
    gaps.push(unit.end.saturating_sub(at) as usize);
    gaps.retain(|&gap| gap > 0);
    gaps
}
