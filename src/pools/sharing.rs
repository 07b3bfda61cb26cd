//! Blocks that other processes have, and theirs that we have.
//!
//! An export is a hold on its block, so its chunks stay where they are.

use std::collections::HashMap;

use super::Pools;
use super::fences::Cargo;
use super::labels::PoolNumber;
use crate::description::Description;
use crate::driver::Descriptor;
use crate::error::{Error, Result};
use crate::interval_map::IntervalId;
use crate::streams::{Fence, StreamId};
use crate::units::{Address, Span};

#[derive(Default)]
pub(super) struct Sharing {
    /// How many each block has.
    pub exports: HashMap<IntervalId, usize>,
    /// How many fences each import that has been dropped still waits for.
    closing: HashMap<Address, usize>,
}

impl Pools {
    pub fn export(&mut self, id: IntervalId) -> Result<(Description, Vec<Descriptor>)> {
        let map = self.blocks.map();
        if !self.private.flags(map.value(id).pool.id()).descriptors {
            self.backing.kind.require_vmm("exporting")?;
            return Err(Error::NotExportable("it is not from a pool that was made exportable"));
        }
        self.require_block_awake(id)?;
        let exported =
            self.backing.export(Span::at(map.span(id).start, self.books.requested(id)))?;
        self.tie(id).holds += 1;
        *self.sharing.exports.entry(id).or_default() += 1;
        Ok(exported)
    }

    pub fn end_export(&mut self, id: IntervalId) {
        count_down(&mut self.sharing.exports, id);
        self.release_hold(id);
    }

    /// Unmaps an import once every known stream has run the work that it has now, and the
    /// `loose` fences have passed.
    pub fn close_import(&mut self, start: Address, home: StreamId, loose: Vec<Fence>) {
        // Under a host its home's fence covers the others, even if they have been forgotten.
        let is_open = |&id: &StreamId| {
            id == home || self.streams.key(id).is_some() && !self.streams.is_covered(id)
        };
        let open: Vec<_> = self.streams.ids().filter(is_open).collect();
        self.sharing.closing.insert(start, open.len() + loose.len() + 1);
        loose.into_iter().for_each(|fence| self.streams.fence_at(fence, Cargo::Import(start)));
        open.iter().for_each(|&stream| self.fence_now(stream, Cargo::Import(start)));
        // What the driver won't say now, the slow path asks again.
        open.into_iter().for_each(|stream| _ = self.pass_recorded_fences(stream));
        let _ = self.pass_loose_fences(usize::MAX);
        self.pass_import_fence(start);
    }

    pub fn has_closing_imports(&self) -> bool {
        !self.sharing.closing.is_empty()
    }

    pub(super) fn pass_import_fence(&mut self, start: Address) {
        if count_down(&mut self.sharing.closing, start) {
            self.backing.end_import(start);
            // What fails stays in the backlog.
            let _ = self.backing.flush();
        }
    }

    pub(super) fn has_exports(&self, number: PoolNumber) -> bool {
        self.sharing
            .exports
            .keys()
            .any(|&id| self.blocks.map().value(id).pool.id().number() == number)
    }
}

/// Says whether that was the last.
fn count_down<K: Eq + std::hash::Hash>(counts: &mut HashMap<K, usize>, key: K) -> bool {
    let left = counts.remove(&key).unwrap_or(1) - 1;
    counts.extend((left > 0).then_some((key, left)));
    left == 0
}
