//! Blocks that more than their own stream's work depends on.
//!
//! A block is tied to each other stream that uses it. At the free, each tie becomes a hold behind a
//! fence on that stream. A graph that captured the block has a hold too, and so has an export.
//! The block is pending until
//! its last hold has gone, and idle after that.

use smallvec::{SmallVec, smallvec};

use super::Pools;
use super::fences::Cargo;
use super::labels::State;
use crate::interval_map::IntervalId;
use crate::streams::{Fence, StreamId};

#[derive(Default)]
pub(super) struct Ties {
    pub streams: SmallVec<[StreamId; 2]>,
    pub holds: usize,
    /// Once the block is pending, the handle of its stream, which may be closed by now.
    pub home: u64,
}

impl Ties {
    pub fn is_empty(&self) -> bool {
        self.streams.is_empty() && self.holds == 0
    }
}

impl Pools {
    /// Notes that `user` has work on a live block, or will have until it is freed.
    pub fn record_stream(&mut self, id: IntervalId, user: StreamId) {
        self.hold_if_captured(id, user);
        if self.owner_of(id) != Some(user) && !self.tie(id).streams.contains(&user) {
            self.tie(id).streams.push(user);
            self.account_mut(user).needs += 1;
        }
    }

    /// The free that may need fences. `loose` are behind uses on streams that we don't know.
    #[cold]
    pub fn free_after(&mut self, id: IntervalId, loose: Vec<Fence>) {
        let Some(owner) = self.owner_of(id) else {
            return debug_assert!(false, "a block can be freed only once");
        };
        let pool = self.blocks.map().value(id).pool;
        if !self.private.is_asleep(pool) {
            self.count_free(self.posting(id), owner);
        }
        let is_reusable = self.free_in_capture(id, owner) || !pool.is_captured();
        if self.ties.contains_key(&id) || !loose.is_empty() || !is_reusable {
            self.make_pending(id, owner, loose);
        } else {
            self.complete(id, self.streams.handle(owner));
            if pool.is_captured() {
                self.blocks.set_state(id, State::Cached(owner, 0));
            } else {
                let cached = self.newly_cached(owner);
                self.blocks.set_state(id, cached);
                self.streams.mark(owner);
            }
        }
        self.leave_stream(owner);
    }

    fn make_pending(&mut self, id: IntervalId, owner: StreamId, loose: Vec<Fence>) {
        let mut users = std::mem::take(&mut self.tie(id).streams);
        for &user in &users {
            self.account_mut(user).needs -= 1;
            self.hold_if_captured(id, user);
        }
        users.retain(|&mut user| !self.streams.is_covered(user));
        users.push(owner);
        self.tie(id).holds += users.len() + loose.len();
        self.tie(id).home = self.streams.handle(owner);
        self.blocks.set_state(id, State::Pending);
        self.count_pending(id, 1);

        // Each new fence pays for a look at older ones, which keeps the events few. What the driver
        // won't say now, the slow path asks again.
        for user in users {
            self.fence_now(user, Cargo::Holds(smallvec![id]));
            let _ = self.pass_recorded_fences(user);
        }
        for fence in loose {
            self.streams.fence_at(fence, Cargo::Holds(smallvec![id]));
            let _ = self.pass_loose_fences(2);
        }
    }

    /// Ends the ties to a stream that will get no more work, once what it has is done.
    pub(super) fn untie_stream(&mut self, stream: StreamId) {
        let mut held = SmallVec::new();
        for (&id, ties) in self.ties.iter_mut().filter(|(_, it)| it.streams.contains(&stream)) {
            ties.streams.retain(|&mut user| user != stream);
            ties.holds += 1;
            held.push(id);
        }
        self.account_mut(stream).needs -= held.len();
        for &id in &held {
            self.hold_if_captured(id, stream);
        }
        if !held.is_empty() {
            self.fence_now(stream, Cargo::Holds(held));
        }
    }

    pub(super) fn release_hold(&mut self, id: IntervalId) {
        let ties = self.tie(id);
        ties.holds -= 1;
        if !ties.is_empty() {
            return;
        }
        let home = ties.home;
        self.ties.remove(&id);
        if let State::Tied(owner) = self.blocks.map().value(id).state {
            self.blocks.set_state(id, State::Live(owner));
            return;
        }
        self.count_pending(id, -1);
        self.complete(id, home);
        self.blocks.set_state(id, State::Idle);
    }

    /// The block's ties, for the caller to add to.
    pub(super) fn tie(&mut self, id: IntervalId) -> &mut Ties {
        if let State::Live(owner) = self.blocks.map().value(id).state {
            self.blocks.set_state(id, State::Tied(owner));
        }
        self.ties.entry(id).or_default()
    }

    fn count_pending(&mut self, id: IntervalId, sign: isize) {
        let map = self.blocks.map();
        if !self.private.is_asleep(map.value(id).pool) {
            self.backing.stats.pending_bytes.change(sign * map.span(id).len() as isize);
        }
    }

    fn complete(&mut self, id: IntervalId, handle: u64) {
        if self.private.is_asleep(self.blocks.map().value(id).pool) {
            self.count_sleeping_bytes(id, -1);
        } else {
            self.count_completion(self.posting(id), |_| handle);
        }
    }

    fn owner_of(&self, id: IntervalId) -> Option<StreamId> {
        match self.blocks.map().value(id).state {
            State::Live(owner) | State::Tied(owner) => Some(owner),
            _ => None,
        }
    }
}
