//! The trade-offs: how large chunks are, and when to create one rather than move one.
//!
//! The waste that no move can mend is the free part of the chunks at the edges of live blocks. Most
//! jobs have some 10 to 25 such edges at their peak, so waste goes with the size of a chunk. The
//! driver charges by the chunk, so time goes with its inverse.

use super::labels::{Pool, SMALL_REQUEST};
use super::private::PoolTerms;
use crate::backend::Backend;
use crate::settings::{Settings, Slack, UNSPLIT_WASTE};
use crate::stats::SizeClass;
use crate::units::{MAX_BYTES, MIB};

/// A new chunk is at most the peak of live bytes over this, within the next bounds.
const CHUNKS_IN_PEAK: usize = 96;
/// Smaller chunks would save less than the fixed slack, and cost twice the driver calls.
const LEAST_CHUNK: usize = 8 * MIB;
/// Larger chunks strand too much among blocks of ordinary size.
pub(super) const USUAL_CHUNK: usize = 16 * MIB;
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

/// A chunk is at most a private pool's own limit over this.
const CHUNKS_IN_POOL: usize = 256;
/// Each chunk of an export is a descriptor, and one message on a socket takes only 253.
const CHUNKS_IN_EXPORT: usize = 32;

/// Added to any slack but none, so that a small job can settle too.
const FIXED_SLACK: usize = 48 * MIB;
/// Moving this many bytes earns one byte of slack. Slack that is spent on the first few moves is
/// not there for the ones that turn out to repeat.
const RENT_PER_BYTE: usize = 4;
/// The driver refuses the last of what it calls free, and a refusal costs every idle chunk. So this
/// much of the device is asked for only when there is nothing to move.
const LEFT_TO_DRIVER: usize = 16 * MIB;

#[derive(Default)]
pub(super) struct Policy {
    pub limit: Option<usize>,
    /// Above this many physical bytes, idle memory is given back.
    pub collect_above: Option<usize>,
    pub max_split: Option<usize>,
    slack: Slack,
    chunk_size: Option<usize>,
    history: History,
}

/// Since the last trim.
#[derive(Default)]
struct History {
    peak_live: usize,
    peak_held: usize,
    /// `peak_held` once a growth has raised it. What a trim left is cache, and no sign of waste.
    grown_to: usize,
    moved_bytes: usize,
    /// `peak_live` at the last growth, and for how many growths it had been the same.
    plateau: (usize, usize),
}

impl Policy {
    pub fn follow(&mut self, settings: &Settings, device_bytes: usize, backend: Backend) {
        (self.slack, self.chunk_size) = (settings.slack, settings.chunk_size);
        self.limit = settings.limit(device_bytes);
        let capacity = device_bytes.min(self.limit.unwrap_or(usize::MAX)) as f64;
        self.collect_above = settings.collection_threshold.map(|share| (capacity * share) as usize);
        self.max_split = settings.max_split_bytes().filter(|_| backend == Backend::Fallback);
    }

    /// Whether a request may have all of an oversize block: its own segment would be one too.
    pub fn may_take_whole(&self, len: usize, block_len: usize) -> bool {
        self.max_split.is_some_and(|most| segment_len(len) >= most)
            && block_len < len + UNSPLIT_WASTE
    }

    #[inline]
    pub fn note_live(&mut self, live: usize) {
        self.history.peak_live = self.history.peak_live.max(live);
    }

    pub fn note_growth(&mut self, held: usize, moved_bytes: usize) {
        let History { peak_live, plateau: (level, growths), .. } = self.history;
        self.history.plateau = (peak_live, if level < peak_live { 0 } else { growths + 1 });
        if held > self.history.peak_held {
            (self.history.peak_held, self.history.grown_to) = (held, held);
        }
        self.history.moved_bytes = self.history.moved_bytes.saturating_add(moved_bytes);
    }

    /// After a trim, an earlier peak is no licence to grow again.
    pub fn start_afresh(&mut self, live: usize, held: usize) {
        self.history = History { peak_live: live, peak_held: held, ..History::default() };
    }

    pub fn may_move(&self) -> bool {
        self.slack != Slack::Unlimited
    }

    /// The physical bytes up to which creating a chunk is better than moving one.
    pub fn budget(&self, live: usize) -> usize {
        let peak = self.history.peak_live.max(live);
        let earned = |most: usize| {
            self.history.peak_held.max(peak + most.min(self.history.moved_bytes / RENT_PER_BYTE))
        };
        let budget = self.most_slack(peak).map_or(usize::MAX, earned);
        budget.min(self.collect_above.unwrap_or(usize::MAX))
    }

    /// The most that a budget may be under `ceiling`, which is the limit or what the device has.
    pub fn short_of(&self, ceiling: usize) -> usize {
        if self.limit == Some(ceiling) { ceiling } else { ceiling.saturating_sub(LEFT_TO_DRIVER) }
    }

    /// What a stream with a rival may have, live and cached, before it moves its own chunks. The
    /// other half of the slack is for what its rivals waste.
    pub fn stream_budget(&self, peak: usize) -> usize {
        self.most_slack(peak).map_or(usize::MAX, |slack| peak + slack / 2)
    }

    fn most_slack(&self, peak: usize) -> Option<usize> {
        match self.slack {
            Slack::Unlimited => None,
            Slack::Fraction(0.0) => Some(0),
            Slack::Fraction(share) => Some((peak as f64 * share) as usize + FIXED_SLACK),
        }
    }

    /// The size of the large pool's new chunks for a request of `len` bytes, before rounding up to
    /// granules. `live` includes the request.
    pub fn chunk_len(&self, len: usize, live: usize, ceiling: usize) -> usize {
        if let Some(bytes) = self.chunk_size {
            return bytes;
        }
        let by_peak = (self.history.peak_live.max(live) / CHUNKS_IN_PEAK).max(LEAST_CHUNK);
        // Whoever sets a limit expects to come close to it.
        let room = ceiling.min(self.limit.map_or(usize::MAX, |limit| limit / 2));
        let bounded = power_of_two_within(by_peak.min(USUAL_CHUNK).min(room / CHUNKS_IN_ROOM));
        let usual = (bounded >> self.halvings(len, live)).max(1);
        let is_huge = len >= usual * CHUNKS_IN_HUGE_REQUEST;
        if is_huge && 2 * usual <= by_peak { 2 * usual } else { usual }
    }

    fn halvings(&self, len: usize, live: usize) -> usize {
        let History { peak_live, grown_to, plateau: (_, growths), .. } = self.history;
        let peak = peak_live.max(live - len);
        let is_rising = live > peak_live || growths < GROWTHS_TO_SETTLE;
        // Slack that was asked for is no sign of edges.
        let allowed = (peak / 100 + USUAL_WASTE).max(self.most_slack(peak).unwrap_or(MAX_BYTES));
        let excess = if is_rising { grown_to.saturating_sub(peak + allowed) } else { 0 };
        excess.div_ceil(WASTE_FOR_HALVING).min(MOST_HALVINGS)
    }
}

/// What a private pool's terms make of the `usual` size of new chunks, for a request of `len` bytes.
pub(super) fn private_chunk_len(usual: usize, len: usize, terms: &PoolTerms) -> usize {
    let most = terms.limit.map_or(usual, |limit| power_of_two_within(limit / CHUNKS_IN_POOL));
    let least = if terms.is_exportable { power_of_two_within(len / CHUNKS_IN_EXPORT) } else { 1 };
    usual.min(most).max(least)
}

/// By what factor a chunk that moves into a pool may differ from a new one. Smaller chunks make
/// every later move dearer, and larger ones are easily pinned, most of all by small blocks.
pub(super) fn size_tolerance(pool: Pool) -> usize {
    if pool.class() == SizeClass::Small { 1 } else { 8 }
}

/// The size of a new reservation for `len` bytes. Every private pool has its own, so a program
/// with thousands of graphs would run out of addresses if each were the size of the device.
pub(super) fn reservation_len(len: usize, reserved: usize, device_bytes: usize) -> usize {
    /// A sixteenth of a process's addresses.
    const PLENTY: usize = 8 << 40;
    let modest = (16 * len).max(64 * LEAST_CHUNK);
    if reserved < PLENTY { device_bytes } else { device_bytes.min(modest) }
}

/// Tensors are often whole multiples of such sizes, and chunks of two sizes can trade places.
fn power_of_two_within(bytes: usize) -> usize {
    1 << bytes.max(1).ilog2()
}

/// The size of a fallback segment for `len` bytes.
///
/// `cuMemAlloc` is slow, so small and middling requests share a segment. Sizes in whole small
/// segments also keep down the driver's own rounding, which it doesn't report.
pub(super) fn segment_len(len: usize) -> usize {
    const SMALL_SEGMENT: usize = 2 * SMALL_REQUEST;
    const SHARED_SEGMENT: usize = 16 * MIB;
    let is_middling = SMALL_REQUEST < len && len <= SHARED_SEGMENT / 2;
    if is_middling { SHARED_SEGMENT } else { len.next_multiple_of(SMALL_SEGMENT) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;
    const CARD: usize = 80 * GIB;

    fn with_slack(slack: Slack) -> Policy {
        Policy { slack, ..Policy::default() }
    }

    #[test]
    fn chunks_follow_the_peak_and_the_request() {
        let mib = |len, live| Policy::default().chunk_len(len, live, CARD) / MIB;
        assert_eq!([1535 * MIB, 1536 * MIB, 64 * GIB].map(|it| mib(2 * MIB, it)), [8, 16, 16]);
        assert_eq!([GIB - 1, GIB].map(|it| mib(it, 3 * GIB)), [16, 32]);
        assert_eq!(mib(GIB, 3 * GIB - 1), 16);
    }

    #[test]
    fn chunks_shrink_with_the_waste_while_the_peak_rises() {
        let peak = 2000 * MIB;
        let after = |waste, growths, slack| {
            let mut policy = with_slack(slack);
            policy.note_live(peak);
            (0..growths).for_each(|_| policy.note_growth(peak + waste * MIB, 0));
            [peak, peak + 1].map(|live| policy.chunk_len(2 * MIB, live, CARD) / MIB)
        };
        let usual = Slack::default();
        assert_eq!([68, 69, 85, 101, 999].map(|waste| after(waste, 8, usual)[0]), [16, 8, 4, 2, 2]);
        assert_eq!(after(999, 9, usual), [16, 2]);
        assert_eq!(
            [Slack::Fraction(0.5), Slack::Unlimited].map(|it| after(999, 1, it)),
            [[16; 2]; 2]
        );
    }

    #[test]
    fn chunks_shrink_with_the_room() {
        let mib = |limit, ceiling| {
            Policy { limit, ..Policy::default() }.chunk_len(2 * MIB, 8 * GIB, ceiling) / MIB
        };
        assert_eq!([64 * GIB, 63 * GIB, 8 * GIB].map(|it| mib(None, it)), [16, 8, 2]);
        assert_eq!(mib(Some(32 * GIB), 32 * GIB), 4);
    }

    #[test]
    fn a_pools_terms_bound_its_chunks() {
        let mib = |limit, is_exportable| {
            let terms = PoolTerms { limit, is_exportable, ..PoolTerms::default() };
            private_chunk_len(16 * MIB, 2 * GIB, &terms) / MIB
        };
        assert_eq!([mib(None, false), mib(Some(GIB), false), mib(Some(GIB), true)], [16, 4, 64]);
    }

    #[test]
    fn slack_is_earned_by_moves_up_to_the_setting() {
        let mut policy = with_slack(Slack::Fraction(0.25));
        assert_eq!(policy.budget(GIB), GIB);
        policy.note_growth(GIB, 400 * MIB);
        assert_eq!(policy.budget(GIB), GIB + 100 * MIB);
        policy.note_growth(GIB, 400 * GIB);
        assert_eq!(policy.budget(GIB), GIB + 304 * MIB);
        assert_eq!(policy.stream_budget(GIB), GIB + 152 * MIB);
        policy.start_afresh(MIB, 2 * MIB);
        assert_eq!(policy.budget(MIB), 2 * MIB);
    }

    #[test]
    fn a_budget_may_reach_the_limit_and_not_the_end_of_the_device() {
        let policy = Policy { limit: Some(GIB), ..Policy::default() };
        assert_eq!([GIB, 512 * MIB, MIB].map(|it| policy.short_of(it)), [GIB, 496 * MIB, 0]);
    }

    #[test]
    fn no_slack_and_unlimited_slack_mean_what_they_say() {
        assert_eq!(with_slack(Slack::Fraction(0.0)).stream_budget(GIB), GIB);
        assert_eq!(with_slack(Slack::Unlimited).budget(GIB), usize::MAX);
    }

    #[test]
    fn reservations_turn_modest_when_there_are_many() {
        assert_eq!(reservation_len(MIB, (8 << 40) - 1, CARD), CARD);
        let modest = [MIB, GIB, 8 * GIB].map(|len| reservation_len(len, 8 << 40, CARD));
        assert_eq!(modest, [512 * MIB, 16 * GIB, CARD]);
    }

    #[test]
    fn middling_requests_share_a_segment() {
        let lens = [1, MIB, MIB + 1, 8 * MIB, 8 * MIB + 1].map(|len| segment_len(len) / MIB);
        assert_eq!(lens, [2, 2, 16, 16, 10]);
    }

    #[test]
    fn an_oversize_block_goes_whole_only_to_a_request_of_nearly_its_size() {
        let policy = Policy { max_split: Some(64 * MIB), ..Policy::default() };
        let block = 64 * MIB + UNSPLIT_WASTE;
        assert!(policy.may_take_whole(64 * MIB, block - 1));
        assert!(!policy.may_take_whole(64 * MIB, block));
        assert!(!policy.may_take_whole(62 * MIB, 64 * MIB));
    }
}
