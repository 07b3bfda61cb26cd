//! The allocator's counters.

mod breakdown;
mod counters;
mod gauge;
mod pool;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::breakdown::Breakdown;
pub(crate) use self::counters::{Counters, Meter};
pub(crate) use self::gauge::SizeClass;
pub use self::gauge::{Gauge, SplitGauge};
pub use self::pool::PoolStats;

/// The counters at one moment. Those that PyTorch has too have its names and meanings.
///
/// `requested_bytes ≤ active_bytes ≤ reserved_bytes`, and
/// `active_bytes = allocated_bytes + pending_bytes`.
///
/// ```no_run
/// let stats = cuvmm::Allocator::new(0)?.stats();
/// assert_eq!(stats.flat()["reserved_bytes.all.peak"], stats.reserved_bytes.all.peak as u64);
/// println!("{}", stats.breakdown);
/// # Ok::<(), cuvmm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Blocks that have not been freed.
    pub allocation: SplitGauge,
    /// Their bytes, after rounding.
    pub allocated_bytes: SplitGauge,
    /// Those blocks, and the freed ones that another stream or a graph may still use.
    pub active: SplitGauge,
    /// Their bytes, after rounding.
    pub active_bytes: SplitGauge,
    /// Their bytes, as asked for.
    pub requested_bytes: SplitGauge,
    /// Free stretches that share a chunk, or a fallback segment, with an active block.
    pub inactive_split: SplitGauge,
    /// Their bytes, which can be neither moved nor given back.
    pub inactive_split_bytes: SplitGauge,
    /// Runs of addresses with memory behind them.
    pub segment: SplitGauge,
    /// All the physical memory that is held, with any that has overflowed to the host.
    pub reserved_bytes: SplitGauge,
    /// Requests that were short of memory and had another try, and the tries that the
    /// [callback](crate::Allocator::on_out_of_memory) asked for.
    pub num_alloc_retries: u64,
    /// Out-of-memory errors that were returned.
    pub num_ooms: u64,

    /// Bytes of freed blocks that wait for another stream's fence, a graph or an export.
    pub pending_bytes: Gauge,
    /// The part of `reserved_bytes` that graphs have allocated from, or that is in a pool that is
    /// kept in place.
    pub kept_bytes: Gauge,
    /// Bytes of active blocks in pools that are asleep. No other statistic counts those blocks.
    pub sleeping_bytes: Gauge,
    /// The part of `requested_bytes` that is in cuBLAS workspaces that have not been released.
    pub workspace_bytes: Gauge,
    /// Bytes of reserved addresses, which cost no memory.
    pub address_bytes: Gauge,
    /// What the driver has been asked to do.
    pub chunks: ChunkCounts,
    /// Spent in the driver's calls for memory and addresses.
    pub driver_time: Duration,
    /// Where the physical memory is now.
    pub breakdown: Breakdown,
    /// The part of `reserved_bytes` that is [on the host](crate::Builder::overflow).
    pub overflow_bytes: Gauge,
}

/// Driver calls that succeeded, one for each chunk.
///
/// On the fallback, a segment counts as a chunk that is created and released, and never mapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkCounts {
    /// Chunks created.
    pub created: u64,
    /// Chunks mapped at an address.
    pub mapped: u64,
    /// Times that a chunk was mapped once more: in an alias, or because it moved.
    pub moved: u64,
    /// Chunks unmapped from an address.
    pub unmapped: u64,
    /// Chunks given back to the driver.
    pub released: u64,
}

/// Every statistic by its flat name, for the code that must miss none.
struct Parts<'a> {
    by_pool: [(&'static str, &'a mut SplitGauge); 9],
    whole: [(&'static str, &'a mut Gauge); 6],
    counts: [(&'static str, &'a mut u64); 7],
    driver_time: &'a mut Duration,
}

impl Stats {
    /// Everything under flat names, which are those of `torch.cuda.memory_stats()` where it has
    /// the statistic: `allocated_bytes.small_pool.peak`, `num_ooms`.
    pub fn flat(&self) -> BTreeMap<String, u64> {
        let mut copy = *self;
        let Parts { by_pool, whole, .. } = copy.parts();
        let by_pool = by_pool.into_iter().flat_map(|(name, gauges)| {
            gauges.each_mut().map(|(pool, gauge)| (format!("{name}.{pool}"), gauge))
        });
        let gauges = by_pool.chain(whole.map(|(name, gauge)| (name.to_owned(), gauge)));
        let figures = gauges.flat_map(|(name, gauge)| gauge.flat(&name));
        figures.chain(self.counts().map(|(name, count)| (name.to_owned(), count))).collect()
    }

    /// One entry of [`flat`](Self::flat), without building the others.
    #[doc(hidden)]
    pub fn get(mut self, name: &str) -> Option<u64> {
        fn find<T>(all: impl IntoIterator<Item = (&'static str, T)>, name: &str) -> Option<T> {
            all.into_iter().find_map(|(its, value)| (its == name).then_some(value))
        }
        let of_gauge = name.rsplit_once('.').and_then(|(gauge, figure)| {
            let Parts { by_pool, whole, .. } = self.parts();
            let gauge = match gauge.split_once('.') {
                Some((gauges, pool)) => find(find(by_pool, gauges)?.each_mut(), pool),
                None => find(whole, gauge),
            };
            find(gauge?.figures(), figure)
        });
        of_gauge.or_else(|| find(self.counts(), name))
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.for_each_gauge(Gauge::reset_peak);
    }

    pub(crate) fn reset_totals(&mut self) {
        self.for_each_gauge(Gauge::reset_totals);
        let Parts { counts, driver_time, .. } = self.parts();
        counts.into_iter().for_each(|(_, count)| *count = 0);
        *driver_time = Duration::ZERO;
    }

    /// The statistics that are not gauges.
    fn counts(mut self) -> impl Iterator<Item = (&'static str, u64)> {
        let derived = [
            ("num_device_alloc", self.chunks.created),
            ("num_device_free", self.chunks.released),
            ("driver_time_ns", self.driver_time.as_nanos() as u64),
        ];
        self.parts().counts.map(|(name, count)| (name, *count)).into_iter().chain(derived)
    }

    fn for_each_gauge(&mut self, action: impl Fn(&mut Gauge)) {
        let Parts { by_pool, whole, .. } = self.parts();
        let by_pool = by_pool.into_iter().flat_map(|(_, gauges)| gauges.each_mut());
        by_pool.chain(whole).for_each(|(_, gauge)| action(gauge));
    }

    fn parts(&mut self) -> Parts<'_> {
        // With no `..`, a new field doesn't compile until it has its place here.
        let Self {
            allocation,
            allocated_bytes,
            active,
            active_bytes,
            requested_bytes,
            inactive_split,
            inactive_split_bytes,
            segment,
            reserved_bytes,
            num_alloc_retries,
            num_ooms,
            pending_bytes,
            kept_bytes,
            sleeping_bytes,
            workspace_bytes,
            address_bytes,
            chunks: ChunkCounts { created, mapped, moved, unmapped, released },
            driver_time,
            breakdown: _,
            overflow_bytes,
        } = self;
        Parts {
            by_pool: [
                ("allocation", allocation),
                ("allocated_bytes", allocated_bytes),
                ("active", active),
                ("active_bytes", active_bytes),
                ("requested_bytes", requested_bytes),
                ("inactive_split", inactive_split),
                ("inactive_split_bytes", inactive_split_bytes),
                ("segment", segment),
                ("reserved_bytes", reserved_bytes),
            ],
            whole: [
                ("pending_bytes", pending_bytes),
                ("kept_bytes", kept_bytes),
                ("sleeping_bytes", sleeping_bytes),
                ("workspace_bytes", workspace_bytes),
                ("address_bytes", address_bytes),
                ("overflow_bytes", overflow_bytes),
            ],
            counts: [
                ("num_alloc_retries", num_alloc_retries),
                ("num_ooms", num_ooms),
                ("chunks.created", created),
                ("chunks.mapped", mapped),
                ("chunks.moved", moved),
                ("chunks.unmapped", unmapped),
                ("chunks.released", released),
            ],
            driver_time,
        }
    }
}
