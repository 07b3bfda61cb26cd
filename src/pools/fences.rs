//! How freed memory passes from one stream to all: cached, then behind a fence, then idle.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::Pools;
use super::graphs::GraphId;
use super::labels::{Epoch, Pool, PoolId, PoolNumber, State};
use crate::driver::Outcome;
use crate::interval_map::IntervalId;
use crate::streams::{Fence, StreamId, Streams};
use crate::units::Address;

/// A stream with this many epochs outstanding gets no more just to pass its cache on. Blocks of
/// different epochs don't merge, so each fence breaks the cache up a little.
const MAX_SPECULATIVE_EPOCHS: usize = 8;

/// What the passing of a fence sets free.
pub(super) enum Cargo {
    /// The stream's cached blocks of this epoch.
    Frees(StreamId, Epoch),
    Vacated(SmallVec<[IntervalId; 4]>),
    /// One hold on each block.
    Holds(SmallVec<[IntervalId; 4]>),
    /// A graph that has been dropped.
    Graph(GraphId),
    /// An import that has been dropped, by its start.
    Import(Address),
    Nothing,
}

type Passed = SmallVec<[Cargo; 4]>;

impl Pools {
    /// The state of a block that the stream frees now, outside the memory of graphs.
    #[inline]
    pub(super) fn newly_cached(&mut self, stream: StreamId) -> State {
        self.streams.void_barrier();
        let account = self.account_mut(stream);
        account.has_freed = true;
        State::Cached(stream, account.epoch)
    }

    /// Puts `cargo` behind all the work that is queued on the stream now.
    pub(super) fn fence_now(&mut self, stream: StreamId, cargo: Cargo) {
        self.streams.mark(stream);
        self.streams.fence(stream, cargo);
    }

    /// From now on, each fence is behind the work of every known stream.
    pub fn fence_all_streams(&mut self) {
        self.streams.fence_all_streams();
    }

    /// Such a fence, behind what is queued now. `None` if a capture is in the way.
    pub fn fence_everything(&mut self) -> Outcome<Option<Fence>> {
        self.streams.void_barrier();
        self.streams.barrier()
    }

    /// Whether a wait for the whole device would break a capture that we can know of.
    pub fn sees_a_capture(&self) -> Outcome<bool> {
        self.streams.sees_a_capture()
    }

    /// Takes in what the streams have finished with. `own` keeps the cache that has no fence yet:
    /// it can use it as it is.
    pub(super) fn collect_all(&mut self, own: Option<StreamId>) -> Outcome {
        self.settle_unused_streams();
        for stream in self.streams.ids() {
            if Some(stream) == own {
                self.pass_recorded_fences(stream)?;
            } else {
                self.collect(stream)?;
            }
        }
        self.pass_loose_fences(usize::MAX)?;
        self.dissolve_lingering_pools();
        Ok(())
    }

    /// Fences the caches of all streams but `own`, so that a later call can take them in.
    pub(super) fn fence_caches(&mut self, own: Option<StreamId>) {
        self.streams.ids().filter(|&it| Some(it) != own).for_each(|it| self.fence_cache(it));
    }

    pub(super) fn fence_cache(&mut self, stream: StreamId) {
        if self.account(stream).fenced_epochs < MAX_SPECULATIVE_EPOCHS {
            self.fence_frees(stream);
        }
    }

    /// Makes idle all that the stream has finished with.
    pub(super) fn collect(&mut self, stream: StreamId) -> Outcome {
        // The stream itself is touched only if need be: it may be another thread's.
        if !self.account(stream).has_freed && self.streams.is_sealed(stream) {
            self.pass_recorded_fences(stream)?;
        } else if self.has_unfinished(stream) && self.pass_fences(stream)? {
            self.make_idle(stream, None);
            self.account_mut(stream).appetite.has_rival = false;
        }
        Ok(())
    }

    /// Acts on the stream's fences that have passed. Says whether the stream has no work at all.
    pub(super) fn pass_fences(&mut self, stream: StreamId) -> Outcome<bool> {
        self.unload(|streams, passed| streams.poll(stream, passed))
    }

    /// Like [`Self::pass_fences`], but records no event.
    pub(super) fn pass_recorded_fences(&mut self, stream: StreamId) -> Outcome {
        self.unload(|streams, passed| streams.poll_fences(stream, passed))
    }

    pub(super) fn pass_loose_fences(&mut self, count: usize) -> Outcome {
        self.unload(|streams, passed| streams.poll_loose(count, passed))
    }

    /// Acts on what `poll` finds, even if it then fails.
    fn unload<T: Default>(
        &mut self,
        poll: impl FnOnce(&mut Streams<Cargo>, &mut Passed) -> Outcome<T>,
    ) -> Outcome<T> {
        if self.is_growing {
            return Ok(T::default());
        }
        let mut passed = Passed::new();
        let outcome = poll(&mut self.streams, &mut passed);
        for cargo in passed {
            match cargo {
                Cargo::Frees(stream, epoch) => {
                    self.account_mut(stream).fenced_epochs -= 1;
                    self.make_idle(stream, Some(epoch));
                }
                Cargo::Vacated(ids) => self.abandon(&ids),
                Cargo::Holds(ids) => ids.into_iter().for_each(|id| self.release_hold(id)),
                Cargo::Graph(graph) => self.forget_graph(graph),
                Cargo::Import(start) => self.pass_import_fence(start),
                Cargo::Nothing => {}
            }
        }
        outcome
    }

    /// Fences behind all the unfinished frees and moves that can be waited for. The stream with the
    /// most to give comes first. With `only`, streams that have nothing for that pool are left out.
    pub fn all_fences(&mut self, only: Option<PoolNumber>) -> Outcome<Vec<Fence>> {
        let mut fences = Vec::new();
        for stream in self.unfinished_streams(only) {
            fences.extend(self.final_fence(stream)?);
        }
        fences.extend(self.streams.loose_fences());
        Ok(fences)
    }

    /// The first of [`Self::all_fences`], but `own` comes last: it can use its cache as it is.
    pub(super) fn next_fence(
        &mut self,
        own: StreamId,
        only: Option<PoolNumber>,
    ) -> Outcome<Option<Fence>> {
        for stream in self.unfinished_streams(only).into_iter().filter(|&stream| stream != own) {
            if let Some(fence) = self.final_fence(stream)? {
                return Ok(Some(fence));
            }
        }
        let loose = self.streams.loose_fences().next();
        let is_no_help = only.is_some_and(|number| !self.has_unfinished_in(number, own));
        if loose.is_some() || is_no_help { Ok(loose) } else { self.final_fence(own) }
    }

    /// No fewer than the fences that a request may have to wait for, if no other thread adds any.
    pub fn most_fences(&self) -> usize {
        self.accounts.len() + self.streams.loose_fences().len()
    }

    fn unfinished_streams(&self, only: Option<PoolNumber>) -> Vec<StreamId> {
        let is_unfinished = |&id: &StreamId| {
            self.has_unfinished(id) && only.is_none_or(|number| self.has_unfinished_in(number, id))
        };
        let mut streams: Vec<_> = self.streams.ids().filter(is_unfinished).collect();
        streams.sort_by_cached_key(|&stream| Reverse(self.cached_bytes(stream)));
        streams
    }

    pub(super) fn final_fence(&mut self, stream: StreamId) -> Outcome<Option<Fence>> {
        self.fence_frees(stream);
        self.streams.seal_by_all_means(stream)?;
        Ok(self.streams.last_fence(stream))
    }

    pub(super) fn cached_bytes(&self, stream: StreamId) -> usize {
        self.private.ordered.iter().map(|&pool| self.blocks.cached(pool, stream).bytes()).sum()
    }

    /// Turns vacated addresses into holes. No work uses them any more. They hold no memory, so their
    /// unmapping waits for the next growth or trim.
    pub(super) fn abandon(&mut self, vacated: &[IntervalId]) {
        for &id in vacated {
            self.backing.abandon(self.blocks.map().span(id));
            self.blocks.set_state(id, State::Hole);
        }
    }

    pub(super) fn has_cache(&self, stream: StreamId) -> bool {
        self.private.ordered.iter().any(|&pool| !self.blocks.cached(pool, stream).is_empty())
    }

    pub(super) fn has_cache_in(&self, number: PoolNumber, stream: StreamId) -> bool {
        let pools = PoolId::ordinary(number).both();
        self.private.ordered.contains(&pools[0])
            && pools.iter().any(|&it| !self.blocks.cached(it, stream).is_empty())
    }

    fn has_unfinished_in(&self, number: PoolNumber, stream: StreamId) -> bool {
        let is_its = |&id: &IntervalId| self.blocks.map().value(id).pool.id().number() == number;
        self.has_cache_in(number, stream)
            || self.streams.cargo(stream).any(|cargo| match cargo {
                Cargo::Holds(ids) => ids.iter().any(is_its),
                Cargo::Graph(_) => true,
                _ => false,
            })
    }

    pub(super) fn has_unfinished(&self, stream: StreamId) -> bool {
        self.has_cache(stream) || self.streams.is_awaited(stream)
    }

    /// Puts a fence behind the frees that have none, and starts a new epoch.
    pub(super) fn fence_frees(&mut self, stream: StreamId) {
        let has_cache = self.has_cache(stream);
        let account = self.account_mut(stream);
        if account.has_freed && has_cache {
            let ended = account.epoch;
            (account.epoch, account.has_freed) = (ended.wrapping_add(1), false);
            account.fenced_epochs += 1;
            self.streams.fence(stream, Cargo::Frees(stream, ended));
        }
    }

    /// Makes idle the stream's cached blocks of one epoch, or of all.
    fn make_idle(&mut self, stream: StreamId, epoch: Option<Epoch>) {
        for index in 0..self.private.ordered.len() {
            self.make_idle_in(self.private.ordered[index], stream, epoch);
        }
    }

    pub(super) fn make_idle_in(&mut self, pool: Pool, stream: StreamId, epoch: Option<Epoch>) {
        let cached = self.blocks.cached(pool, stream).at_least(0);
        for id in cached.map(|entry| entry.id).collect::<Vec<_>>() {
            let state = self.blocks.map().value(id).state;
            if epoch.is_none_or(|epoch| state == State::Cached(stream, epoch)) {
                self.blocks.set_state(id, State::Idle);
            }
        }
    }
}
