//! Carrying out a plan, in three parts, so that the driver's calls need no lock.
//!
//! Between the first and the last, the site and the donors are claimed, and no fence is acted
//! upon. That keeps other threads' frees from reaching the backing, and the claims' old states valid.

use smallvec::SmallVec;

use super::blocks::{Claim, Edit};
use super::donors::Donor;
use super::fences::Cargo;
use super::labels::{Pool, State};
use super::plan::Plan;
use super::site::Site;
use super::{Grant, Pools, Request};
use crate::backing::Job;
use crate::driver::Outcome;

pub(crate) struct Growth {
    pub(super) request: Request,
    plan: Plan,
    /// As a last resort it is the other one of the request's pair.
    pool: Pool,
    site: Claim,
    donors: Vec<Claim>,
    job: Job,
}

/// A growth whose calls have been made.
pub(crate) struct Grown(pub(super) Box<Growth>);

impl Growth {
    pub fn run(mut self: Box<Self>) -> Grown {
        self.job.run();
        Grown(self)
    }
}

impl Pools {
    /// If so, blocks can be taken from the caches, recorded and freed, and nothing else may be done.
    #[inline]
    pub fn is_growing(&self) -> bool {
        self.is_growing
    }

    pub(super) fn claim_for(&mut self, plan: Plan, site: Site, request: Request) -> Box<Growth> {
        let pool = self.blocks.map().value(site.near).pool;
        let site = self.blocks.claim(site.near, site.span);
        let donors = stretches(&plan.moved).map(|it| self.blocks.claim(it.near, it.span)).collect();
        plan.released.iter().for_each(|donor| self.release(donor.pool, donor.span));
        let hole = |Donor { near, span, .. }| Edit { near, span, state: State::Hole };
        self.blocks.apply(&Vec::from_iter(stretches(&plan.released).map(hole)));

        let job = self.backing.prepare(plan.placements.clone(), self.tenant(pool));
        self.is_growing = true;
        Box::new(Growth { request, plan, pool, site, donors, job })
    }

    pub(super) fn end_growth(&mut self, Grown(growth): Grown) -> Outcome<Grant> {
        let Growth { request, plan, pool, site, donors, job } = *growth;
        self.is_growing = false;
        if let Err(error) = self.backing.finish(job) {
            donors.into_iter().chain([site]).for_each(|claim| self.blocks.withdraw(claim));
            return Err(error);
        }

        let near = self.blocks.settle(site, State::Live(request.stream));
        plan.placements.iter().for_each(|placement| self.blocks.add_unit(near, placement.span));
        let state = self.spare_state(request);
        self.blocks.apply(&Vec::from_iter(plan.spare.iter().map(|&span| Edit {
            near,
            span,
            state,
        })));

        let vacate = |claim| self.blocks.settle(claim, State::Vacated);
        let vacated: SmallVec<_> = donors.into_iter().map(vacate).collect();
        if plan.moved.iter().any(|donor| donor.sort.is_busy) {
            self.streams.fence(request.stream, Cargo::Vacated(vacated));
        } else {
            self.abandon(&vacated);
        }
        let moved_bytes = plan.moved.iter().chain(&plan.released).map(|it| it.span.len()).sum();
        plan.moved.iter().for_each(|it| self.count_held(it.pool, -(it.span.len() as isize)));
        self.count_held(pool, plan.placements.iter().map(|it| it.span.len() as isize).sum());
        self.policy.note_growth(self.physical(), if pool.is_captured() { 0 } else { moved_bytes });
        Ok(self.grant(self.blocks.view(near), request))
    }
}

/// The donors, with those that touch made one.
fn stretches(donors: &[Donor]) -> std::vec::IntoIter<Donor> {
    let mut stretches = donors.to_vec();
    stretches.sort_unstable_by_key(|donor| donor.span);
    stretches.dedup_by(|upper, lower| {
        let touch = lower.near == upper.near && lower.span.end == upper.span.start;
        if touch {
            lower.span.end = upper.span.end;
        }
        touch
    });
    stretches.into_iter()
}
