//! Which of a stream's cached blocks are behind which fence.
//!
//! A stream's epoch ends when a fence is put behind its frees. Blocks of different epochs don't merge,
//! so one that will soon be idle is never held back by a later free next to it.

use crate::types::{Epoch, StreamId};

#[derive(Clone, Copy, Default)]
struct StreamCache {
    current: Epoch,
    has_frees: bool,
    /// The earlier epochs whose fences have not passed.
    fenced: usize,
}

/// Every free is in an epoch that is current or fenced. An epoch with no free doesn't end.
#[derive(Default)]
pub(crate) struct Epochs(Vec<StreamCache>);

impl Epochs {
    /// A slot that is used again goes on counting.
    pub fn add_stream(&mut self, stream: StreamId) {
        self.0.resize(self.0.len().max(stream.0 as usize + 1), StreamCache::default());
    }

    /// Gives the epoch of a block that the stream frees now.
    #[inline]
    pub fn note_free(&mut self, stream: StreamId) -> Epoch {
        let cache = &mut self.0[stream.0 as usize];
        cache.has_frees = true;
        cache.current
    }

    /// The current epoch, if it has a free.
    pub fn unfenced(&self, stream: StreamId) -> Option<Epoch> {
        let cache = self.0[stream.0 as usize];
        cache.has_frees.then_some(cache.current)
    }

    pub fn fenced(&self, stream: StreamId) -> usize {
        self.0[stream.0 as usize].fenced
    }

    /// Ends the current epoch if it has a free, and gives it for the caller to fence.
    pub fn end(&mut self, stream: StreamId) -> Option<Epoch> {
        let (ended, fenced) = (self.unfenced(stream)?, self.fenced(stream) + 1);
        self.0[stream.0 as usize] =
            StreamCache { current: ended.wrapping_add(1), has_frees: false, fenced };
        Some(ended)
    }

    /// The fence of the oldest ended epoch has passed.
    pub fn note_passed(&mut self, stream: StreamId) {
        self.0[stream.0 as usize].fenced -= 1;
    }
}
