//! The trade-offs: how large chunks are, and how much idle memory is held to spare driver calls.
//!
//! The waste that no mapping can mend is the free part of the chunks that live blocks use, so it goes
//! with the size of a chunk. The driver charges by the chunk, so time goes with its inverse.

use super::usage::Peaks;
use crate::settings::{Settings, Slack, UNSPLIT_WASTE};
use crate::stats::SizeClass;
use crate::types::{PoolOptions, SMALL_REQUEST};
use crate::units::{MAX_BYTES, MIB};

/// A new chunk is at most the peak of live bytes over this, unless that is under the next.
const CHUNKS_IN_PEAK: usize = 160;
/// Smaller chunks would save less than the fixed slack, and cost twice the driver calls.
const LEAST_CHUNK: usize = 8 * MIB;
/// Larger chunks strand too much where blocks are freed in any order.
const LARGEST_CHUNK: usize = 40 * MIB;
/// A chunk is also at most the room over this, so that the edges stay near 1% of the room.
const CHUNKS_IN_ROOM: usize = 1024;

/// A chunk is at most a named pool's own limit over this.
const CHUNKS_IN_POOL: usize = 256;
/// Each chunk of an export is a descriptor, and one message on a socket takes only 253.
const CHUNKS_IN_EXPORT: usize = 32;

/// Added to any slack but none, so that a small job can settle too.
const FIXED_SLACK: usize = 32 * MIB;
/// cuBLAS, NCCL and the loading of kernels take their memory from the driver, which also refuses the last
/// of what it calls free. So this much of the device is asked for only when there is nothing to move.
const HEADROOM: usize = 384 * MIB;
/// On a small device it is the memory over this.
const HEADROOMS_IN_DEVICE: usize = 32;

/// The settings in force, and what follows from them on one device.
pub(crate) struct Policy {
    settings: Settings,
    device_bytes: usize,
    /// `None` on the fallback.
    granule: Option<usize>,
    max_split: Option<usize>,
}

impl Policy {
    pub fn new(settings: Settings, device_bytes: usize, granule: Option<usize>) -> Self {
        let max_split = settings.max_split_bytes().filter(|_| granule.is_none());
        Self { settings, device_bytes, granule, max_split }
    }

    pub fn with_settings(&self, settings: Settings) -> Self {
        Self::new(settings, self.device_bytes, self.granule)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// `None` on the fallback.
    pub fn granule(&self) -> Option<usize> {
        self.granule
    }

    pub fn limit(&self) -> Option<usize> {
        self.settings.limit(self.device_bytes)
    }

    pub fn headroom(&self) -> usize {
        HEADROOM.min(self.device_bytes / HEADROOMS_IN_DEVICE)
    }

    /// What the driver may refuse of the memory that it calls free.
    pub fn left_to_driver(&self) -> usize {
        self.headroom().min(16 * MIB)
    }

    /// The most that may be held on the host.
    pub fn overflow(&self) -> usize {
        self.settings.overflow.unwrap_or(0)
    }

    /// The most that could ever be held on the device.
    pub fn capacity(&self) -> usize {
        self.device_bytes.min(self.limit().unwrap_or(usize::MAX))
    }

    /// Above this many physical bytes, idle memory is given back.
    pub fn collection_threshold(&self) -> Option<usize> {
        self.settings.collection_threshold.map(|share| (self.capacity() as f64 * share) as usize)
    }

    #[inline(always)]
    pub fn rounded(&self, bytes: usize) -> usize {
        self.settings.divisions.round(bytes)
    }

    #[inline(always)]
    pub(super) fn limits_splitting(&self) -> bool {
        self.max_split.is_some()
    }

    pub(super) fn is_too_large_to_split(&self, len: usize) -> bool {
        self.max_split.is_some_and(|most| len >= most)
    }

    /// Whether a request may have all of an oversize block: its own segment would be one too.
    pub(super) fn may_take_whole(&self, len: usize, block_len: usize) -> bool {
        self.is_too_large_to_split(segment_len(len)) && block_len < len + UNSPLIT_WASTE
    }

    pub(super) fn may_move(&self) -> bool {
        self.settings.slack != Slack::Unlimited
    }

    /// The idle memory that a job with this peak may hold.
    pub(super) fn slack(&self, peak: usize) -> usize {
        match self.settings.slack {
            Slack::Unlimited => MAX_BYTES,
            Slack::Fraction(0.0) => 0,
            Slack::Fraction(share) => (peak as f64 * share) as usize + FIXED_SLACK,
        }
    }

    /// The physical bytes up to which creating a chunk is better than using a free one.
    pub(super) fn budget(&self, peaks: Peaks, live: usize) -> usize {
        let peak = peaks.live.max(live);
        peaks.held.max(peak + self.slack(peak))
    }

    /// The most that a budget may be under `ceiling`, which is the limit or what the device has.
    pub(super) fn short_of(&self, ceiling: usize) -> usize {
        if self.limit() == Some(ceiling) {
            ceiling
        } else {
            ceiling.saturating_sub(self.headroom())
        }
    }

    /// What a stream with a competitor may have, live and cached, before it gathers its own chunks. The
    /// other half of the slack is for what its competitors waste.
    pub(super) fn stream_budget(&self, peak: usize) -> usize {
        peak + self.slack(peak) / 2
    }

    /// The most for a large pool's new chunks, before rounding up to granules.
    pub(super) fn chunk_len(&self, peak: usize, ceiling: usize) -> usize {
        let by_peak = (peak / CHUNKS_IN_PEAK).clamp(LEAST_CHUNK, LARGEST_CHUNK);
        self.settings.chunk_size.unwrap_or(by_peak.min(ceiling / CHUNKS_IN_ROOM).max(1))
    }

    pub fn largest_chunk(&self) -> usize {
        self.settings.chunk_size.unwrap_or(LARGEST_CHUNK).max(self.granule.unwrap_or(0))
    }

    /// The size of a new reservation for `len` bytes. Every named pool has its own, so a program
    /// with thousands of graphs would run out of addresses if each were the size of the device.
    pub(super) fn reservation_len(&self, len: usize, reserved: usize) -> usize {
        /// A sixteenth of a process's addresses.
        const PLENTY: usize = 8 << 40;
        let modest = (16 * len).max(64 * LEAST_CHUNK);
        if reserved < PLENTY { self.device_bytes } else { self.device_bytes.min(modest) }
    }
}

/// What a named pool's options make of the `usual` size of new chunks, for a request of `len` bytes.
pub(super) fn named_chunk_len(usual: usize, len: usize, options: &PoolOptions) -> usize {
    let most = options.limit.map_or(usual, |limit| power_of_two_within(limit / CHUNKS_IN_POOL));
    let least = if options.is_exportable { power_of_two_within(len / CHUNKS_IN_EXPORT) } else { 1 };
    usual.min(most).max(least)
}

/// By what factor a chunk that moves into a pool may differ from a new one. Smaller chunks make
/// every later move dearer, and larger ones are easily pinned, most of all by small blocks.
pub(super) fn size_tolerance(class: SizeClass) -> usize {
    if class == SizeClass::Small { 1 } else { 8 }
}

/// Tensors are often whole multiples of such sizes, and chunks of two sizes can trade places.
fn power_of_two_within(bytes: usize) -> usize {
    1 << bytes.max(1).ilog2()
}

/// The size of a fallback segment for `len` bytes.
///
/// `cuMemAlloc` is slow, so small and mid-size requests share a segment. Sizes in whole small
/// segments also keep down the driver's own rounding, which it doesn't report.
pub(super) fn segment_len(len: usize) -> usize {
    const SMALL_SEGMENT: usize = 2 * SMALL_REQUEST;
    const SHARED_SEGMENT: usize = 16 * MIB;
    let is_mid_size = SMALL_REQUEST < len && len <= SHARED_SEGMENT / 2;
    if is_mid_size { SHARED_SEGMENT } else { len.next_multiple_of(SMALL_SEGMENT) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::usage::Usage;
    use crate::settings::parse;

    const GIB: usize = 1 << 30;
    const CARD: usize = 80 * GIB;

    fn with(text: &str) -> Policy {
        let mut settings = Settings::default();
        parse(text).unwrap().into_iter().for_each(|change| settings.apply(change).unwrap());
        Policy::new(settings, CARD, None)
    }

    #[test]
    fn chunks_follow_the_peak_and_the_room() {
        let mib = |peak, ceiling| with("").chunk_len(peak, ceiling) / MIB;
        assert_eq!([0, 1280, 3200, 6400, 64_000].map(|it| mib(it * MIB, CARD)), [8, 8, 20, 40, 40]);
        assert_eq!([40 * GIB, 24 * GIB, 8 * GIB].map(|it| mib(7 * GIB, it)), [40, 24, 8]);
        assert_eq!(with("chunk_size:6MiB").chunk_len(CARD, GIB), 6 * MIB);
    }

    #[test]
    fn a_pools_options_bound_its_chunks() {
        let mib = |limit, is_exportable| {
            let options = PoolOptions { limit, is_exportable, ..PoolOptions::default() };
            named_chunk_len(16 * MIB, 2 * GIB, &options) / MIB
        };
        assert_eq!([mib(None, false), mib(Some(GIB), false), mib(Some(GIB), true)], [16, 4, 64]);
    }

    #[test]
    fn the_budget_is_the_peak_and_its_slack_or_else_what_has_been_held() {
        let (policy, mut usage) = (with("slack:0.25"), Usage::default());
        assert_eq!(policy.budget(usage.peaks(), GIB), GIB + 288 * MIB);
        assert_eq!(policy.stream_budget(GIB), GIB + 144 * MIB);
        usage.note_growth(2 * GIB);
        assert_eq!(policy.budget(usage.peaks(), GIB), 2 * GIB);
        usage.reset(4 * MIB, 8 * MIB);
        assert_eq!(policy.budget(usage.peaks(), MIB), 37 * MIB);
    }

    #[test]
    fn a_budget_may_reach_the_limit_and_not_the_end_of_the_device() {
        let policy = with("limit:1GiB");
        assert_eq!([GIB, 512 * MIB, MIB].map(|it| policy.short_of(it)), [GIB, 128 * MIB, 0]);
    }

    #[test]
    fn no_slack_and_unlimited_slack_mean_what_they_say() {
        assert_eq!(with("slack:0").stream_budget(GIB), GIB);
        assert!(with("slack:unlimited").budget(Peaks::default(), GIB) > MAX_BYTES);
    }

    #[test]
    fn reservations_turn_modest_when_there_are_many() {
        assert_eq!(with("").reservation_len(MIB, (8 << 40) - 1), CARD);
        let modest = [MIB, GIB, 8 * GIB].map(|len| with("").reservation_len(len, 8 << 40));
        assert_eq!(modest, [512 * MIB, 16 * GIB, CARD]);
    }

    #[test]
    fn mid_size_requests_share_a_segment() {
        let lens = [1, MIB, MIB + 1, 8 * MIB, 8 * MIB + 1].map(|len| segment_len(len) / MIB);
        assert_eq!(lens, [2, 2, 16, 16, 10]);
    }

    #[test]
    fn an_oversize_block_goes_whole_only_to_a_request_of_nearly_its_size() {
        let (policy, block) = (with("max_split_size_mb:64"), 64 * MIB + UNSPLIT_WASTE);
        assert!(policy.may_take_whole(64 * MIB, block - 1));
        assert!(!policy.may_take_whole(64 * MIB, block));
        assert!(!policy.may_take_whole(62 * MIB, 64 * MIB));
    }
}
