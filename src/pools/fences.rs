//! How freed memory passes from one stream to all: cached, then behind a fence, then idle.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Pools;
use super::blocks::{Epoch, Pool, State};
use crate::driver::{Outcome, RawStream};
use crate::interval_map::IntervalId;
use crate::streams::{Fence, StreamId, StreamOwner};

/// A stream with this many fences outstanding gets no more just to pass its cache on. Blocks of
/// different epochs don't merge, so each fence breaks the cache up a little.
const MAX_SPECULATIVE_FENCES: usize = 8;

/// What the passing of a fence sets free.
pub(super) enum Cargo {
    /// The stream's cached blocks of this epoch.
    Frees(Epoch),
    Vacated(SmallVec<[IntervalId; 4]>),
}

/// Where a stream's next free goes.
#[derive(Default)]
pub(super) struct Frees {
    pub epoch: Epoch,
    /// Whether any block has been cached in this epoch.
    pub any: bool,
}

impl Pools {
    pub fn open_stream(&mut self, raw: RawStream, owner: Option<StreamOwner>) -> StreamId {
        // A program that keeps making streams may never take the slow path, so tidy up here.
        for closed in self.streams.ids() {
            if self.streams.is_closing(closed) {
                let _ = self.collect(closed);
            }
        }
        let stream = self.streams.open(raw, owner);
        self.blocks.add_stream(stream);
        self.frees.resize_with(self.frees.len().max(stream.0 as usize + 1), Frees::default);
        stream
    }

    /// The stream has one more handle.
    pub fn join_stream(&mut self, stream: StreamId) {
        self.streams.add_user(stream);
    }

    /// One of the stream's handles or blocks has gone.
    #[inline]
    pub fn leave_stream(&mut self, stream: StreamId) {
        if self.streams.remove_user(stream) {
            self.close_stream(stream);
        }
    }

    #[cold]
    fn close_stream(&mut self, stream: StreamId) {
        // If the driver won't say what has passed, the fence below covers it all.
        let _ = self.collect(stream);
        self.fence_frees(stream);
        self.streams.close(stream);
    }

    /// The state of a block that the stream frees now.
    #[inline]
    pub(super) fn newly_cached(&mut self, stream: StreamId) -> State {
        let frees = &mut self.frees[stream.0 as usize];
        frees.any = true;
        State::Cached(stream, frees.epoch)
    }

    /// Takes in what the streams but `except` have finished with, and fences what they haven't, so
    /// that a later call can take that in.
    pub(super) fn collect_all(&mut self, except: Option<StreamId>) -> Outcome {
        for stream in self.streams.ids().filter(|&stream| Some(stream) != except) {
            self.collect(stream)?;
            if self.streams.fence_count(stream) < MAX_SPECULATIVE_FENCES {
                self.fence_frees(stream);
            }
        }
        Ok(())
    }

    /// Makes idle all that the stream has finished with.
    pub(super) fn collect(&mut self, stream: StreamId) -> Outcome {
        if self.has_unfinished(stream) && self.pass_fences(stream)? {
            self.make_idle(stream, None);
        }
        Ok(())
    }

    /// Acts on the stream's fences that have passed. Says whether the stream has no work at all.
    pub(super) fn pass_fences(&mut self, stream: StreamId) -> Outcome<bool> {
        let mut passed = SmallVec::<[_; 4]>::new();
        let is_idle = self.streams.poll(stream, |cargo| passed.push(cargo))?;
        for cargo in passed {
            match cargo {
                Cargo::Frees(epoch) => self.make_idle(stream, Some(epoch)),
                Cargo::Vacated(ids) => self.abandon(&ids),
            }
        }
        Ok(is_idle)
    }

    /// For each stream with unfinished frees or moves, a fence behind them all. The stream with the
    /// most to give comes first.
    pub fn all_fences(&mut self) -> Vec<Arc<Fence>> {
        let streams = self.unfinished_streams();
        streams.into_iter().filter_map(|stream| self.final_fence(stream)).collect()
    }

    /// The first of [`Self::all_fences`], but `own` comes last: it can use its cache as it is.
    pub(super) fn next_fence(&mut self, own: StreamId) -> Option<Arc<Fence>> {
        let stream = self.unfinished_streams().into_iter().min_by_key(|&stream| stream == own)?;
        self.final_fence(stream)
    }

    /// No fewer than the streams that there may be to wait for.
    pub fn stream_slots(&self) -> usize {
        self.frees.len()
    }

    fn unfinished_streams(&self) -> Vec<StreamId> {
        let mut streams: Vec<_> =
            self.streams.ids().filter(|&id| self.has_unfinished(id)).collect();
        streams.sort_by_cached_key(|&stream| Reverse(self.cached_bytes(stream)));
        streams
    }

    fn final_fence(&mut self, stream: StreamId) -> Option<Arc<Fence>> {
        self.fence_frees(stream);
        self.streams.last_fence(stream)
    }

    pub(super) fn cached_bytes(&self, stream: StreamId) -> usize {
        let entries = Pool::ALL.map(|pool| self.blocks.cached(pool, stream).at_least(0));
        entries.into_iter().flatten().map(|entry| entry.len).sum()
    }

    /// Turns vacated addresses into holes. No work uses them any more.
    pub(super) fn abandon(&mut self, vacated: &[IntervalId]) {
        for &id in vacated {
            self.backing.abandon(self.blocks.map().span(id));
            self.blocks.set_state(id, State::Hole);
        }
        // What fails stays in the backlog, and is reported when it stands in the way.
        let _ = self.backing.flush();
    }

    fn has_cache(&self, stream: StreamId) -> bool {
        Pool::ALL.iter().any(|&pool| !self.blocks.cached(pool, stream).is_empty())
    }

    fn has_unfinished(&self, stream: StreamId) -> bool {
        self.has_cache(stream) || self.streams.fence_count(stream) > 0
    }

    /// Puts a fence behind the frees that have none, and starts a new epoch.
    fn fence_frees(&mut self, stream: StreamId) {
        let has_cache = self.has_cache(stream);
        let frees = &mut self.frees[stream.0 as usize];
        if frees.any && has_cache {
            self.streams.fence(stream, Cargo::Frees(frees.epoch));
            *frees = Frees { epoch: frees.epoch.wrapping_add(1), any: false };
        }
    }

    /// Makes idle the stream's cached blocks of one epoch, or of all.
    fn make_idle(&mut self, stream: StreamId, epoch: Option<Epoch>) {
        for pool in Pool::ALL {
            let cached = self.blocks.cached(pool, stream).at_least(0);
            for id in cached.map(|entry| entry.id).collect::<Vec<_>>() {
                let state = self.blocks.map().value(id).state;
                if epoch.is_none_or(|epoch| state == State::Cached(stream, epoch)) {
                    self.blocks.set_state(id, State::Idle);
                }
            }
        }
    }
}
