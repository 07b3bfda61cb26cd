//! Deciding which chunks to move, release and create for a site. Nothing here has any effect.

use std::collections::{BTreeMap, VecDeque};

use super::donors::{Donor, Sort};
use crate::backing::Placement;
use crate::units::Span;

/// The bounds of a plan. Sizes are whole granules, and totals are physical bytes.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub granule: usize,
    /// The size of a new chunk, where there is room for it.
    pub chunk_len: usize,
    /// A chunk suits the site if its size is within this factor of a new one's.
    pub tolerance: usize,
    /// Up to this total, creating a chunk is better than moving one.
    pub budget: usize,
    /// The total never passes this.
    pub ceiling: usize,
    /// How much the request's pool may gain.
    pub allowance: usize,
    pub may_move: bool,
    /// Whether the last new chunk is a whole one, even if less would do.
    pub may_overshoot: bool,
}

#[derive(Default)]
pub(super) struct Plan {
    /// To be carried out before the placements.
    pub released: Vec<Donor>,
    pub moved: Vec<Donor>,
    pub placements: Vec<Placement>,
    /// What the placements add beyond the site.
    pub spare: Vec<Span>,
}

pub(super) struct Planner<F> {
    terms: Terms,
    /// The physical bytes once the plan so far has been carried out.
    total: usize,
    /// Called once, and only if a donor is needed.
    find_donors: Option<F>,
    /// Each with its rank, best first.
    donors: BTreeMap<Sort, VecDeque<(usize, Donor)>>,
    plan: Plan,
}

impl<F: FnOnce() -> Vec<Donor>> Planner<F> {
    pub fn new(terms: Terms, physical: usize, find_donors: F) -> Self {
        let (find_donors, donors) = (Some(find_donors), BTreeMap::new());
        Self { terms, total: physical, find_donors, donors, plan: Plan::default() }
    }

    /// Backs the part of each hole that is in `site`. `None` if the ceiling is in the way.
    pub fn fill(mut self, site: Span, holes: &[Span]) -> Option<Plan> {
        for &hole in holes {
            self.fill_hole(site, hole)?;
        }
        Some(self.plan)
    }

    fn fill_hole(&mut self, site: Span, hole: Span) -> Option<()> {
        let needed = hole.overlap(site)?.rounded_out(self.terms.granule);
        // The last chunk may stick out of the site, upwards if there is room there.
        let upwards = needed.end < hole.end;
        let room = if upwards { hole.end - needed.start } else { needed.end - hole.start };
        let mut filled = 0;
        let at = |offset: usize, len: usize| {
            Span::at(if upwards { needed.start + offset } else { needed.end - offset - len }, len)
        };
        while filled < needed.len() {
            let (len, from) = self.next_chunk(needed.len() - filled, room - filled)?;
            self.plan.placements.push(Placement { span: at(filled, len), from });
            filled += len;
        }
        let Span { start, end } = at(0, filled);
        let beyond = [Span { start, end: site.start }, Span { start: site.end, end }];
        self.plan.spare.extend(beyond.into_iter().filter(|span| span.start < span.end));
        Some(())
    }

    /// The size and the source of one chunk towards `needed` bytes, of at most `room`.
    fn next_chunk(&mut self, needed: usize, room: usize) -> Option<(usize, Option<Span>)> {
        let Terms {
            granule, chunk_len, tolerance, budget, ceiling, may_move, may_overshoot, ..
        } = self.terms;
        let wanted = chunk_len.min(if may_overshoot { room } else { needed });
        let suitable = wanted / tolerance..=room.min(chunk_len * tolerance);
        while self.total + wanted > budget || wanted > self.terms.allowance {
            let (is_over_budget, allowance) = (self.total + wanted > budget, self.terms.allowance);
            let may_come =
                |it: Sort| may_move && it.can_move && (!it.is_foreign || it.len <= allowance);
            if let Some(donor) = self.take_donor(|it| may_come(it) && suitable.contains(&it.len)) {
                return Some(self.move_chunk(donor));
            }
            // An idle chunk of the wrong size or kind is traded for one of the right size.
            if let Some(donor) =
                self.take_donor(|it| !it.is_busy && (is_over_budget || !it.is_foreign))
            {
                self.total -= donor.span.len();
                if !donor.sort.is_foreign {
                    self.terms.allowance = allowance.saturating_add(donor.span.len());
                }
                self.plan.released.push(donor);
                continue;
            }
            // A busy one can't be released without waiting, and is better moved than left.
            if let Some(donor) = self.take_donor(|it| may_come(it) && it.len <= room) {
                return Some(self.move_chunk(donor));
            }
            break;
        }
        let affordable =
            ceiling.saturating_sub(self.total).min(self.terms.allowance) / granule * granule;
        let len = if wanted <= affordable { wanted } else { affordable.min(needed) };
        self.total += len;
        self.terms.allowance -= len;
        (len > 0).then_some((len, None))
    }

    fn move_chunk(&mut self, donor: Donor) -> (usize, Option<Span>) {
        if donor.sort.is_foreign {
            self.terms.allowance -= donor.span.len();
        }
        self.plan.moved.push(donor);
        (donor.span.len(), Some(donor.span))
    }

    /// The best of the donors whose sort is `accepted`.
    fn take_donor(&mut self, accepted: impl Fn(Sort) -> bool) -> Option<Donor> {
        let found = self.find_donors.take().map(|find| find());
        for (rank, donor) in found.into_iter().flatten().enumerate() {
            self.donors.entry(donor.sort).or_default().push_back((rank, donor));
        }
        let sorts = self.donors.iter_mut().filter(|&(&sort, _)| accepted(sort));
        let ranked = sorts.filter_map(|(_, donors)| Some((donors.front()?.0, donors)));
        let (_, best) = ranked.min_by_key(|&(rank, _)| rank)?;
        best.pop_front().map(|(_, donor)| donor)
    }
}
