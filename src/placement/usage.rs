//! How the job has used memory so far, as far as placement goes by that.

use crate::types::{SMALL_REQUEST, StreamId};
use crate::units::MIB;

/// The largest mid-size block.
pub(super) const MID_SIZE: usize = 16 * MIB;
/// "Few" and "seldom" mean at most one byte in this many.
const RARITY: u64 = 8;
/// Collecting takes a few driver calls, which this many allocations hardly notice. Without a pause,
/// threads would also take each other's caches away for ever.
const ALLOCATIONS_BETWEEN_TAKEOVERS: usize = 128;

#[inline(always)]
pub(super) fn is_mid_size(len: usize) -> bool {
    (SMALL_REQUEST + 1..=MID_SIZE).contains(&len)
}

/// Since the last trim or sleep.
#[derive(Clone, Copy, Default)]
pub(super) struct Peaks {
    pub live: usize,
    pub held: usize,
    /// `held` once a growth has raised it. What a trim left is cache, and no sign of waste.
    pub grown_to: usize,
    pub moved_bytes: usize,
    /// `live` at the last growth, and for how many growths it had been the same.
    pub plateau: (usize, usize),
}

/// Bytes since the last trim.
#[derive(Default)]
struct SizeHistory {
    allocated: u64,
    mid_size: u64,
    mid_size_freed: u64,
    /// As of the last miss.
    has_survivors: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct StreamUsage {
    pub live: usize,
    /// Since the last trim.
    pub peak: usize,
    /// Whether another stream has taken idle memory while this one had a cache, since this one was
    /// last found idle.
    pub has_competitor: bool,
}

/// The live bytes are the sum of the streams', and no peak is below them. Blocks that sleep count as
/// freed.
#[derive(Default)]
pub(crate) struct Usage {
    live: usize,
    peaks: Peaks,
    sizes: SizeHistory,
    streams: Vec<StreamUsage>,
    /// The last stream to take a large idle block, or to miss.
    last_taker: StreamId,
    allocations_since_takeover: usize,
}

impl Usage {
    #[inline]
    pub fn live(&self) -> usize {
        self.live
    }

    #[inline]
    pub fn stream(&self, stream: StreamId) -> StreamUsage {
        self.streams[stream.0 as usize]
    }

    /// The stream has no live block, and starts with no past.
    pub fn reset_stream(&mut self, stream: StreamId) {
        self.streams.resize(self.streams.len().max(stream.0 as usize + 1), StreamUsage::default());
        self.streams[stream.0 as usize] = StreamUsage::default();
    }

    /// A block becomes live, or stops being so.
    #[inline(always)]
    pub fn count_live(&mut self, stream: StreamId, len: usize, is_live: bool) {
        let (own, sizes) = (&mut self.streams[stream.0 as usize], &mut self.sizes);
        let add = |sum: &mut u64, len| *sum = sum.wrapping_add(len as u64);
        let mid_size = if is_mid_size(len) { len } else { 0 };
        if is_live {
            (self.live, own.live) = (self.live + len, own.live + len);
            (self.peaks.live, own.peak) = (self.peaks.live.max(self.live), own.peak.max(own.live));
            add(&mut sizes.allocated, len);
            add(&mut sizes.mid_size, mid_size);
            self.allocations_since_takeover += 1;
        } else {
            (self.live, own.live) = (self.live - len, own.live - len);
            add(&mut sizes.mid_size_freed, mid_size);
        }
    }

    /// Memory that is kept in place raises the peak as live blocks do.
    pub fn note_in_use(&mut self, bytes: usize) {
        self.peaks.live = self.peaks.live.max(bytes);
    }

    pub fn note_growth(&mut self, held: usize, moved_bytes: usize) {
        let peaks @ &mut Peaks { live, plateau: (level, growths), .. } = &mut self.peaks;
        peaks.plateau = (live, if level < live { 0 } else { growths + 1 });
        peaks.moved_bytes = peaks.moved_bytes.saturating_add(moved_bytes);
        if held > peaks.held {
            (peaks.held, peaks.grown_to) = (held, held);
        }
    }

    /// After a sleep, an earlier peak is no licence to grow again.
    pub fn reset_peaks(&mut self, in_use: usize, held: usize) {
        self.peaks = Peaks { live: in_use, held, ..Peaks::default() };
    }

    /// After a trim, nothing earlier counts.
    pub fn reset(&mut self, in_use: usize, held: usize) {
        self.reset_peaks(in_use, held);
        self.sizes = SizeHistory::default();
        self.streams.iter_mut().for_each(|stream| stream.peak = stream.live);
    }

    /// Judges anew whether the job has had a chunk's worth of mid-size blocks, and they are few and
    /// seldom freed.
    pub fn note_miss(&mut self) {
        let SizeHistory { allocated, mid_size, mid_size_freed, .. } = self.sizes;
        self.sizes.has_survivors = (MID_SIZE as u64..=allocated / RARITY).contains(&mid_size)
            && mid_size_freed <= mid_size / RARITY;
    }

    /// Whether the stream can take an idle block with no regard for the others.
    #[inline]
    pub fn is_alone(&self, stream: StreamId) -> bool {
        self.last_taker == stream && !self.stream(stream).has_competitor
    }

    /// The stream that `stream` takes over from, if it is time to collect that one's cache.
    pub fn due_takeover(&self, stream: StreamId) -> Option<StreamId> {
        let is_due = self.allocations_since_takeover >= ALLOCATIONS_BETWEEN_TAKEOVERS;
        Some(self.last_taker).filter(|&last| is_due && last != stream)
    }

    pub fn note_takeover(&mut self) {
        self.allocations_since_takeover = 0;
    }

    /// The stream is about to take a large idle block, or has missed.
    pub fn note_taker(&mut self, stream: StreamId, has_cache: bool) {
        if std::mem::replace(&mut self.last_taker, stream) != stream && has_cache {
            self.streams[stream.0 as usize].has_competitor = true;
        }
    }

    pub fn note_idle(&mut self, stream: StreamId) {
        self.streams[stream.0 as usize].has_competitor = false;
    }

    pub(super) fn peaks(&self) -> Peaks {
        self.peaks
    }

    #[inline(always)]
    pub(super) fn has_mid_size_survivors(&self) -> bool {
        self.sizes.has_survivors
    }
}
