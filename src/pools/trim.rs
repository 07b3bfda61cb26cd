//! Giving memory back to the driver.

use super::Pools;
use super::blocks::Edit;
use super::labels::{Pool, PoolId, PoolNumber, State};
use super::lodging::Habits;
use super::stream_life::Account;
use crate::driver::Outcome;
use crate::size_index::Entry;
use crate::streams::StreamId;
use crate::units::Span;

impl Pools {
    /// Releases what is idle now, until at most `target` bytes are held. Says how many went.
    pub fn trim(&mut self, target: usize) -> Outcome<usize> {
        let before = self.physical();
        if before > target || self.private.sleepers > 0 || self.has_closing_imports() {
            self.collect_all(None)?;
            self.fence_caches(None);
        }
        self.release_idle(target)?;
        self.policy.start_afresh(self.in_use(), self.physical());
        self.habits = Habits::default();
        for Account { appetite, .. } in &mut self.accounts {
            appetite.peak = appetite.live;
        }
        Ok(before - self.physical())
    }

    /// Releases all that is idle in one pool, kept in place or not. Says how many bytes went.
    pub fn trim_pool(&mut self, number: PoolNumber) -> Outcome<usize> {
        self.collect_all(None)?;
        if self.is_asleep(number) {
            self.forget_free_chunks(number, true);
        }
        let before = self.private[number].stats.reserved_bytes.current;
        let is_its =
            |it: &Pool| it.id() == PoolId::ordinary(number) && !self.private.is_asleep(*it);
        self.release_idle_in(self.private.ordered.iter().copied().filter(is_its).collect(), 0)?;
        Ok(before - self.private[number].stats.reserved_bytes.current)
    }

    /// Gives up a unit of the pool.
    pub(super) fn release(&mut self, pool: Pool, unit: Span) {
        self.backing.release(unit);
        self.count_held(pool, -(unit.len() as isize));
    }

    /// Releases what is idle while more is held than the threshold allows, with `coming` bytes
    /// more. It waits for no fence, and what the driver refuses stays in the backlog.
    pub(super) fn collect_garbage(&mut self, own: StreamId, coming: usize) {
        let target = self.policy.collect_above.map(|most| most.saturating_sub(coming));
        if let Some(target) = target.filter(|&target| self.physical() > target) {
            let _ = self.collect(own).and_then(|()| self.release_idle(target));
            self.fence_cache(own);
        }
    }

    /// Releases idle units down to `target`, and then the reservations that are empty.
    pub(super) fn release_idle(&mut self, target: usize) -> Outcome {
        self.release_idle_of(None, target)
    }

    /// The same in every pool, or `only` in one.
    pub(super) fn release_idle_of(&mut self, only: Option<PoolNumber>, target: usize) -> Outcome {
        let is_chosen = |pool: &Pool| only.is_none_or(|number| pool.id().number() == number);
        self.release_idle_in(self.private.giving().filter(is_chosen).collect(), target)
    }

    fn release_idle_in(&mut self, pools: Vec<Pool>, target: usize) -> Outcome {
        self.backing.flush()?;
        let mut excess = self.physical().saturating_sub(target);
        let least = self.backing.least_unit;
        let idle = pools.into_iter().flat_map(|pool| self.blocks.idle(pool).at_least(least));
        let mut idle: Vec<Entry> = idle.collect();
        // The largest free blocks are the most useful to keep.
        idle.sort_unstable();

        let mut edits = Vec::new();
        for block in idle {
            let mut released: Option<Span> = None;
            for unit in self.backing.units_in(block.span()).collect::<Vec<_>>() {
                if excess == 0 {
                    break;
                }
                excess = excess.saturating_sub(unit.len());
                self.release(self.blocks.map().value(block.id).pool, unit);
                released = Some(Span { end: unit.end, ..released.unwrap_or(unit) });
            }
            edits.extend(released.map(|span| Edit { near: block.id, span, state: State::Hole }));
        }
        self.blocks.apply(&edits);
        self.remove_empty_chains();
        self.backing.flush()
    }

    /// A chain that is all hole is an empty reservation, or a fallback segment that has been freed.
    pub(super) fn remove_empty_chains(&mut self) {
        let holes = self.private.ordered.iter().flat_map(|&it| self.blocks.holes(it).at_least(0));
        let empty: Vec<_> =
            holes.filter(|hole| self.blocks.map().is_whole_chain(hole.id)).collect();
        for hole in empty {
            self.blocks.remove_chain(hole.id);
            self.backing.unreserve(hole.span());
        }
    }
}
