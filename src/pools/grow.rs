//! Deciding where and on what terms memory is put behind a request.

use super::blocks::Edit;
use super::growth::Growth;
use super::labels::{Pool, State};
use super::plan::{Planner, Terms};
use super::site::Site;
use super::{Grant, Pools, Request, policy};
use crate::backing::{Kind, Tenant};
use crate::driver::{Attribute, Outcome};
use crate::stats::SizeClass;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    Usual,
    /// Leaves the idle blocks alone, unless the stream's own cache has too little to move.
    Thrifty,
    /// Searches everywhere, and asks for as little as will do.
    LastResort,
}

impl Pools {
    /// `None` if there is not enough memory.
    pub(super) fn grow(&mut self, request: Request, effort: Effort) -> Outcome<Option<Grant>> {
        match self.backing.kind {
            Kind::Vmm { granule } => self.with_flags_that_work(request.pools, |pools| {
                let growth = pools.begin_growth(request, effort, granule)?;
                growth.map(|growth| pools.end_growth(growth.run())).transpose()
            }),
            Kind::Fallback { .. } => self.grow_by_segment(request, effort),
        }
    }

    /// `None` if there is not enough memory.
    pub(super) fn begin_growth(
        &mut self,
        request: Request,
        effort: Effort,
        granule: usize,
    ) -> Outcome<Option<Box<Growth>>> {
        // A graph's launches are not ordered with the work that a cache waits for.
        let stream = Some(request.stream).filter(|_| !request.pool().is_captured());
        let stream_is_idle = stream.map_or(Ok(false), |stream| self.pass_fences(stream))?;
        let found = match effort {
            Effort::Usual => Site::find(&self.blocks, request),
            Effort::Thrifty => Site::find_in_cache(&self.blocks, request),
            Effort::LastResort => Site::find_anywhere(&self.blocks, request),
        };
        let site = if found.is_some() { found } else { self.reserve(request, granule)? };
        let Some(site) = site else { return Ok(None) };

        self.backing.flush_memory()?;
        let terms = self.terms(request, effort, granule)?;
        let find_donors = || {
            let mut donors = self.donors(site, request.pools, stream, stream_is_idle, granule);
            if effort == Effort::Thrifty {
                donors.sort_by_key(|donor| !donor.sort.is_busy);
            }
            donors
        };
        let planner = Planner::new(terms, self.physical(), find_donors);
        let plan = planner.fill(site.span, &site.holes(&self.blocks));
        Ok(plan.map(|plan| self.claim_for(plan, site, request)))
    }

    fn terms(&self, request: Request, effort: Effort, granule: usize) -> Outcome<Terms> {
        let ceiling = self.ceiling(effort)?;
        let live = self.in_use() + request.len();
        // Slack spares a job moves that repeat. Each new graph would need them all the same.
        let has_slack = !request.pool().is_captured() && effort != Effort::Thrifty;
        let budget = if has_slack { self.policy.budget(live) } else { self.physical() };
        let usual = match request.pool().class() {
            SizeClass::Small => 1,
            SizeClass::Large => self.policy.chunk_len(request.len(), live, ceiling),
        };
        let terms = self.private.of(request.pools).map(|pool| &pool.terms);
        let chunk_len =
            terms.map_or(usual, |it| policy::private_chunk_len(usual, request.len(), it));
        Ok(Terms {
            granule,
            chunk_len: chunk_len.next_multiple_of(granule),
            tolerance: policy::size_tolerance(request.pool()),
            budget: budget.min(self.policy.short_of(ceiling)),
            ceiling,
            allowance: self.private.allowance(request.pools),
            may_move: self.policy.may_move(),
            // A chunk that was enlarged for the sake of exports would stick out too far.
            may_overshoot: effort != Effort::LastResort && chunk_len <= usual,
        })
    }

    /// The most that may be held now.
    pub(super) fn ceiling(&self, effort: Effort) -> Outcome<usize> {
        let device = &self.backing.device;
        // Where the host shares the memory, the driver may have more to give than it calls free.
        if effort == Effort::LastResort && device.has(Attribute::Integrated)? {
            return Ok(self.capacity());
        }
        Ok(self.capacity().min(self.physical() + device.free_bytes()?))
    }

    /// Reserves more addresses, and gives the request's site in them.
    fn reserve(&mut self, request: Request, granule: usize) -> Outcome<Option<Site>> {
        let least = request.len() + request.align.saturating_sub(granule);
        let device_bytes = self.backing.device.total_bytes;
        let preferred =
            policy::reservation_len(least, self.backing.stats.address_bytes.current, device_bytes);
        let span = self.backing.reserve(preferred, least, granule)?;
        let id = self.blocks.add_chain(span, request.pool(), State::Hole, Some(granule));
        Ok(Site::within(&self.blocks, id, request))
    }

    pub(super) fn tenant(&self, pool: Pool) -> Tenant {
        let flags = self.private.flags(pool.id());
        Tenant { pool: pool.id().number().0, class: pool.class(), flags }
    }

    /// The state of what growth adds beyond the request. Chunks that move bring the stream's queued
    /// work with them, so it is idle only for a graph, which gets no such chunks.
    pub(super) fn spare_state(&mut self, request: Request) -> State {
        if request.pool().is_captured() {
            return State::Idle;
        }
        self.streams.mark(request.stream);
        self.newly_cached(request.stream)
    }

    /// Makes a block of a site that lacks no memory.
    pub(super) fn occupy(&mut self, Site { near, span, .. }: Site, request: Request) -> Grant {
        let ids = self.blocks.apply(&[Edit { near, span, state: State::Live(request.stream) }]);
        self.grant(self.blocks.view(ids[0]), request)
    }
}
