//! When a stream is opened, how long it is kept, and the end of them all.

use super::Pools;
use super::fences::Cargo;
use super::labels::Epoch;
use super::rivalry::Appetite;
use crate::driver::{Outcome, with_second_try};
use crate::error::{DriverError, Error, Result};
use crate::streams::{StreamId, StreamKey, StreamOwner};

/// What the pools know of a stream.
#[derive(Default)]
pub(super) struct Account {
    /// Where its next free goes.
    pub epoch: Epoch,
    /// Whether any block has been cached in this epoch.
    pub has_freed: bool,
    /// The earlier epochs whose fences have not passed.
    pub fenced_epochs: usize,
    pub is_thread_bound: bool,
    /// Its workspaces, and the blocks that are tied to it. Unlike its users, these keep it open
    /// only while it can get more work.
    pub needs: usize,
    pub appetite: Appetite,
}

impl Pools {
    pub fn open_stream(&mut self, key: StreamKey, owner: Option<StreamOwner>) -> StreamId {
        if self.streams.find(key).is_none() {
            // A program that keeps making streams may never take the slow path, so tidy up here.
            self.settle_unused_streams();
            for closed in self.streams.ids() {
                if self.streams.key(closed).is_none() {
                    let _ = self.collect(closed);
                }
            }
        }
        let stream = self.streams.open(key, owner);
        self.private.ordered.iter().for_each(|pool| self.blocks.add_stream(pool.id(), stream));
        let count = self.accounts.len().max(stream.0 as usize + 1);
        self.accounts.resize_with(count, Account::default);
        self.account_mut(stream).is_thread_bound = key.is_thread_bound();
        stream
    }

    #[inline]
    pub fn find_stream(&mut self, key: StreamKey) -> Option<StreamId> {
        self.streams.find_again(key)
    }

    /// The stream has one more handle.
    pub fn join_stream(&mut self, stream: StreamId) {
        self.streams.add_user(stream);
    }

    /// One of the stream's handles or blocks has gone.
    #[inline]
    pub fn leave_stream(&mut self, stream: StreamId) {
        if self.streams.remove_user(stream) {
            self.settle(stream);
        }
    }

    /// Gives up the handle at once, whatever the stream has. All streams must be fenced together:
    /// the fences on the others then stand in for those that it can no longer get.
    pub fn forget_stream(&mut self, stream: StreamId) -> Result<()> {
        if self.graphs.has_member(stream) || !self.streams.retire(stream)? {
            return Err(Error::Capture("a stream can't be forgotten while it is in one"));
        }
        self.end_needs(stream);
        Ok(())
    }

    pub(super) fn settle_unused_streams(&mut self) {
        for stream in self.streams.ids() {
            if self.streams.key(stream).is_some() && self.streams.users(stream) == 0 {
                self.settle(stream);
            }
        }
    }

    /// Closes a stream that has no users, or lets it linger: while it can get work that matters to
    /// us, or its last fence can't be recorded.
    #[cold]
    fn settle(&mut self, stream: StreamId) {
        let is_abandoned = self.streams.is_abandoned(stream);
        if self.account(stream).needs > 0 {
            if !is_abandoned {
                return;
            }
            // The extra user keeps those frees from coming back here.
            self.streams.add_user(stream);
            self.end_needs(stream);
            if !self.streams.remove_user(stream) {
                // They found it in a capture, which now keeps it until its end.
                return;
            }
        }
        // If the driver won't say what has passed, the fence below covers it all.
        let _ = self.collect(stream);
        if is_abandoned || !self.has_unfinished(stream) {
            let _ = self.final_fence(stream);
            if self.streams.is_sealed(stream) || !self.streams.can_linger(stream) {
                self.streams.close(stream);
                self.account_mut(stream).appetite = Appetite::default();
            }
        }
    }

    fn end_needs(&mut self, stream: StreamId) {
        if self.account(stream).needs > 0 {
            self.release_workspaces(|_, owner| owner == stream);
            self.untie_stream(stream);
        }
    }

    #[inline]
    pub(super) fn account(&self, stream: StreamId) -> &Account {
        &self.accounts[stream.0 as usize]
    }

    #[inline]
    pub(super) fn account_mut(&mut self, stream: StreamId) -> &mut Account {
        &mut self.accounts[stream.0 as usize]
    }

    /// Some work uses the memory, and no fence will ever be behind it.
    pub fn note_unfenced_work(&mut self) {
        self.has_unfenced_work = true;
    }

    /// Waits for every stream that may use the memory. Says whether all could be fenced.
    fn finish_all_work(&mut self) -> Outcome<bool> {
        let mut fences: Vec<_> = self.streams.loose_fences().collect();
        for stream in self.streams.ids() {
            if self.streams.key(stream).is_some() || self.streams.is_covered(stream) {
                self.fence_now(stream, Cargo::Nothing);
            }
            fences.extend(self.final_fence(stream)?);
        }
        fences.iter().try_for_each(|fence| with_second_try(|| fence.wait()))?;
        Ok(!self.has_unfenced_work && self.streams.ids().all(|it| self.streams.is_sealed(it)))
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        // A context that is lost runs nothing any more.
        let has_memory = self.physical() > 0 || self.backing.has_imports();
        if has_memory && !self.finish_all_work().unwrap_or_else(DriverError::is_fatal) {
            // A leak is better than taking memory from under a kernel, or breaking a capture.
            self.backing.leak();
        }
    }
}
