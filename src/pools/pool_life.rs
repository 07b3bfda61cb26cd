//! The life of a private pool.
//!
//! When its last graph has gone and the launches have run, the chains of its graphs join its
//! ordinary part. When its owner has gone too, all its chains join the general pools, live blocks
//! and all. A pool that is asleep, or whose chunks have flags, lingers until it is empty instead:
//! an importer must never find others' data in a chunk.

use super::blocks::Edit;
use super::labels::{PoolId, PoolNumber, State};
use super::private::{PoolTerms, Private, Rdma};
use super::{Pools, Request};
use crate::backend::Backend;
use crate::driver::{Attribute, ChunkFlags, Outcome};
use crate::error::{DriverError, Error, Result};
use crate::interval_map::IntervalId;
use crate::streams::StreamId;

impl Pools {
    pub fn open_pool(&mut self, terms: PoolTerms) -> Result<PoolNumber> {
        let (flags, (outputs, stats)) = (self.flags_for(&terms)?, Default::default());
        let has_flags = flags != ChunkFlags::default();
        let pool = Private {
            terms,
            flags,
            has_flags,
            is_open: true,
            graphs: 0,
            outputs,
            stats,
            nap: None,
        };
        Ok(self.private.add(pool))
    }

    /// Its owner has gone.
    pub fn close_pool(&mut self, number: PoolNumber) {
        if self.private[number].terms.is_kept {
            let chains = self.blocks.chains_in(PoolId::ordinary(number));
            chains.into_iter().for_each(|chain| self.count_kept(chain, -1));
        }
        let pool = &mut self.private[number];
        (pool.is_open, pool.terms.is_kept) = (false, false);
        if pool.has_flags {
            // Its chunks can only be released, and no fence might ever come otherwise.
            for stream in self.streams.ids() {
                if self.has_cache_in(number, stream) {
                    self.fence_cache(stream);
                }
            }
        }
        self.dissolve(number);
    }

    /// Directs a request whose stream is in no capture to a pool.
    #[inline]
    pub fn direct(&mut self, request: Request, pool: Option<PoolNumber>) -> Result<Request> {
        let Some(number) = pool else { return Ok(request) };
        self.require_awake(number)?;
        self.use_ordinary_part(number);
        Ok(Request { pools: PoolId::ordinary(number), ..request })
    }

    pub fn is_rdma_capable(&self, number: PoolNumber) -> bool {
        self.private[number].flags.rdma
    }

    /// One of the pool's graphs has gone, and its launches have run.
    pub(super) fn leave_pool(&mut self, number: PoolNumber) {
        self.private[number].graphs -= 1;
        if self.private[number].graphs == 0 {
            self.private[number].outputs.clear();
            for chain in self.blocks.chains_in(PoolId::captured(number)) {
                self.use_ordinary_part(number);
                self.transfer(chain, PoolId::ordinary(number));
            }
            self.dissolve(number);
        }
    }

    pub(super) fn dissolve_lingering_pools(&mut self) {
        let larges =
            self.private.ordered.iter().filter(|&&it| it.is_private() && it == it.id().large());
        let numbers: Vec<_> = larges.map(|pool| pool.id().number()).collect();
        numbers.into_iter().for_each(|number| self.dissolve(number));
    }

    /// Makes `attempt`. If the driver refuses, the pool tries without the flags that it can spare,
    /// and keeps to what works. `attempt` gives `None` for lack of memory.
    pub(super) fn with_flags_that_work<T>(
        &mut self,
        id: PoolId,
        attempt: impl Fn(&mut Self) -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let (own, mut outcome) = (self.private.flags(id), attempt(self));
        let needs_rdma =
            self.private.of(id).is_some_and(|it| it.terms.rdma == Some(Rdma::Required));
        let is_refusal = |error: &DriverError| {
            ["cuMemCreate", "cuMemMap", "cuMemSetAccess"].contains(&error.call) && !error.is_fatal()
        };
        let can_spare = own.fabric || own.rdma && !needs_rdma;
        // Its own flags come first again, which outlasts a passing fault.
        for (fabric, rdma) in [(true, true), (false, true), (true, false), (false, false)] {
            let is_allowed =
                can_spare && fabric <= own.fabric && rdma <= own.rdma && rdma >= needs_rdma;
            if is_allowed && outcome.as_ref().is_err_and(is_refusal) {
                self.private[id.number()].flags = ChunkFlags { fabric, rdma, ..own };
                outcome = attempt(self);
                if !matches!(outcome, Ok(Some(_))) {
                    self.private[id.number()].flags = own;
                }
            }
        }
        outcome
    }

    /// Hands a whole chain to another pair of pools.
    pub(super) fn transfer(&mut self, lowest: IntervalId, to: PoolId) {
        let from = self.blocks.map().value(lowest).pool;
        let [was_kept, is_kept] = [from, from.counterpart(to)].map(|it| self.private.is_kept(it));
        self.count_kept(lowest, isize::from(is_kept) - isize::from(was_kept));
        self.blocks.transfer_chain(lowest, from.counterpart(to));
        self.backing.hand_over(self.blocks.chain_of(lowest).span, to.number().0);
    }

    fn flags_for(&self, terms: &PoolTerms) -> Result<ChunkFlags> {
        let (kind, device) = (self.backing.kind, &self.backing.device);
        let has = |attribute| Outcome::Ok(kind.backend() == Backend::Vmm && device.has(attribute)?);
        let descriptors = terms.is_exportable && has(Attribute::Descriptors)?;
        let rdma = terms.rdma.is_some() && has(Attribute::Rdma)?;
        let feature = if terms.is_exportable && !descriptors {
            "an exportable pool"
        } else if terms.rdma == Some(Rdma::Required) && !rdma {
            "an RDMA-capable pool"
        } else {
            // NCCL wants fabric handles wherever they can be had.
            let fabric = descriptors && has(Attribute::Fabric)?;
            return Ok(ChunkFlags { descriptors, fabric, rdma });
        };
        kind.require_vmm(feature)?;
        Err(Error::Unsupported(format!("device {} doesn't support {feature}", device.ordinal)))
    }

    fn use_ordinary_part(&mut self, number: PoolNumber) {
        let id = PoolId::ordinary(number);
        if !self.private.ordered.contains(&id.small()) {
            self.private.ordered.extend(id.both());
            self.blocks.add_stream(id, StreamId(self.accounts.len() as u32));
        }
    }

    /// Ends a pool that has no owner and no graph, if it can be ended yet.
    fn dissolve(&mut self, number: PoolNumber) {
        let Private { has_flags, is_open, graphs, stats, nap, .. } = &self.private[number];
        let is_plain = !has_flags && nap.is_none();
        let has_blocks = stats.requested_bytes.current + stats.sleeping_bytes.current > 0;
        let has_cache =
            || nap.is_none() && self.streams.ids().any(|it| self.has_cache_in(number, it));
        if *is_open || *graphs > 0 || !is_plain && (has_blocks || has_cache()) {
            return;
        }
        let chains = self.blocks.chains_in(PoolId::ordinary(number));
        if !is_plain && !chains.iter().all(|&chain| self.is_out_of_use(chain)) {
            return;
        }
        for lowest in chains {
            if !is_plain {
                self.empty_chain(lowest);
            }
            self.transfer(lowest, PoolId::GENERAL);
        }
        self.private.remove(number);
        // Each pool brings its own reservations, which must not pile up. What fails stays in the
        // backlog.
        self.remove_empty_chains();
        let _ = self.backing.flush();
    }

    fn is_out_of_use(&self, lowest: IntervalId) -> bool {
        let map = self.blocks.map();
        let has_memory = self.backing.units_in(self.blocks.chain_of(lowest).span).next().is_some();
        self.blocks.chain(lowest).all(|id| match map.value(id).state {
            State::Cached(..) => !has_memory,
            state => state.is_indexed(),
        })
    }

    fn empty_chain(&mut self, near: IntervalId) {
        let (pool, span) = (self.blocks.map().value(near).pool, self.blocks.chain_of(near).span);
        for unit in self.backing.units_in(span).collect::<Vec<_>>() {
            self.release(pool, unit);
        }
        self.blocks.apply(&[Edit { near, span, state: State::Hole }]);
    }
}
