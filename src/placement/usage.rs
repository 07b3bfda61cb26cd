//! How the job has used memory so far, as far as placement goes by that.

use crate::types::StreamId;
use crate::units::MIB;

/// Collecting the caches takes a few driver calls, which this many allocations hardly notice. Without
/// a pause, threads would also take each other's caches away for ever.
const ALLOCATIONS_BETWEEN_COLLECTIONS: u64 = 128;
/// Growing by this much takes far longer than collecting the caches.
const HANDED_OVER_BETWEEN_COLLECTIONS: usize = 8 * MIB;
/// A phase has ended once the live bytes have fallen to its peak over this.
const PHASE_FALL: usize = 8;

/// Since the last trim or sleep.
#[derive(Clone, Copy, Default)]
pub(super) struct Peaks {
    pub live: usize,
    pub held: usize,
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
    /// Its live peak leaves out the current phase.
    peaks: Peaks,
    phase_peak: usize,
    has_phase_missed: bool,
    streams: Vec<StreamUsage>,
    /// The last stream to take a large idle block, or to miss.
    last_taker: StreamId,
    allocations: u64,
    /// Their number at the last takeover, and at the start of the phase.
    last_takeover: u64,
    phase_start: u64,
    /// The bytes that have changed their stream since those were last collected.
    handed_over: usize,
    /// With fewer live bytes than this, the device's headroom can be given back. 0 if that is free.
    owes_headroom_below: usize,
    /// As of the last growth, and only if room was short then.
    tight_chunk_len: Option<usize>,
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

    /// The slot is for a new stream, or for none.
    pub fn reset_stream(&mut self, stream: StreamId) {
        self.streams.resize(self.streams.len().max(stream.0 as usize + 1), StreamUsage::default());
        self.streams[stream.0 as usize] = StreamUsage::default();
    }

    /// A block becomes live, or stops being so.
    #[inline(always)]
    pub fn count_live(&mut self, stream: StreamId, len: usize, is_live: bool) {
        let own = &mut self.streams[stream.0 as usize];
        if is_live {
            (self.live, own.live) = (self.live + len, own.live + len);
            (self.phase_peak, own.peak) = (self.phase_peak.max(self.live), own.peak.max(own.live));
            self.allocations += 1;
        } else {
            (self.live, own.live) = (self.live - len, own.live - len);
        }
    }

    /// A live block changes its stream.
    pub fn hand_over(&mut self, from: StreamId, to: StreamId, len: usize) {
        self.count_live(from, len, false);
        self.count_live(to, len, true);
        self.handed_over += len;
    }

    /// Whether it is time to collect what has changed its stream. If so, the count starts again.
    #[inline]
    pub fn take_handed_over(&mut self) -> bool {
        self.handed_over >= HANDED_OVER_BETWEEN_COLLECTIONS
            && std::mem::take(&mut self.handed_over) > 0
    }

    /// Memory that is kept in place raises the peak as live blocks do.
    pub fn note_in_use(&mut self, bytes: usize) {
        self.peaks.live = self.peaks.live.max(bytes);
    }

    pub fn note_growth(&mut self, held: usize) {
        self.peaks.held = self.peaks.held.max(held);
    }

    pub fn note_room(&mut self, tight_chunk_len: Option<usize>) {
        self.tight_chunk_len = tight_chunk_len;
    }

    /// This many bytes of the device's headroom are held.
    pub fn owe_headroom(&mut self, bytes: usize) {
        self.owes_headroom_below =
            if bytes > 0 && self.live > 0 { self.live.saturating_sub(bytes) + 1 } else { 0 };
    }

    #[inline(always)]
    pub fn owes_headroom(&self) -> bool {
        self.live < self.owes_headroom_below
    }

    /// After a sleep, an earlier peak is no licence to grow again.
    pub fn reset_peaks(&mut self, in_use: usize, held: usize) {
        self.peaks = Peaks { live: in_use, held };
        (self.phase_peak, self.tight_chunk_len) = (self.live, None);
    }

    /// After a trim, nothing earlier counts.
    pub fn reset(&mut self, in_use: usize, held: usize) {
        self.reset_peaks(in_use, held);
        self.streams.iter_mut().for_each(|stream| stream.peak = stream.live);
    }

    pub fn note_miss(&mut self) {
        self.has_phase_missed = true;
    }

    /// Whether nearly all that was live has been freed, and it is time to collect the caches. Those
    /// that have served a whole phase are left as they are.
    #[inline(always)]
    pub fn has_phase_ended(&self) -> bool {
        self.live < self.phase_peak / PHASE_FALL
            && self.has_phase_missed
            && self.is_long_after(self.phase_start)
    }

    pub fn begin_phase(&mut self, stream: StreamId) {
        (self.peaks, self.has_phase_missed) = (self.peaks(), false);
        (self.phase_peak, self.phase_start) = (self.live, self.allocations);
        (self.last_taker, self.last_takeover) = (stream, self.allocations);
    }

    /// Whether the stream can take an idle block with no regard for the others.
    #[inline]
    pub fn is_alone(&self, stream: StreamId) -> bool {
        self.last_taker == stream && !self.stream(stream).has_competitor
    }

    /// The stream that `stream` takes over from, if it is time to collect that one's cache.
    pub fn due_takeover(&self, stream: StreamId) -> Option<StreamId> {
        Some(self.last_taker).filter(|&it| it != stream && self.is_long_after(self.last_takeover))
    }

    pub fn note_takeover(&mut self) {
        self.last_takeover = self.allocations;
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

    #[inline(always)]
    pub fn tight_chunk_len(&self) -> Option<usize> {
        self.tight_chunk_len
    }

    /// Whether the live bytes are as far below their peak as at the end of a phase.
    pub(super) fn has_shrunk(&self) -> bool {
        self.live < self.peaks().live / PHASE_FALL
    }

    pub(super) fn peaks(&self) -> Peaks {
        Peaks { live: self.peaks.live.max(self.phase_peak), ..self.peaks }
    }

    #[inline(always)]
    fn is_long_after(&self, mark: u64) -> bool {
        self.allocations - mark >= ALLOCATIONS_BETWEEN_COLLECTIONS
    }
}
