//! A private pool that keeps its addresses and blocks, and gives up its memory.
//!
//! Its blocks keep their states, so frees, fences and holds go on as ever. A chunk is given up only
//! once its contents are safe, so a sleep that fails halfway has lost nothing.

use std::collections::{BTreeSet, HashMap};

use super::blocks::Edit;
use super::grow::Effort;
use super::labels::{PoolId, PoolNumber, State};
use super::slow_path::unless_short;
use super::{Pools, Progress};
use crate::backing::{HostStore, Placement};
use crate::driver::{Direction, Outcome};
use crate::error::{Error, Result};
use crate::interval_map::IntervalId;
use crate::snapshot::Origin;
use crate::units::{Address, MIB, Span};

/// The driver works on one batch's chunks while another's are copied. One takes some 5 ms to copy.
const BATCH_BYTES: usize = 256 * MIB;

#[derive(Default)]
pub(super) struct Nap {
    /// The chunks that have been given up.
    pub absent: BTreeSet<Span>,
    /// By address. To the history, a block is freed at the sleep and allocated at the waking.
    origins: HashMap<u64, Origin>,
}

/// Chunks of one chain, lowest first.
#[derive(Clone)]
pub(crate) struct Batch {
    chain: IntervalId,
    pub chunks: Vec<Span>,
}

impl Pools {
    pub fn is_asleep(&self, number: PoolNumber) -> bool {
        self.private[number].nap.is_some()
    }

    pub fn require_awake(&self, number: PoolNumber) -> Result<()> {
        let sleeper = self.private.of(PoolId::ordinary(number)).filter(|it| it.nap.is_some());
        sleeper.map_or(Ok(()), |pool| Err(Error::Asleep(pool.terms.name.clone())))
    }

    pub fn require_block_awake(&self, id: IntervalId) -> Result<()> {
        self.require_awake(self.blocks.map().value(id).pool.id().number())
    }

    /// From here on the pool serves nothing, and none of its chunks moves or goes by itself.
    pub fn begin_sleep(&mut self, number: PoolNumber) -> Result<()> {
        self.backing.kind.require_vmm("putting a pool to sleep")?;
        if self.is_asleep(number) {
            return Ok(());
        }
        if self.streams.is_capture_open {
            return Err(Error::sleep_in_capture());
        }
        if self.has_exports(number) {
            let problem = "can't sleep while one of its blocks is exported";
            return Err(Error::pool(&self.private[number].terms.name, problem));
        }
        // The wait that follows then ends the old mappings of its chunks too.
        self.all_fences(None)?;
        let mut nap = Nap::default();
        for id in self.taken_blocks(number) {
            if self.backing.history.is_on() {
                let Address(address) = self.blocks.map().span(id).start;
                nap.origins.insert(address, self.backing.history.origin_of(address));
            }
            self.count_sleep(id, false);
        }
        self.private[number].nap = Some(nap);
        self.private.sleepers += 1;
        Ok(())
    }

    /// A sleeping pool's chunks whose contents matter, and its others. Its work has run.
    pub fn chunks_to_put_away(&mut self, number: PoolNumber) -> Outcome<[Vec<Batch>; 2]> {
        self.collect_all(None)?;
        let [mut used, mut free] = [Vec::new(), Vec::new()];
        for chain in self.chains_of(number) {
            let units = self.backing.units_in(self.blocks.chain_of(chain).span);
            let [used_here, free_here] = self.by_use(chain, units);
            used.extend(batches(chain, &used_here));
            free.extend(batches(chain, &free_here));
        }
        Ok([used, free])
    }

    /// Gives up chunks of a sleeping pool. What the driver refuses stays in the backlog.
    pub fn put_away(&mut self, Batch { chain, chunks }: &Batch) -> Outcome {
        let pool = self.blocks.map().value(*chain).pool;
        chunks.iter().for_each(|&chunk| self.release(pool, chunk));
        if let Some(nap) = &mut self.private[pool.id().number()].nap {
            nap.absent.extend(chunks);
        }
        let outcome = self.backing.flush();
        // The peak that the pool was part of is no licence for the others to grow.
        self.policy.start_afresh(self.in_use(), self.physical());
        outcome
    }

    /// Puts memory behind all that a sleeping pool needs, or behind none of it, and queues the
    /// copies of its contents.
    pub fn restore(
        &mut self,
        number: PoolNumber,
        store: Option<&HostStore>,
    ) -> Result<Progress<Vec<Batch>>> {
        self.collect_all(None)?;
        self.forget_free_chunks(number, false);
        let absent = |chain| Vec::from_iter(batches(chain, &Vec::from_iter(self.absent_in(chain))));
        let batches: Vec<_> = self.chains_of(number).into_iter().flat_map(absent).collect();
        let needed: usize = batches.iter().flat_map(|it| &it.chunks).map(|it| it.len()).sum();
        let in_use = self.in_use() + needed;
        if in_use > self.capacity() && needed > 0 {
            return Err(self.shortage(needed, None, PoolId::GENERAL));
        }
        let attempt = |pools: &mut Self, most: usize| {
            pools.release_idle(most.saturating_sub(needed))?;
            let place = |pools: &mut Self| pools.place_again(&batches, needed, store);
            unless_short(pools.with_flags_that_work(PoolId::ordinary(number), place))
        };
        let budget =
            self.policy.budget(in_use).min(self.policy.short_of(self.ceiling(Effort::Usual)?));
        if attempt(self, budget)?.is_none() {
            self.was_short = true;
            if let Some(fence) = self.all_fences(None)?.into_iter().next() {
                return Ok(Progress::Blocked(fence));
            }
            attempt(self, 0)?.ok_or_else(|| self.shortage(needed, None, PoolId::GENERAL))?;
        }
        Ok(Progress::Done(batches))
    }

    /// Undoes [`Self::restore`], whose copies may still be running.
    pub fn put_away_again(&mut self, batches: &[Batch], store: Option<&HostStore>) {
        store.into_iter().for_each(|store| self.backing.hold_for(store.stream.clone()));
        batches.iter().for_each(|batch| _ = self.put_away(batch));
    }

    /// Makes the pool awake, unless it lacks a chunk. Says whether it is.
    pub fn end_sleep(&mut self, number: PoolNumber) -> bool {
        let Some(mut nap) = self.private[number].nap.take_if(|nap| nap.absent.is_empty()) else {
            return !self.is_asleep(number);
        };
        self.private.sleepers -= 1;
        for id in self.taken_blocks(number) {
            self.count_sleep(id, true);
            if let Some((address, origin)) =
                nap.origins.remove_entry(&self.blocks.map().span(id).start.0)
            {
                self.backing.history.restore_origin(address, origin);
            }
        }
        self.policy.note_live(self.in_use());
        true
    }

    fn place_again(
        &mut self,
        batches: &[Batch],
        needed: usize,
        store: Option<&HostStore>,
    ) -> Outcome<Option<()>> {
        if needed > self.ceiling(Effort::LastResort)?.saturating_sub(self.physical()) {
            return Ok(None);
        }
        let mut placed = 0;
        let outcome = batches.iter().try_for_each(|Batch { chain, chunks }| {
            let pool = self.blocks.map().value(*chain).pool;
            let placements = chunks.iter().map(|&span| Placement { span, from: None });
            self.backing.place(placements.collect(), self.tenant(pool))?;
            placed += 1;
            self.count_held(pool, chunks.iter().map(|chunk| chunk.len() as isize).sum());
            if let Some(nap) = &mut self.private[pool.id().number()].nap {
                chunks.iter().for_each(|chunk| _ = nap.absent.remove(chunk));
            }
            store.map_or(Ok(()), |store| store.copy(Direction::ToDevice, chunks))
        });
        outcome.inspect_err(|_| self.put_away_again(&batches[..placed], store)).map(Some)
    }

    /// Absent chunks with nothing in them become holes. Those of graphs never do, and those that
    /// were asked to stay in place only if `is_trim`.
    pub(super) fn forget_free_chunks(&mut self, number: PoolNumber, is_trim: bool) {
        if self.private[number].terms.is_kept && !is_trim {
            return;
        }
        for mut near in self.blocks.chains_in(PoolId::ordinary(number)) {
            let [_, free] = self.by_use(near, self.absent_in(near));
            let edits = free.chunk_by(|low, high| low.end == high.start).map(|run| {
                let span = Span { end: run[run.len() - 1].end, ..run[0] };
                near = self.blocks.covering(near, span).next().unwrap_or(near);
                Edit { near, span, state: State::Hole }
            });
            self.blocks.apply(&Vec::from_iter(edits));
            if let Some(nap) = &mut self.private[number].nap {
                free.iter().for_each(|chunk| _ = nap.absent.remove(chunk));
            }
        }
    }

    fn absent_in(&self, chain: IntervalId) -> impl Iterator<Item = Span> {
        let Span { start, end } = self.blocks.chain_of(chain).span;
        let nap = self
            .private
            .of(self.blocks.map().value(chain).pool.id())
            .and_then(|it| it.nap.as_ref());
        nap.into_iter()
            .flat_map(move |nap| nap.absent.range(Span::at(start, 0)..Span::at(end, 0)))
            .copied()
    }

    /// Of a chain's chunks, lowest first: those whose contents matter, and the rest.
    fn by_use(&self, mut near: IntervalId, chunks: impl Iterator<Item = Span>) -> [Vec<Span>; 2] {
        let pool = self.private.of(self.blocks.map().value(near).pool.id());
        let (used, free) = chunks.partition(|chunk| {
            let mut parts = self.blocks.covering(near, *chunk).inspect(|&id| near = id);
            parts.any(|id| self.blocks.map().value(id).state.is_taken())
                || pool.is_some_and(|pool| pool.outputs.contains(chunk))
        });
        [used, free]
    }

    fn chains_of(&self, number: PoolNumber) -> Vec<IntervalId> {
        [PoolId::ordinary(number), PoolId::captured(number)]
            .map(|id| self.blocks.chains_in(id))
            .concat()
    }

    /// Lowest first in each chain.
    fn taken_blocks(&self, number: PoolNumber) -> Vec<IntervalId> {
        let all = self.chains_of(number).into_iter().flat_map(|lowest| self.blocks.chain(lowest));
        all.filter(|&id| self.blocks.map().value(id).state.is_taken()).collect()
    }
}

fn batches(chain: IntervalId, chunks: &[Span]) -> impl Iterator<Item = Batch> {
    let stretch = |chunk: &Span| chunk.start.align_down(BATCH_BYTES);
    let runs = chunks.chunk_by(move |low, high| stretch(low) == stretch(high));
    runs.map(move |run| Batch { chain, chunks: run.into() })
}
