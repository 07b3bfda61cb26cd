//! Putting memory behind a request: chunks on the virtual memory backend, or a fallback segment.

use smallvec::SmallVec;

use super::blocks::{Edit, Pool, PoolId, State};
use super::donors::Donor;
use super::fences::Cargo;
use super::plan::{Plan, Planner, Terms};
use super::site::Site;
use super::{Grant, Pools, Request, policy};
use crate::backing::{Kind, Tenant};
use crate::driver::Outcome;
use crate::units::{BLOCK_ALIGN, Span};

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
                pools.grow_by_chunks(request, effort, granule)
            }),
            Kind::Fallback { .. } => self.grow_by_segment(request, effort),
        }
    }

    fn grow_by_chunks(
        &mut self,
        request: Request,
        effort: Effort,
        granule: usize,
    ) -> Outcome<Option<Grant>> {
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

        self.backing.flush()?;
        let terms = self.terms(request, effort, granule)?;
        let find_donors = || {
            let mut donors = self.donors(site, request.pools, stream, stream_is_idle, granule);
            if effort == Effort::Thrifty {
                donors.sort_by_key(|donor| !donor.sort.is_busy);
            }
            donors
        };
        let planner = Planner::new(terms, self.physical(), find_donors);
        let Some(plan) = planner.fill(site.span, &site.holes(&self.blocks)) else {
            return Ok(None);
        };
        self.carry_out(&plan, site, request).map(Some)
    }

    fn terms(&self, request: Request, effort: Effort, granule: usize) -> Outcome<Terms> {
        let ceiling = self.ceiling(effort)?;
        let live = self.in_use() + request.len();
        // Slack spares a job moves that repeat. Each new graph would need them all the same.
        let has_slack = !request.pool().is_captured() && effort != Effort::Thrifty;
        let budget = if has_slack { self.policy.budget(live) } else { self.physical() };
        let usual = self.policy.chunk_len(request.len(), live, ceiling);
        let terms = self.private.of(request.pools).map(|pool| &pool.terms);
        let chunk_len =
            terms.map_or(usual, |it| policy::private_chunk_len(usual, request.len(), it));
        Ok(Terms {
            granule,
            chunk_len: chunk_len.next_multiple_of(granule),
            tolerance: policy::size_tolerance(request.pool()),
            budget: budget.min(ceiling),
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
        if effort == Effort::LastResort && device.is_integrated()? {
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

    fn carry_out(&mut self, plan: &Plan, site: Site, request: Request) -> Outcome<Grant> {
        let stream = request.stream;
        plan.released.iter().for_each(|donor| self.release(donor.pool, donor.span));
        let mut edits = edits_for(&plan.released, State::Hole);
        // As a last resort the site may be in the other pool of the pair.
        let pool = self.blocks.map().value(site.near).pool;
        if let Err(error) = self.backing.place(&plan.placements, self.tenant(pool)) {
            self.blocks.apply(&edits);
            return Err(error);
        }

        let Site { near, span, .. } = site;
        plan.placements.iter().for_each(|placement| self.blocks.add_unit(near, placement.span));
        let state = self.spare_state(request);
        edits.extend(plan.spare.iter().map(|&span| Edit { near, span, state }));
        let block = edits.len();
        edits.push(Edit { near, span, state: State::Live(stream) });
        edits.extend(edits_for(&plan.moved, State::Vacated));
        let ids = self.blocks.apply(&edits);

        let vacated = &ids[block + 1..];
        if plan.moved.iter().any(|donor| donor.sort.is_busy) {
            self.streams.fence(stream, Cargo::Vacated(SmallVec::from_slice(vacated)));
        } else {
            self.abandon(vacated);
        }
        let moved_bytes = plan.moved.iter().chain(&plan.released).map(|it| it.span.len()).sum();
        plan.moved.iter().for_each(|it| self.count_held(it.pool, -(it.span.len() as isize)));
        self.count_held(pool, plan.placements.iter().map(|it| it.span.len() as isize).sum());
        self.policy.note_growth(self.physical(), if pool.is_captured() { 0 } else { moved_bytes });
        Ok(self.grant(ids[block], request))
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

    fn grow_by_segment(&mut self, request: Request, effort: Effort) -> Outcome<Option<Grant>> {
        if let Some(site) = self.idle_segment_for(request) {
            let len = self.blocks.map().span(site.near).len();
            self.transfer(site.near, request.pools);
            self.pool_stats_mut(request.pools.number()).reserved_bytes.add(len);
            return Ok(Some(self.occupy_segment(site, request)));
        }
        // The second try is for a segment whose start is not aligned.
        for padding in [0, BLOCK_ALIGN] {
            self.backing.flush()?;
            let least = (request.padded_len() + padding).max(2 * BLOCK_ALIGN);
            let room = self.ceiling(effort)?.saturating_sub(self.physical());
            let room = room.min(self.private.allowance(request.pools));
            let usual = (effort == Effort::Usual).then(|| policy::segment_len(least));
            let len = usual.filter(|&len| len <= room).unwrap_or(least);
            if len > room {
                break;
            }
            let span = self.backing.add_segment(len, self.tenant(request.pool()))?;
            self.count_held(request.pool(), span.len() as isize);
            let state = self.spare_state(request);
            let id = self.blocks.add_chain(span, request.pool(), state, None);
            if let Some(site) = Site::within(&self.blocks, id, request) {
                return Ok(Some(self.occupy_segment(site, request)));
            }
            self.blocks.remove_chain(id);
            self.release(request.pool(), span);
        }
        Ok(None)
    }

    /// A site in a wholly idle segment that a private pool can take over. It keeps all of it, so
    /// the segment must not be far too large.
    fn idle_segment_for(&self, request: Request) -> Option<Site> {
        if !request.pool().is_private() {
            return None;
        }
        let most = 2 * policy::segment_len(request.padded_len());
        let most = most.min(self.private.allowance(request.pools));
        let idle =
            self.blocks.idle(request.pool().counterpart(PoolId::GENERAL)).at_least(request.len());
        let idle = idle.take_while(|entry| entry.len <= most);
        let segments = idle.filter(|entry| self.blocks.map().is_whole_chain(entry.id));
        segments.filter_map(|entry| Site::within(&self.blocks, entry.id, request)).next()
    }

    /// Like [`Self::occupy`], in a segment that is new to the request's pool.
    fn occupy_segment(&mut self, mut site: Site, request: Request) -> Grant {
        let segment = self.blocks.map().span(site.near);
        if self.is_oversize(site.near) {
            site.span.end = segment.end;
        }
        self.occupy(site, request)
    }

    /// Makes a block of a site that lacks no memory.
    pub(super) fn occupy(&mut self, Site { near, span, .. }: Site, request: Request) -> Grant {
        let ids = self.blocks.apply(&[Edit { near, span, state: State::Live(request.stream) }]);
        self.grant(ids[0], request)
    }
}

/// One edit for each stretch of donors that touch.
fn edits_for(donors: &[Donor], state: State) -> Vec<Edit> {
    let mut edits: Vec<_> =
        donors.iter().map(|&Donor { near, span, .. }| Edit { near, span, state }).collect();
    edits.sort_unstable_by_key(|edit| edit.span);
    edits.dedup_by(|upper, lower| {
        let touch = lower.near == upper.near && lower.span.end == upper.span.start;
        if touch {
            lower.span = Span { end: upper.span.end, ..lower.span };
        }
        touch
    });
    edits
}
