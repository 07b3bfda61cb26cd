//! Putting memory behind a request: chunks on the virtual memory backend, or a fallback segment.

use smallvec::SmallVec;

use super::blocks::{Edit, Label, State};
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
    /// Searches everywhere, and asks for as little as will do.
    LastResort,
}

impl Pools {
    /// `None` if there is not enough memory.
    pub(super) fn grow(&mut self, request: Request, effort: Effort) -> Outcome<Option<Grant>> {
        match self.backing.kind {
            Kind::Vmm { granule } => self.grow_by_chunks(request, effort, granule),
            Kind::Fallback(_) => self.grow_by_segment(request, effort),
        }
    }

    fn grow_by_chunks(
        &mut self,
        request: Request,
        effort: Effort,
        granule: usize,
    ) -> Outcome<Option<Grant>> {
        let stream = request.stream;
        let stream_is_idle = self.pass_fences(stream)?;
        let found = match effort {
            Effort::Usual => Site::find(&self.blocks, request),
            Effort::LastResort => Site::find_anywhere(&self.blocks, request),
        };
        let site = if found.is_some() { found } else { self.reserve(request, granule)? };
        let Some(site) = site else { return Ok(None) };

        self.backing.flush()?;
        let terms = self.terms(request, effort, granule)?;
        let find_donors = || self.donors(site, stream, stream_is_idle, granule);
        let planner = Planner::new(terms, self.physical(), find_donors);
        let Some(plan) = planner.fill(site.span, &site.holes(&self.blocks)) else {
            return Ok(None);
        };
        self.carry_out(&plan, site, request).map(Some)
    }

    fn terms(&self, request: Request, effort: Effort, granule: usize) -> Outcome<Terms> {
        let ceiling = self.ceiling(effort)?;
        let live = self.allocated.current + request.len();
        let chunk_len = self.policy.chunk_len(request.len(), live, ceiling);
        Ok(Terms {
            granule,
            chunk_len: chunk_len.next_multiple_of(granule),
            tolerance: policy::size_tolerance(request.pool()),
            budget: self.policy.budget(live).min(ceiling),
            ceiling,
            may_move: self.policy.may_move(),
            may_overshoot: effort == Effort::Usual,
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
        let span = self.backing.reserve(self.backing.device.total_bytes, least, granule)?;
        let id = self.blocks.add_chain(span, Label { pool: request.pool(), state: State::Hole });
        Ok(Site::within(&self.blocks, id, request))
    }

    fn carry_out(&mut self, plan: &Plan, site: Site, request: Request) -> Outcome<Grant> {
        let stream = request.stream;
        plan.released.iter().for_each(|donor| self.backing.release(donor.span));
        let mut edits = edits_for(&plan.released, State::Hole);
        if let Err(error) = self.backing.place(&plan.placements) {
            self.blocks.apply(&edits);
            return Err(error);
        }

        // Moved chunks bring this stream's queued work with them, so what is spare is not idle.
        let Site { near, span, .. } = site;
        let state = self.newly_cached(stream);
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
        self.policy.note_growth(self.physical(), moved_bytes);
        Ok(self.grant(ids[block], request))
    }

    fn grow_by_segment(&mut self, request: Request, effort: Effort) -> Outcome<Option<Grant>> {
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
            let span = self.backing.add_segment(len)?;
            let label = Label { pool: request.pool(), state: self.newly_cached(request.stream) };
            let id = self.blocks.add_chain(span, label);
            if let Some(site) = Site::within(&self.blocks, id, request) {
                return Ok(Some(self.occupy(site, request)));
            }
            self.blocks.remove_chain(id);
            self.backing.release(span);
        }
        Ok(None)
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
