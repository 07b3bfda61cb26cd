//! Recounting every invariant from scratch.

use std::collections::{BTreeSet, HashMap};

use super::Pools;
use super::fences::Cargo;
use super::labels::{Label, Pool, PoolId, State};
use super::private::Private;
use crate::backing::Kind;
use crate::size_index::{Entry, SizeIndex};
use crate::units::{BLOCK_ALIGN, Span};

type Finding = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err(format!($($message)+));
        }
    };
}

impl Pools {
    pub fn audit(&self) -> Finding {
        self.audit_intervals()?;
        self.audit_backing()?;
        self.audit_streams()?;
        self.audit_ties()?;
        self.audit_private_pools()
    }

    fn audit_intervals(&self) -> Finding {
        let map = self.blocks.map();
        let mut indexed = 0;
        for id in map.ids() {
            let (span, label @ Label { pool, state, .. }) = (map.span(id), map.value(id));
            ensure!(span.rounded_out(BLOCK_ALIGN) == span, "{span:?} is not whole blocks");
            ensure!(state != State::Claimed, "{span:?} was left claimed");
            if let Some(above) = map.above(id) {
                let is_linked = map.below(above) == Some(id) && map.span(above).start == span.end;
                ensure!(is_linked && map.value(above).pool == pool, "{span:?} is linked wrongly");
                ensure!(!state.is_indexed() || map.value(above) != label, "{span:?} did not merge");
            }
            let index = match state {
                State::Hole => self.blocks.holes(pool),
                State::Idle => self.blocks.idle(pool),
                State::Cached(stream, _) => self.blocks.cached(pool, stream),
                _ => continue,
            };
            let entry = Entry::new(id, span);
            ensure!(index.at_least(entry.len).any(|it| it == entry), "{span:?} is not indexed");
            indexed += 1;
        }
        let entries = self.blocks.indexes().flat_map(|index| index.at_least(0));
        ensure!(entries.count() == indexed, "an index has a stale entry");
        let is_summed =
            |it: &SizeIndex| it.bytes() == it.at_least(0).map(|it| it.len).sum::<usize>();
        ensure!(self.blocks.indexes().all(is_summed), "an index has lost count of its bytes");

        let allocated = self.bytes(|it| is_live(it) && !self.private.is_asleep(it.pool));
        ensure!(allocated == self.live_bytes(), "allocated bytes are off");
        Ok(())
    }

    fn audit_backing(&self) -> Finding {
        let census = self.backing.census();
        ensure!(census.physical == self.physical(), "physical bytes are off");
        let backed = self.spans(|state| !matches!(state, State::Hole | State::Vacated));
        let naps = self.private.numbers().filter_map(|number| self.private[number].nap.as_ref());
        let mut chunks =
            Vec::from_iter(naps.flat_map(|nap| &nap.absent).chain(&census.units).copied());
        chunks.sort_unstable();
        ensure!(joined(&backed) == joined(&chunks), "blocks and memory don't coincide");
        let vacated = self.spans(|state| state == State::Vacated);
        ensure!(joined(&vacated) == joined(&census.vacated), "vacated addresses don't coincide");

        let map = self.blocks.map();
        let firsts = map.ids().filter(|&id| map.below(id).is_none());
        let mut chains: Vec<_> =
            firsts.map(|id| self.blocks.run_around(id, usize::MAX, |_| true).span).collect();
        chains.sort_unstable();
        let mut listed: Vec<_> = self.blocks.chains().map(|chain| chain.span).collect();
        listed.sort_unstable();
        ensure!(chains == listed, "the list of chains is off");
        match self.backing.kind {
            Kind::Vmm { granule } => {
                ensure!(chains == census.reservations, "chains and reservations don't coincide");
                let odd = census.units.iter().find(|unit| unit.rounded_out(granule) != **unit);
                ensure!(odd.is_none(), "{odd:?} is not whole granules");
            }
            Kind::Fallback { .. } => ensure!(chains == census.units, "a chain is not one segment"),
        }
        Ok(())
    }

    fn audit_streams(&self) -> Finding {
        let map = self.blocks.map();
        let mut awaited = BTreeSet::new();
        for stream in self.streams.ids() {
            let account = self.account(stream);
            let mut epochs = Vec::new();
            for cargo in self.streams.cargo(stream) {
                match cargo {
                    Cargo::Frees(_, epoch) => epochs.push(*epoch),
                    Cargo::Vacated(ids) => awaited.extend(ids),
                    _ => {}
                }
            }
            ensure!(epochs.len() == account.fenced_epochs, "{stream:?} has lost count of epochs");
            let (is_open, users) = (self.streams.key(stream).is_some(), self.streams.users(stream));
            let is_kept = is_open || users > 0 && self.streams.is_covered(stream);
            epochs.extend((is_kept && account.has_freed).then_some(account.epoch));
            let stranded = map.ids().find(|&id| match map.value(id) {
                Label { pool, state: State::Cached(owner, epoch), .. } if owner == stream => {
                    !if pool.is_captured() {
                        self.graphs.is_capturing_into(pool.id(), stream)
                    } else {
                        epochs.contains(&epoch)
                    }
                }
                _ => false,
            });
            ensure!(stranded.is_none(), "nothing will ever free {stranded:?}");

            let is_its = |state| state == State::Live(stream) || state == State::Tied(stream);
            let live = self.spans(is_its);
            let live_bytes = self.bytes(|it| is_its(it.state) && !self.private.is_asleep(it.pool));
            ensure!(live_bytes == account.appetite.live, "{stream:?} has lost count of its bytes");
            let workspaces = self.workspaces.of(|_, owner| owner == stream).len();
            ensure!(live.len() <= users + workspaces, "{stream:?} has lost count of its blocks");
            let tied = self.ties.values().filter(|ties| ties.streams.contains(&stream)).count();
            ensure!(account.needs == tied + workspaces, "{stream:?} has lost count of its ties");
            ensure!(is_open || account.needs == 0, "{stream:?} was closed with ties");
            ensure!(is_kept || users == 0, "{stream:?} was closed too early");
        }
        let vacated = map.ids().filter(|&id| map.value(id).state == State::Vacated);
        ensure!(vacated.eq(awaited), "vacated addresses and their fences don't coincide");
        Ok(())
    }

    fn audit_ties(&self) -> Finding {
        let map = self.blocks.map();
        let cargo = self.streams.ids().flat_map(|stream| self.streams.cargo(stream));
        let fenced = cargo.chain(self.streams.loose_cargo()).flat_map(|cargo| match cargo {
            Cargo::Holds(ids) => ids.as_slice(),
            _ => &[],
        });
        let mut holds = HashMap::<_, usize>::new();
        fenced.chain(self.graphs.held_blocks()).for_each(|id| *holds.entry(id).or_default() += 1);
        self.sharing.exports.iter().for_each(|(id, count)| *holds.entry(id).or_default() += count);
        for id in map.ids() {
            let held = holds.get(&id).copied().unwrap_or(0);
            let is_right = match (map.value(id).state, self.ties.get(&id)) {
                (State::Tied(_), Some(ties)) => ties.holds == held && !ties.is_empty(),
                (State::Pending, Some(ties)) => {
                    ties.holds == held && held > 0 && ties.streams.is_empty()
                }
                (State::Tied(_) | State::Pending, None) | (_, Some(_)) => false,
                (_, None) => held == 0,
            };
            ensure!(is_right, "the ties of {:?} are off", map.span(id));
        }
        Ok(())
    }

    fn audit_private_pools(&self) -> Finding {
        let (map, private, stats) = (self.blocks.map(), &self.private, &self.backing.stats);
        let held_in = |is_chosen: &dyn Fn(Pool) -> bool| -> usize {
            let chains = self.blocks.chains().filter(|it| is_chosen(map.value(it.lowest).pool));
            chains.flat_map(|it| self.backing.units_in(it.span)).map(Span::len).sum()
        };
        let is_sleeping = |it: Label| it.state.is_taken() && private.is_asleep(it.pool);
        let kept = held_in(&|pool| private.is_kept(pool));
        let active =
            self.bytes(|it| it.state.is_taken() && !is_sleeping(it) && private.is_kept(it.pool));
        ensure!(kept == stats.kept_bytes.current, "the bytes that are kept are off");
        ensure!(kept - active == self.free_but_kept(), "their free bytes are off");
        ensure!(self.bytes(is_sleeping) == stats.sleeping_bytes.current, "sleeping bytes are off");
        let moved = self.bytes(|it| it.state == State::Vacated && private.is_kept(it.pool));
        ensure!(moved == 0, "a chunk that is kept was moved");
        for lowest in self.blocks.chains().map(|chain| chain.lowest) {
            let pool = map.value(lowest).pool;
            ensure!(self.blocks.chains_in(pool.id()).contains(&lowest), "a chain is not listed");
            let has_graphs = || self.graphs.count_in(pool.id()) > 0;
            let is_owned =
                if pool.is_captured() { has_graphs() } else { private.ordered.contains(&pool) };
            ensure!(is_owned, "a chain has no pool");
        }

        for number in private.numbers() {
            let Private { terms, graphs, stats, .. } = &private[number];
            let is_its = |pool: Pool| pool.id().number() == number;
            let recounted = [
                held_in(&is_its),
                self.bytes(|it| is_its(it.pool) && is_live(it) && !is_sleeping(it)),
                self.bytes(|it| is_its(it.pool) && is_sleeping(it)),
            ];
            let counted = [stats.reserved_bytes, stats.allocated_bytes, stats.sleeping_bytes];
            ensure!(counted.map(|it| it.current) == recounted, "the bytes of {number:?} are off");
            ensure!(
                recounted[0] <= terms.limit.unwrap_or(usize::MAX),
                "{number:?} is past its limit"
            );
            let leases = self.graphs.count_in(PoolId::captured(number));
            ensure!(*graphs == leases, "{number:?} has lost count of its graphs");
        }
        let sleepers = private.numbers().filter(|&number| self.is_asleep(number));
        ensure!(sleepers.count() == private.sleepers, "the count of sleeping pools is off");
        Ok(())
    }

    fn bytes(&self, chosen: impl Fn(Label) -> bool) -> usize {
        let map = self.blocks.map();
        map.ids().filter(|&id| chosen(map.value(id))).map(|id| map.span(id).len()).sum()
    }

    /// The intervals in a chosen state, lowest first.
    fn spans(&self, chosen: impl Fn(State) -> bool) -> Vec<Span> {
        let map = self.blocks.map();
        let ids = map.ids().filter(|&id| chosen(map.value(id).state));
        let mut spans: Vec<_> = ids.map(|id| map.span(id)).collect();
        spans.sort_unstable();
        spans
    }
}

fn is_live(label: Label) -> bool {
    matches!(label.state, State::Live(_) | State::Tied(_))
}

/// Sorted spans, with those that touch made one.
fn joined(spans: &[Span]) -> Vec<Span> {
    let runs = spans.chunk_by(|lower, upper| lower.end == upper.start);
    runs.map(|run| Span { start: run[0].start, end: run[run.len() - 1].end }).collect()
}
