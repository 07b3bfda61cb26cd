//! Every statistic, worked out again from the model's blocks and the driver's mappings.
//!
//! Two things are the allocator's to choose, and are read from its snapshot: which pool a block
//! lies in, and when a pending free completes. The simulated driver catches one that completes too
//! early.

use std::collections::BTreeMap;

use cuvmm::sim::Ledger;
use cuvmm::{Backend, BlockState, Snapshot, Stats};

use super::Model;
use super::pools::Home;

/// Those that rise only when a block is allocated, so that the model sees every rise and peak.
const BY_BLOCK: [&str; 5] =
    ["allocation", "allocated_bytes", "active", "active_bytes", "requested_bytes"];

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

#[derive(Clone, Default)]
struct Figures(BTreeMap<String, usize>);

impl Figures {
    fn add(&mut self, name: &str, is_small: bool, amount: usize) {
        for pool in ["all", if is_small { "small_pool" } else { "large_pool" }] {
            *self.0.entry(format!("{name}.{pool}")).or_default() += amount;
        }
    }

    fn add_block(&mut self, block: Extent, is_live: bool) {
        let amounts = [1, block.size, 1, block.size, block.requested];
        for (name, amount) in BY_BLOCK.into_iter().zip(amounts).skip(if is_live { 0 } else { 2 }) {
            self.add(name, block.is_small, amount);
        }
    }

    fn get(&self, name: &str) -> usize {
        self.0.get(name).copied().unwrap_or(0)
    }
}

impl Shadow {
    pub fn note_allocation(&mut self, block: Extent) {
        self.rises.add_block(block, true);
    }

    /// A waking counts as the allocation of those pending blocks that have not completed unseen.
    pub fn accept_rises(&mut self, stats: &Stats) {
        let rises = stats.flat().into_iter().filter_map(|(key, value)| {
            Some((key.strip_suffix(".allocated")?.to_owned(), value as usize))
        });
        self.rises = Figures(rises.collect());
    }

    pub fn reset_peaks(&mut self) {
        self.peaks = self.currents.clone();
    }

    pub fn reset_totals(&mut self, ledger: Ledger) {
        (self.rises, self.at_reset) = (Figures::default(), self.currents.clone());
        (self.ooms, self.requests, self.requests_that_waited) = (0, 0, 0);
        self.imported_chunks = 0;
        (self.last_rises, self.ledger_at_reset) = (Figures::default(), ledger);
    }
}

impl Model {
    pub fn check_stats(&mut self, snapshot: &Snapshot) {
        let currents = self.currents(snapshot);
        let before = std::mem::replace(&mut self.shadow.currents, currents);
        let (flat, shadow) = (self.rig.stats().flat(), &mut self.shadow);
        for name in flat.keys().filter_map(|key| key.strip_suffix(".current")) {
            let [current, peak, rises, falls] = ["current", "peak", "allocated", "freed"]
                .map(|it| flat[&format!("{name}.{it}")] as usize);
            // What the driver has refused to take back is in no segment.
            let is_known =
                !(self.was_faulty && name.starts_with("reserved_bytes") && name.ends_with("pool"));
            assert!(!is_known || current == shadow.currents.get(name), "{name}");
            shadow.currents.0.insert(name.into(), current);
            assert_eq!(shadow.at_reset.get(name) + rises - falls, current, "{name}");
            // A step may pass through a peak, but only as high as its rises can take it.
            let [old_peak, old_rises] = [&shadow.peaks, &shadow.last_rises].map(|it| it.get(name));
            let seen = old_peak.max(current);
            let most = seen.max(before.get(name) + rises - old_rises);
            assert!((seen..=most).contains(&peak), "{name}");
            shadow.peaks.0.insert(name.into(), peak);
            shadow.last_rises.0.insert(name.into(), rises);
            if BY_BLOCK.iter().any(|&it| name.split('.').next() == Some(it)) {
                assert_eq!(rises, shadow.rises.get(name), "{name}");
                // Collecting garbage may complete a free after the allocation, in the same step.
                assert!(peak == seen || self.machine.collects_garbage, "{name}");
            }
        }
        self.check_counts();
    }

    fn check_counts(&self) {
        let (stats, shadow) = (self.rig.stats(), &self.shadow);
        let [ours, now, then] =
            [stats.chunks, self.rig.sim.ledger().chunks, shadow.ledger_at_reset.chunks]
                .map(|it| [it.created, it.mapped, it.unmapped, it.released]);
        assert_eq!(ours, [0, 1, 2, 3].map(|at| now[at] - then[at]));
        let moves =
            stats.chunks.mapped.saturating_sub(stats.chunks.created + shadow.imported_chunks);
        assert!(stats.chunks.moved == moves || self.was_faulty);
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
        figures.0.insert("workspace_bytes".into(), workspaces);
        let least =
            self.live.iter().filter(|it| it.home.is_asleep()).map(|it| it.extent.size).sum();
        let most = least + maybe_asleep.iter().map(|it| it.size).sum::<usize>();
        let sleeping = self.rig.stats().sleeping_bytes.current.clamp(least, most);
        figures.0.insert("sleeping_bytes".into(), sleeping);
        live.iter().for_each(|&block| figures.add_block(block, true));
        pending.iter().for_each(|&block| figures.add_block(block, false));
        let active = sorted([live.clone(), pending.clone()].concat());
        assert!(active.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0));

        let (mappings, mut parts) = (self.rig.sim.mappings(), Parts::default());
        for segment in &snapshot.segments {
            assert!(segment.pool != 0 || !segment.is_kept);
            let (is_kept, end) = (segment.is_kept, segment.address + segment.size as u64);
            let units = mappings.iter().map(|it| it.start.max(segment.address)..it.end.min(end));
            let mut covered = 0;
            for unit in units.filter(|unit| !unit.is_empty()) {
                let gaps = gaps(unit.clone(), &active);
                let (len, free) = ((unit.end - unit.start) as usize, gaps.iter().sum());
                covered += len;
                if free < len {
                    figures.add("inactive_split", segment.is_small, gaps.len());
                    figures.add("inactive_split_bytes", segment.is_small, free);
                }
                parts.kept += if is_kept { free } else { 0 };
                parts.partly_used += if !is_kept && free < len { free } else { 0 };
            }
            assert_eq!(covered, segment.size, "a segment is not all mapped");
            // A fallback segment may have a few bytes that are not aligned.
            let whole = mappings.iter().find(|it| it.contains(&segment.address)).unwrap();
            let held = if snapshot.backend == Backend::Vmm {
                covered
            } else {
                (whole.end - whole.start) as usize
            };
            figures.add("segment", segment.is_small, 1);
            figures.add("reserved_bytes", segment.is_small, held);
            *figures.0.entry("kept_bytes".into()).or_default() += if is_kept { covered } else { 0 };
        }
        let pending = pending.iter().map(|block| block.size).sum();
        figures.0.insert("pending_bytes".into(), pending);
        figures.0.insert("reserved_bytes.all".into(), self.rig.held());
        figures.0.insert("address_bytes".into(), self.rig.sim.ledger().address_bytes);

        let requested = live.iter().map(|block| block.requested).sum();
        let ours = self.rig.stats().breakdown;
        let known =
            [requested, self.allocated() - requested, pending, parts.partly_used, parts.kept];
        assert_eq!(
            [ours.requested, ours.rounding, ours.pending, ours.partly_used, ours.kept_free],
            known
        );
        assert_eq!(ours.releasable, self.rig.held() - known.iter().sum::<usize>());
        figures
    }
}

#[derive(Default)]
struct Parts {
    partly_used: usize,
    kept: usize,
}

/// The sizes of the stretches of a unit that no block covers. The blocks are sorted.
fn gaps(unit: std::ops::Range<u64>, blocks: &[(u64, usize, usize)]) -> Vec<usize> {
    let (mut gaps, mut at) = (Vec::new(), unit.start);
    for &(start, size, _) in blocks.iter().filter(|it| it.0 < unit.end) {
        gaps.push(start.saturating_sub(at) as usize);
        at = at.max(start + size as u64);
    }
    gaps.push(unit.end.saturating_sub(at) as usize);
    gaps.retain(|&gap| gap > 0);
    gaps
}
