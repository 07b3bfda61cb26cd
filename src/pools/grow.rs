//! Putting memory behind a request: chunks on the virtual memory backend, or a fallback segment.

use smallvec::SmallVec;

use super::blocks::{Edit, State};
use super::donors::Donor;
use super::fences::Cargo;
use super::plan::{Plan, Planner, Terms};
use super::site::Site;
use super::{Grant, Pools, Request, policy};
use crate::backing::Kind;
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
            Kind::Vmm { granule } => self.grow_by_chunks(request, effort, granule),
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
        let stream = Some(request.stream).filter(|_| !request.pool().is_private());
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
            let mut donors = self.donors(site, stream, stream_is_idle, granule);
            if effort == Effort::Thrifty {
                donors.sort_by_key(|donor| !donor.is_busy);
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
        // Slack spares a job moves that repeat. Each new private pool would need them all the same.
        let has_slack = !request.pool().is_private() && effort != Effort::Thrifty;
        let budget = if has_slack { self.policy.budget(live) } else { self.physical() };
        let chunk_len = self.policy.chunk_len(request.len(), live, ceiling);
        Ok(Terms {
            granule,
            chunk_len: chunk_len.next_multiple_of(granule),
            tolerance: policy::size_tolerance(request.pool()),
            budget: budget.min(ceiling),
            ceiling,
            may_move: self.policy.may_move(),
            may_overshoot: effort != Effort::LastResort,
        })
    }

    /// The most that may be held now.
    fn ceiling(&self, effort: Effort) -> Outcome<usize> {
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
        plan.released.iter().for_each(|donor| self.backing.release(donor.span));
        let mut edits = edits_for(&plan.released, State::Hole);
        // As a last resort the site may be in the other pool of the pair.
        let class = self.blocks.map().value(site.near).pool.class();
        if let Err(error) = self.backing.place(&plan.placements, class) {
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
        if plan.moved.iter().any(|donor| donor.is_busy) {
            self.streams.fence(stream, Cargo::Vacated(SmallVec::from_slice(vacated)));
        } else {
            self.abandon(vacated);
        }
        let moved_bytes = plan.moved.iter().chain(&plan.released).map(|it| it.span.len()).sum();
        let is_private = request.pool().is_private();
        if is_private {
            self.backing
                .stats
                .graph_pool_bytes
                .add(plan.placements.iter().map(|it| it.span.len()).sum());
        }
        self.policy.note_growth(self.physical(), if is_private { 0 } else { moved_bytes });
        Ok(self.grant(ids[block], request))
    }

    /// The state of what growth adds beyond the request. Chunks that move within the general pools
    /// bring the stream's queued work with them, so it is not idle there.
    pub(super) fn spare_state(&mut self, request: Request) -> State {
        if request.pool().is_private() {
            return State::Idle;
        }
        self.streams.mark(request.stream);
        self.newly_cached(request.stream)
    }

    fn grow_by_segment(&mut self, request: Request, effort: Effort) -> Outcome<Option<Grant>> {
        if let Some(site) = self.idle_segment_for(request) {
            self.blocks.transfer_chain(site.near, request.pool());
            return Ok(Some(self.occupy_segment(site, request)));
        }
        // The second try is for a segment whose start is not aligned.
        for padding in [0, BLOCK_ALIGN] {
            self.backing.flush()?;
            let least = (request.padded_len() + padding).max(2 * BLOCK_ALIGN);
            let room = self.ceiling(effort)?.saturating_sub(self.physical());
            let usual = (effort == Effort::Usual).then(|| policy::segment_len(least));
            let len = usual.filter(|&len| len <= room).unwrap_or(least);
            if len > room {
                break;
            }
            let span = self.backing.add_segment(len, request.pool().class())?;
            let state = self.spare_state(request);
            let id = self.blocks.add_chain(span, request.pool(), state, None);
            if let Some(site) = Site::within(&self.blocks, id, request) {
                return Ok(Some(self.occupy_segment(site, request)));
            }
            self.blocks.remove_chain(id);
            self.backing.release(span);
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
        let idle = self.blocks.idle(request.pool().general()).at_least(request.len());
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
        if request.pool().is_private() {
            self.backing.stats.graph_pool_bytes.add(segment.len());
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
