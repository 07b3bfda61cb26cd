//! The block map against one state for each unit of its addresses.

use std::ops::Range;

use super::choices::Choices;
use crate::stats::SizeClass;
use crate::tables::{BlockMap, Claim, Edit, State};
use crate::types::{BlockId, PoolId, Request, ReservationId, SizePool, StreamId};
use crate::units::{Address, BLOCK_ALIGN as UNIT, Span};

const UNITS: usize = 48;
const START: Address = Address(1 << 30);
const OWN: StreamId = StreamId(1);
const FREE: [State; 5] = [
    State::Hole,
    State::Idle,
    State::Cached(OWN, 0),
    State::Cached(OWN, 1),
    State::Cached(StreamId(0), 0),
];

struct Model {
    map: BlockMap,
    reservation: ReservationId,
    pool: SizePool,
    units: [State; UNITS],
    live: Vec<(BlockId, Range<usize>)>,
    /// Each with the states that it has taken.
    claims: Vec<(Claim, Range<usize>, Vec<State>)>,
}

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut map, pool) = (BlockMap::default(), SizePool::GENERAL_LARGE);
    let lowest = map.add_reservation(span(0..UNITS), pool, State::Idle, false);
    let (reservation, units) = (map.tag(lowest).reservation, [State::Idle; UNITS]);
    let mut model = Model { map, reservation, pool, units, live: Vec::new(), claims: Vec::new() };
    while let Some(operation) = choices.operation(9) {
        model.perform(operation, choices);
        assert_eq!(model.map.audit(), Ok(()));
        let blocks = model.map.from(model.map.reservation(reservation).lowest);
        let states =
            blocks.flat_map(|id| vec![model.map.state(id); model.map.span(id).len() / UNIT]);
        assert_eq!(Vec::from_iter(states), model.units);
        for (id, units) in &model.live {
            let block = model.map.info(*id);
            assert_eq!(
                (block.span, block.requested),
                (span(units.clone()), units.len() * UNIT - 1)
            );
        }
    }
}

impl Model {
    fn perform(&mut self, operation: usize, choices: &mut Choices<'_>) -> Option<()> {
        let free = FREE[choices.below(FREE.len())];
        match operation {
            0 | 1 => self.allocate_best_fit(1 + choices.below(8)),
            2 | 3 => {
                let (id, units) = choices.take(&mut self.live)?;
                self.map.deactivate(self.map.info(id), free);
                self.units[units].fill(free);
            }
            4 => {
                let (near, units) = self.free_units(choices)?;
                let old = self.units[units.clone()].to_vec();
                for unit in &mut self.units[units.clone()] {
                    *unit = State::Claimed { has_memory: *unit != State::Hole };
                }
                self.claims.push((self.map.claim(near, span(units.clone())), units, old));
            }
            5 => {
                let (claim, units, old) = choices.take(&mut self.claims)?;
                self.map.undo(claim);
                self.units[units].copy_from_slice(&old);
            }
            6 => {
                let (claim, units, _) = choices.take(&mut self.claims)?;
                let id = self.map.allocate(claim, self.request(units.len()));
                self.add_live(id, units);
            }
            7 => {
                let (near, units) = self.free_units(choices)?;
                self.map.apply([Edit { near, span: span(units.clone()), state: free }]);
                self.units[units].fill(free);
            }
            _ => {
                let old = self.pool.part();
                self.pool = PoolId(choices.below(3) as u32).ordinary().sized(SizeClass::Large);
                self.map.transfer(self.reservation, self.pool);
                assert_eq!(self.map.reservations_in(self.pool.part()), [self.reservation]);
                assert!(old == self.pool.part() || self.map.reservations_in(old).is_empty());
            }
        }
        Some(())
    }

    /// The best fit is the shortest run that will do, and of those the lowest.
    fn allocate_best_fit(&mut self, count: usize) {
        let mut end = 0;
        let runs = self.units.chunk_by(PartialEq::eq).filter_map(|run| {
            end += run.len();
            (run[0].is_free_for(Some(OWN)) && run.len() >= count)
                .then_some((run.len(), end - run.len()))
        });
        let (best, fit) = (runs.min(), self.map.free().best_fit(self.pool, OWN, count * UNIT));
        assert_eq!(fit.map(|it| it.entry.span()), best.map(|(len, at)| span(at..at + len)));
        if let Some((fit, (_, at))) = fit.zip(best) {
            let block = self.map.allocate_start(fit, self.request(count));
            assert_eq!(block.is_free_beside, self.map.info(block.id).is_free_beside);
            self.add_live(block.id, at..at + count);
        }
    }

    /// Neighbouring holes and free units, and any block of the reservation.
    fn free_units(&self, choices: &mut Choices<'_>) -> Option<(BlockId, Range<usize>)> {
        let start = choices.pick((0..UNITS).filter(|&at| FREE.contains(&self.units[at])))?;
        let most = self.units[start..].iter().take_while(|it| FREE.contains(it)).count();
        Some((choices.pick(self.map.ids())?, start..start + 1 + choices.below(most)))
    }

    fn add_live(&mut self, id: BlockId, units: Range<usize>) {
        self.units[units.clone()].fill(State::Live(OWN));
        self.live.push((id, units));
    }

    fn request(&self, count: usize) -> Request {
        Request {
            bytes: count * UNIT - 1,
            len: count * UNIT,
            align: UNIT,
            stream: OWN,
            pool: self.pool,
            fixed: None,
        }
    }
}

fn span(units: Range<usize>) -> Span {
    Span::at(START + units.start * UNIT, units.len() * UNIT)
}
