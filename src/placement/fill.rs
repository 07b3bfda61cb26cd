//! Choosing which chunks to move, release and create for a target's holes.

use std::collections::{BTreeMap, VecDeque};

use super::movable::ChunkTraits;
use super::plan::{FillPlan, FreeChunk, Target};
use crate::units::Span;

/// The bounds of a plan. Sizes are whole granules, and totals are physical bytes.
#[derive(Clone, Copy)]
pub(super) struct PlanLimits {
    pub granule: usize,
    /// The size of a new chunk, where there is room for it.
    pub chunk_len: usize,
    /// A chunk suits the target if its size is within this factor of a new one's.
    pub tolerance: usize,
    /// Up to this total, creating a chunk is better than moving one.
    pub budget: usize,
    /// The total never passes this.
    pub ceiling: usize,
    /// What new chunks may take on the host, once the ceiling has been reached.
    pub host_room: usize,
    /// How much the request's pool may gain.
    pub allowance: usize,
    pub may_move: bool,
    /// Whether the last new chunk is a whole one, even if less would do. If not, the chunks end
    /// where the target does.
    pub may_overshoot: bool,
}

pub(super) struct Filler<F> {
    limits: PlanLimits,
    /// The physical bytes once the plan so far has been carried out.
    total: usize,
    /// Called once, and only if a free chunk is needed.
    find_chunks: Option<F>,
    /// Each with its rank, best first.
    free: BTreeMap<ChunkTraits, VecDeque<(usize, FreeChunk)>>,
    plan: FillPlan,
}

impl<F: FnOnce() -> Vec<(FreeChunk, ChunkTraits)>> Filler<F> {
    pub fn new(target: Target, limits: PlanLimits, held: usize, find_chunks: F) -> Self {
        let (released, maps, on_host, moves_busy_chunks, spare) = Default::default();
        let plan = FillPlan { target, released, maps, on_host, moves_busy_chunks, spare };
        Self { limits, total: held, find_chunks: Some(find_chunks), free: BTreeMap::new(), plan }
    }

    /// Backs the part of each hole that is in the target. `None` if the ceiling is in the way.
    pub fn fill(mut self, holes: &[Span]) -> Option<FillPlan> {
        for &hole in holes {
            self.fill_hole(hole)?;
        }
        Some(self.plan)
    }

    fn fill_hole(&mut self, hole: Span) -> Option<()> {
        let target = self.plan.target.span;
        let needed = hole.overlap(target)?.rounded_out(self.limits.granule);
        // The last chunk may stick out of the target, upwards if there is room there.
        let upwards = needed.end < hole.end;
        let room = if upwards { hole.end - needed.start } else { needed.end - hole.start };
        let mut filled = 0;
        let at = |offset: usize, len: usize| {
            Span::at(if upwards { needed.start + offset } else { needed.end - offset - len }, len)
        };
        let is_shared = if upwards { target.end < needed.end } else { needed.start < target.start };
        while filled < needed.len() {
            let wanted = self.wanted(needed.len() - filled, room - filled, is_shared);
            let (len, moved) = match self.next_chunk(wanted, needed.len() - filled, room - filled) {
                Some(on_device) => on_device,
                None => {
                    let len = self.next_on_host(wanted)?;
                    self.plan.on_host.insert(at(filled, len));
                    (len, None)
                }
            };
            self.plan.maps.push((at(filled, len), moved));
            filled += len;
        }
        let Span { start, end } = at(0, filled);
        let beyond = [Span { start, end: target.start }, Span { start: target.end, end }];
        self.plan.spare.extend(beyond.into_iter().filter(|span| span.start < span.end));
        Some(())
    }

    /// The size for the next new chunk. A last granule that the next block will share is a chunk by
    /// itself, so that a block pins nothing more of its neighbour's.
    fn wanted(&self, needed: usize, room: usize, is_last_shared: bool) -> usize {
        let PlanLimits { granule, chunk_len, may_overshoot, .. } = self.limits;
        if may_overshoot {
            return chunk_len.min(room);
        }
        let own = if is_last_shared && needed > granule { needed - granule } else { needed };
        own.div_ceil(own.div_ceil(chunk_len)).next_multiple_of(granule)
    }

    /// The size and the source of one chunk towards `needed` bytes, of at most `room`.
    fn next_chunk(
        &mut self,
        wanted: usize,
        needed: usize,
        room: usize,
    ) -> Option<(usize, Option<FreeChunk>)> {
        let PlanLimits { granule, chunk_len, tolerance, budget, ceiling, may_move, .. } =
            self.limits;
        let suitable = wanted / tolerance..=room.min(chunk_len * tolerance);
        while self.total + wanted > budget || wanted > self.limits.allowance {
            let (is_over_budget, allowance) = (self.total + wanted > budget, self.limits.allowance);
            let may_come = |it: ChunkTraits| {
                may_move && it.can_move && (!it.is_foreign || it.len <= allowance)
            };
            if let Some(free) = self.take(|it| may_come(it) && suitable.contains(&it.len)) {
                return Some(self.move_chunk(free));
            }
            // An idle chunk of the wrong size or kind is traded for one of the right size.
            if let Some((chunk, traits)) =
                self.take(|it| !it.is_busy && (is_over_budget || !it.is_foreign))
            {
                self.total -= traits.len;
                if !traits.is_foreign {
                    self.limits.allowance = allowance.saturating_add(traits.len);
                }
                self.plan.released.push(chunk);
                continue;
            }
            // A busy one can't be released without waiting, and is better moved than left.
            if let Some(free) = self.take(|it| may_come(it) && it.len <= room) {
                return Some(self.move_chunk(free));
            }
            break;
        }
        let affordable =
            ceiling.saturating_sub(self.total).min(self.limits.allowance) / granule * granule;
        let len = if wanted <= affordable { wanted } else { affordable.min(needed) };
        self.total += len;
        self.limits.allowance -= len;
        (len > 0).then_some((len, None))
    }

    fn next_on_host(&mut self, wanted: usize) -> Option<usize> {
        self.limits.host_room = self.limits.host_room.checked_sub(wanted)?;
        self.limits.allowance = self.limits.allowance.checked_sub(wanted)?;
        Some(wanted)
    }

    fn move_chunk(
        &mut self,
        (chunk, traits): (FreeChunk, ChunkTraits),
    ) -> (usize, Option<FreeChunk>) {
        if traits.is_foreign {
            self.limits.allowance -= traits.len;
        }
        self.plan.moves_busy_chunks |= traits.is_busy;
        (traits.len, Some(chunk))
    }

    /// The best of the free chunks whose traits are `accepted`.
    fn take(&mut self, accepted: impl Fn(ChunkTraits) -> bool) -> Option<(FreeChunk, ChunkTraits)> {
        let found = self.find_chunks.take().map(|find| find());
        for (rank, (chunk, traits)) in found.into_iter().flatten().enumerate() {
            self.free.entry(traits).or_default().push_back((rank, chunk));
        }
        let kinds = self.free.iter_mut().filter(|&(&traits, _)| accepted(traits));
        let ranked =
            kinds.filter_map(|(&traits, chunks)| Some((chunks.front()?.0, traits, chunks)));
        let (_, traits, best) = ranked.min_by_key(|&(rank, ..)| rank)?;
        best.pop_front().map(|(_, chunk)| (chunk, traits))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interval_map::IntervalId;
    use crate::types::ChunkId;
    use crate::units::Address;

    const HELD: usize = 100;
    /// Nothing more may be held if a free chunk will do.
    const LIMITS: PlanLimits = PlanLimits {
        granule: 2,
        chunk_len: 8,
        tolerance: 2,
        budget: HELD,
        ceiling: usize::MAX,
        host_room: 0,
        allowance: usize::MAX,
        may_move: true,
        may_overshoot: true,
    };
    const IDLE: ChunkTraits =
        ChunkTraits { len: 8, is_busy: false, is_foreign: false, can_move: true };
    const FOREIGN: ChunkTraits = ChunkTraits { is_foreign: true, ..IDLE };

    fn span(start: u64, len: usize) -> Span {
        Span::at(Address(start), len)
    }

    fn plan(limits: PlanLimits, span: Span, hole: Span, free: &[ChunkTraits]) -> Option<FillPlan> {
        let near = IntervalId(0);
        let chunk = |(id, &traits): (u32, &ChunkTraits)| {
            let span = Span::at(Address(u64::from(id) << 10), traits.len);
            (FreeChunk { id: ChunkId(id), span, near }, traits)
        };
        let target = Target { near, span, missing: span.len() };
        Filler::new(target, limits, HELD, || (1..).zip(free).map(chunk).collect()).fill(&[hole])
    }

    /// The bytes that are created, moved and released for a target at the start of a large hole.
    fn bytes(limits: PlanLimits, len: usize, free: &[ChunkTraits]) -> Option<[usize; 3]> {
        let FillPlan { maps, released, .. } = plan(limits, span(0, len), span(0, 1000), free)?;
        let sum =
            |moves| maps.iter().filter(|it| it.1.is_some() == moves).map(|it| it.0.len()).sum();
        Some([sum(false), sum(true), released.iter().map(|it| it.span.len()).sum()])
    }

    #[test]
    fn chunks_are_created_up_to_the_budget_and_moved_beyond_it() {
        let made = |budget| bytes(PlanLimits { budget, ..LIMITS }, 16, &[IDLE, IDLE]);
        assert_eq!(made(HELD + 16), Some([16, 0, 0]));
        assert_eq!(made(HELD + 15), Some([8, 8, 0]));
        assert_eq!(bytes(LIMITS, 16, &[IDLE]), Some([8, 8, 0]));
    }

    #[test]
    fn a_chunk_of_the_wrong_size_is_traded_if_idle_and_moved_if_busy() {
        let sized = |len, is_busy| bytes(LIMITS, 8, &[ChunkTraits { len, is_busy, ..IDLE }]);
        assert_eq!([4, 16].map(|len| sized(len, false)), [Some([8, 4, 0]), Some([0, 16, 0])]);
        assert_eq!([2, 18].map(|len| sized(len, false)), [Some([8, 0, 2]), Some([8, 0, 18])]);
        assert_eq!(sized(18, true), Some([0, 18, 0]));
        assert_eq!(bytes(LIMITS, 8, &[ChunkTraits { len: 2, ..IDLE }; 6]), Some([8, 0, 8]));
    }

    #[test]
    fn the_last_chunk_shrinks_to_fit_under_the_ceiling() {
        let made = |ceiling, len| bytes(PlanLimits { ceiling, ..LIMITS }, len, &[]).map(|it| it[0]);
        assert_eq!([made(HELD + 16, 9), made(HELD + 15, 9)], [Some(16), Some(10)]);
        assert_eq!(made(HELD + 9, 9), None);
    }

    #[test]
    fn the_host_gives_what_is_past_the_ceiling() {
        let limits = PlanLimits { ceiling: HELD + 2, may_overshoot: false, ..LIMITS };
        let on_host = |host_room| {
            plan(PlanLimits { host_room, ..limits }, span(0, 16), span(0, 100), &[IDLE])
        };
        assert_eq!(on_host(6).unwrap().on_host, [span(10, 6)].into());
        assert!(on_host(5).is_none());
    }

    #[test]
    fn a_pool_gains_no_more_than_its_allowance() {
        let made = |allowance, len, free| {
            bytes(PlanLimits { allowance, budget: usize::MAX, ..LIMITS }, len, free)
        };
        assert_eq!(made(8, 8, &[IDLE]), Some([8, 0, 0]));
        assert_eq!(made(8, 16, &[FOREIGN, IDLE]), Some([8, 8, 0]));
        assert_eq!(made(8, 16, &[FOREIGN]), None);
        assert_eq!(made(0, 8, &[ChunkTraits { can_move: false, ..IDLE }]), Some([8, 0, 8]));

        let taken = |allowance| bytes(PlanLimits { allowance, ..LIMITS }, 16, &[FOREIGN; 2]);
        assert_eq!([taken(16), taken(15)], [Some([0, 16, 0]), None]);
    }

    #[test]
    fn the_last_chunk_sticks_out_upwards_or_else_downwards() {
        let spare = |target, hole| plan(LIMITS, target, hole, &[]).unwrap().spare;
        assert_eq!(spare(span(20, 10), span(0, 100)), [span(30, 6)]);
        assert_eq!(spare(span(20, 10), span(0, 30)), [span(14, 6)]);
        assert_eq!(spare(span(20, 10), span(18, 12)), [span(18, 2)]);
        assert_eq!(spare(span(20, 10), span(0, 32)), [span(30, 2)]);
    }
}
