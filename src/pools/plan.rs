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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interval_map::IntervalId;
    use crate::pools::labels::Pool;
    use crate::units::Address;

    const HELD: usize = 100;
    /// Nothing more may be held if a donor will do.
    const TERMS: Terms = Terms {
        granule: 2,
        chunk_len: 8,
        tolerance: 2,
        budget: HELD,
        ceiling: usize::MAX,
        allowance: usize::MAX,
        may_move: true,
        may_overshoot: true,
    };
    const IDLE: Sort = Sort { len: 8, is_busy: false, is_foreign: false, can_move: true };
    const FOREIGN: Sort = Sort { is_foreign: true, ..IDLE };

    fn span(start: u64, len: usize) -> Span {
        Span::at(Address(start), len)
    }

    fn plan(terms: Terms, site: Span, hole: Span, sorts: &[Sort]) -> Option<Plan> {
        let donor = |(at, &sort): (u64, &Sort)| Donor {
            near: IntervalId(0),
            span: span(at << 10, sort.len),
            pool: Pool::LARGE,
            sort,
        };
        Planner::new(terms, HELD, || (1..).zip(sorts).map(donor).collect()).fill(site, &[hole])
    }

    /// The bytes that are created, moved and released for a site at the start of a large hole.
    fn bytes(terms: Terms, len: usize, sorts: &[Sort]) -> Option<[usize; 3]> {
        let plan = plan(terms, span(0, len), span(0, 1000), sorts)?;
        let created = plan.placements.iter().filter(|it| it.from.is_none()).map(|it| it.span.len());
        let sum = |donors: &[Donor]| donors.iter().map(|it| it.span.len()).sum();
        Some([created.sum(), sum(&plan.moved), sum(&plan.released)])
    }

    #[test]
    fn chunks_are_created_up_to_the_budget_and_moved_beyond_it() {
        let made = |budget| bytes(Terms { budget, ..TERMS }, 16, &[IDLE, IDLE]);
        assert_eq!(made(HELD + 16), Some([16, 0, 0]));
        assert_eq!(made(HELD + 15), Some([8, 8, 0]));
        assert_eq!(bytes(TERMS, 16, &[IDLE]), Some([8, 8, 0]));
    }

    #[test]
    fn a_chunk_of_the_wrong_size_is_traded_if_idle_and_moved_if_busy() {
        let sized = |len, is_busy| bytes(TERMS, 8, &[Sort { len, is_busy, ..IDLE }]);
        assert_eq!([4, 16].map(|len| sized(len, false)), [Some([8, 4, 0]), Some([0, 16, 0])]);
        assert_eq!([2, 18].map(|len| sized(len, false)), [Some([8, 0, 2]), Some([8, 0, 18])]);
        assert_eq!(sized(18, true), Some([0, 18, 0]));
        assert_eq!(bytes(TERMS, 8, &[Sort { len: 2, ..IDLE }; 6]), Some([8, 0, 8]));
    }

    #[test]
    fn the_last_chunk_shrinks_to_fit_under_the_ceiling() {
        let made = |ceiling, len| bytes(Terms { ceiling, ..TERMS }, len, &[]).map(|it| it[0]);
        assert_eq!([made(HELD + 16, 9), made(HELD + 15, 9)], [Some(16), Some(10)]);
        assert_eq!(made(HELD + 9, 9), None);
    }

    #[test]
    fn a_pool_gains_no_more_than_its_allowance() {
        let made = |allowance, len, sorts| {
            bytes(Terms { allowance, budget: usize::MAX, ..TERMS }, len, sorts)
        };
        assert_eq!(made(8, 8, &[IDLE]), Some([8, 0, 0]));
        assert_eq!(made(8, 16, &[FOREIGN, IDLE]), Some([8, 8, 0]));
        assert_eq!(made(8, 16, &[FOREIGN]), None);
        assert_eq!(made(0, 8, &[Sort { can_move: false, ..IDLE }]), Some([8, 0, 8]));

        let taken = |allowance| bytes(Terms { allowance, ..TERMS }, 16, &[FOREIGN; 2]);
        assert_eq!([taken(16), taken(15)], [Some([0, 16, 0]), None]);
    }

    #[test]
    fn the_last_chunk_sticks_out_upwards_or_else_downwards() {
        let spare = |site, hole| plan(TERMS, site, hole, &[]).unwrap().spare;
        assert_eq!(spare(span(20, 10), span(0, 100)), [span(30, 6)]);
        assert_eq!(spare(span(20, 10), span(0, 30)), [span(14, 6)]);
        assert_eq!(spare(span(20, 10), span(18, 12)), [span(18, 2)]);
        assert_eq!(spare(span(20, 10), span(0, 32)), [span(30, 2)]);
    }
}
