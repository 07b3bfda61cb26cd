//! The trade-offs: how large chunks are, and when to create one rather than move one.
//!
//! The waste that no move can mend is the free part of the chunks at the edges of live blocks. Most
//! jobs have some 10 to 25 such edges at their peak, so waste goes with the size of a chunk. The
//! driver charges by the chunk, so time goes with its inverse.

use super::usage::Peaks;
use crate::settings::{Settings, Slack, UNSPLIT_WASTE};
use crate::stats::SizeClass;
use crate::types::{PoolOptions, SMALL_REQUEST};
use crate::units::{MAX_BYTES, MIB};

/// A new chunk is at most the peak of live bytes over this, within the next bounds.
const CHUNKS_IN_PEAK: usize = 96;
/// Smaller chunks would save less than the fixed slack, and cost twice the driver calls.
const LEAST_CHUNK: usize = 8 * MIB;
/// Larger chunks strand too much among blocks of ordinary size.
const USUAL_CHUNK: usize = 16 * MIB;
/// A request for this many chunks has few edges for its size, and gets chunks twice as large.
const CHUNKS_IN_HUGE_REQUEST: usize = 64;
/// A chunk is also at most the room over this, so that the edges stay well under 1% of the room.
const CHUNKS_IN_ROOM: usize = 4096;

/// Waste past a hundredth of the peak and this much shows that a job has unusually many edges.
const USUAL_WASTE: usize = 48 * MIB;
/// Chunks are halved for each such step beyond that, at most `MOST_HALVINGS` times.
const WASTE_FOR_HALVING: usize = 16 * MIB;
const MOST_HALVINGS: usize = 3;
/// Smaller chunks help only while the peak rises. It has stopped after this many growths without.
const GROWTHS_TO_SETTLE: usize = 8;

/// A chunk is at most a named pool's own limit over this.
const CHUNKS_IN_POOL: usize = 256;
/// Each chunk of an export is a descriptor, and one message on a socket takes only 253.
const CHUNKS_IN_EXPORT: usize = 32;

/// Added to any slack but none, so that a small job can settle too.
const FIXED_SLACK: usize = 48 * MIB;
/// Moving this many bytes earns one byte of slack. Slack that is spent on the first few moves is
/// not there for the ones that turn out to repeat.
const MOVED_FOR_A_BYTE: usize = 4;
/// The driver refuses the last of what it calls free, and a refusal costs every idle chunk. So this
/// much of the device is asked for only when there is nothing to move.
const LEFT_TO_DRIVER: usize = 16 * MIB;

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

    /// The most that could ever be held.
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

    /// The physical bytes up to which creating a chunk is better than moving one.
    pub(super) fn budget(&self, peaks: Peaks, live: usize) -> usize {
        let (peak, earned) = (peaks.live.max(live), peaks.moved_bytes / MOVED_FOR_A_BYTE);
        let budget = self.most_slack(peak).map(|most| peaks.held.max(peak + most.min(earned)));
        budget.into_iter().chain(self.collection_threshold()).min().unwrap_or(usize::MAX)
    }

    /// The most that a budget may be under `ceiling`, which is the limit or what the device has.
    pub(super) fn short_of(&self, ceiling: usize) -> usize {
        if self.limit() == Some(ceiling) { ceiling } else { ceiling.saturating_sub(LEFT_TO_DRIVER) }
    }

    /// What a stream with a competitor may have, live and cached, before it moves its own chunks. The
    /// other half of the slack is for what its competitors waste.
    pub(super) fn stream_budget(&self, peak: usize) -> usize {
        self.most_slack(peak).map_or(usize::MAX, |slack| peak + slack / 2)
    }

    /// The size of a large pool's new chunks for a request of `len` bytes, before rounding up to
    /// granules. `live` includes the request.
    pub(super) fn chunk_len(&self, peaks: Peaks, len: usize, live: usize, ceiling: usize) -> usize {
        if let Some(bytes) = self.settings.chunk_size {
            return bytes;
        }
        let by_peak = (peaks.live.max(live) / CHUNKS_IN_PEAK).max(LEAST_CHUNK);
        // Whoever sets a limit expects to come close to it.
        let room = ceiling.min(self.limit().map_or(usize::MAX, |limit| limit / 2));
        let bounded = power_of_two_within(by_peak.min(USUAL_CHUNK).min(room / CHUNKS_IN_ROOM));
        let usual = (bounded >> self.halvings(peaks, len, live)).max(1);
        let is_huge = len >= usual * CHUNKS_IN_HUGE_REQUEST;
        if is_huge && 2 * usual <= by_peak { 2 * usual } else { usual }
    }

    /// The size of a new reservation for `len` bytes. Every named pool has its own, so a program
    /// with thousands of graphs would run out of addresses if each were the size of the device.
    pub(super) fn reservation_len(&self, len: usize, reserved: usize) -> usize {
        /// A sixteenth of a process's addresses.
        const PLENTY: usize = 8 << 40;
        let modest = (16 * len).max(64 * LEAST_CHUNK);
        if reserved < PLENTY { self.device_bytes } else { self.device_bytes.min(modest) }
    }

    fn most_slack(&self, peak: usize) -> Option<usize> {
        match self.settings.slack {
            Slack::Unlimited => None,
            Slack::Fraction(0.0) => Some(0),
            Slack::Fraction(share) => Some((peak as f64 * share) as usize + FIXED_SLACK),
        }
    }

    fn halvings(&self, peaks: Peaks, len: usize, live: usize) -> usize {
        let peak = peaks.live.max(live - len);
        let is_rising = live > peaks.live || peaks.plateau.1 < GROWTHS_TO_SETTLE;
        // Slack that was asked for is no sign of edges.
        let allowed = (peak / 100 + USUAL_WASTE).max(self.most_slack(peak).unwrap_or(MAX_BYTES));
        let excess = if is_rising { peaks.grown_to.saturating_sub(peak + allowed) } else { 0 };
        excess.div_ceil(WASTE_FOR_HALVING).min(MOST_HALVINGS)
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
    fn chunks_follow_the_peak_and_the_request() {
        let mib = |len, live| with("").chunk_len(Peaks::default(), len, live, CARD) / MIB;
        assert_eq!([1535 * MIB, 1536 * MIB, 64 * GIB].map(|it| mib(2 * MIB, it)), [8, 16, 16]);
        assert_eq!([GIB - 1, GIB].map(|it| mib(it, 3 * GIB)), [16, 32]);
        assert_eq!(mib(GIB, 3 * GIB - 1), 16);
    }

    #[test]
    fn chunks_shrink_with_the_waste_while_the_peak_rises() {
        let peak = 2000 * MIB;
        let after = |waste, growths, slack| {
            let mut usage = Usage::default();
            usage.note_in_use(peak);
            (0..growths).for_each(|_| usage.note_growth(peak + waste * MIB, 0));
            [peak, peak + 1]
                .map(|live| with(slack).chunk_len(usage.peaks(), 2 * MIB, live, CARD) / MIB)
        };
        assert_eq!([68, 69, 85, 101, 999].map(|waste| after(waste, 8, "")[0]), [16, 8, 4, 2, 2]);
        assert_eq!(after(999, 9, ""), [16, 2]);
        assert_eq!(["slack:0.5", "slack:unlimited"].map(|it| after(999, 1, it)), [[16; 2]; 2]);
    }

    #[test]
    fn chunks_shrink_with_the_room() {
        let mib = |limit, ceiling| {
            with(limit).chunk_len(Peaks::default(), 2 * MIB, 8 * GIB, ceiling) / MIB
        };
        assert_eq!([64 * GIB, 63 * GIB, 8 * GIB].map(|it| mib("", it)), [16, 8, 2]);
        assert_eq!(mib("limit:32GiB", 32 * GIB), 4);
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
    fn slack_is_earned_by_moves_up_to_the_setting() {
        let (policy, mut usage) = (with("slack:0.25"), Usage::default());
        assert_eq!(policy.budget(usage.peaks(), GIB), GIB);
        usage.note_growth(GIB, 400 * MIB);
        assert_eq!(policy.budget(usage.peaks(), GIB), GIB + 100 * MIB);
        usage.note_growth(GIB, 400 * GIB);
        assert_eq!(policy.budget(usage.peaks(), GIB), GIB + 304 * MIB);
        assert_eq!(policy.stream_budget(GIB), GIB + 152 * MIB);
        usage.reset(MIB, 2 * MIB);
        assert_eq!(policy.budget(usage.peaks(), MIB), 2 * MIB);
    }

    #[test]
    fn a_budget_may_reach_the_limit_and_not_the_end_of_the_device() {
        let policy = with("limit:1GiB");
        assert_eq!([GIB, 512 * MIB, MIB].map(|it| policy.short_of(it)), [GIB, 496 * MIB, 0]);
    }

    #[test]
    fn no_slack_and_unlimited_slack_mean_what_they_say() {
        assert_eq!(with("slack:0").stream_budget(GIB), GIB);
        assert_eq!(with("slack:unlimited").budget(Peaks::default(), GIB), usize::MAX);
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
