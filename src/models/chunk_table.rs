//! The chunk table against lists of chunks and blocks.

use super::choices::Choices;
use crate::driver::{ChunkFlags, RawChunk};
use crate::tables::{ChunkTable, Physical};
use crate::types::{ChunkId, InactiveSplit, ReservationId};
use crate::units::{Address, Span};

const GRANULE: usize = 4;
const WHOLE: Span = Span { start: Address(1024), end: Address(1024 + 16 * GRANULE as u64) };
const RESERVATION: ReservationId = ReservationId(3);

#[derive(Default)]
struct Model {
    table: ChunkTable,
    chunks: Vec<(Span, ChunkId)>,
    stale: Vec<Span>,
    blocks: Vec<Span>,
    /// The sum of what the table has answered.
    split: InactiveSplit,
}

pub(super) fn run(choices: &mut Choices<'_>) {
    let mut model = Model::default();
    model.table.add_reservation(RESERVATION, WHOLE, Some(GRANULE));
    while let Some(operation) = choices.operation(9) {
        model.perform(operation, choices);
        model.chunks.sort_unstable();
        model.check(any_span(choices, 1, 20));
    }
}

impl Model {
    fn perform(&mut self, operation: usize, choices: &mut Choices<'_>) -> Option<()> {
        let place = any_span(choices, GRANULE, 3);
        let is_vacant = |span| !overlaps(span, self.mapped().chain(self.stale.iter().copied()));
        let is_unused = |&at: &usize| !overlaps(self.chunks[at].0, self.blocks.iter().copied());
        let unused = choices.pick((0..self.chunks.len()).filter(is_unused));
        match operation {
            0 | 1 if is_vacant(place) => {
                let physical = Physical::Chunk(RawChunk(1), ChunkFlags::default());
                self.chunks.push((place, self.table.insert(RESERVATION, place, physical)));
            }
            2 => {
                let (span, id) = self.chunks.swap_remove(unused?);
                assert_eq!(self.table.remove(id).span, span);
            }
            3 => {
                let (old, id) = self.chunks[unused?];
                let new = Some(Span::at(place.start, old.len()))
                    .filter(|&it| WHOLE.contains(it) && is_vacant(it))?;
                self.table.begin_move(id);
                self.table.finish_move(id, RESERVATION, new);
                self.chunks[unused?].0 = new;
                self.stale.push(old);
            }
            4 => {
                let old = choices.take(&mut self.stale)?;
                assert_eq!(self.table.take_stale_within(old), [old]);
            }
            5..=7 => {
                let block = any_span(choices, 1, 14);
                let backed: usize =
                    self.mapped().filter_map(|it| it.overlap(block)).map(Span::len).sum();
                if backed == block.len() && !overlaps(block, self.blocks.iter().copied()) {
                    self.count(block, true);
                    self.blocks.push(block);
                }
            }
            8 => {
                let block = choices.take(&mut self.blocks)?;
                self.count(block, false);
            }
            _ => {}
        }
        Some(())
    }

    fn count(&mut self, block: Span, is_active: bool) {
        let beside = [block.start - 1, block.end].map(|at| self.is_free(at));
        let change = self.table.count_block(RESERVATION, block, is_active, beside);
        let sign = if is_active { 1 } else { -1 };
        self.split.bytes += sign * change.bytes;
        self.split.ranges += sign * change.ranges;
    }

    fn check(&self, probe: Span) {
        assert_eq!(self.table.audit(), Ok(()));
        let ids = |is_chosen: &dyn Fn(Span) -> bool| {
            Vec::from_iter(self.chunks.iter().filter(|it| is_chosen(it.0)).map(|it| it.1))
        };
        assert_eq!(Vec::from_iter(self.table.within(probe)), ids(&|it| probe.contains(it)));
        assert_eq!(Vec::from_iter(self.table.under(probe)), ids(&|it| it.overlap(probe).is_some()));

        let mut split = InactiveSplit::default();
        for &(span, id) in &self.chunks {
            let free = Vec::from_iter((0..span.len()).map(|at| self.is_free(span.start + at)));
            let gaps = free.chunk_by(PartialEq::eq).filter(|run| run[0] && run.len() < span.len());
            let bytes: usize = gaps.clone().map(<[_]>::len).sum();
            assert_eq!((self.table[id].span, self.table[id].inactive_split_bytes()), (span, bytes));
            split.bytes += bytes as isize;
            split.ranges += gaps.count() as isize;
            let is_mapped =
                [span.start - 1, span.end].map(|at| overlaps(Span::at(at, 1), self.mapped()));
            assert_eq!(self.table.surroundings(id).is_mapped, is_mapped);
        }
        assert_eq!(self.split, split);
    }

    fn mapped(&self) -> impl Iterator<Item = Span> {
        self.chunks.iter().map(|&(span, _)| span)
    }

    fn is_free(&self, at: Address) -> bool {
        !overlaps(Span::at(at, 1), self.blocks.iter().copied())
    }
}

/// Up to `most` whole units of the reservation.
fn any_span(choices: &mut Choices<'_>, unit: usize, most: usize) -> Span {
    let start = WHOLE.start + unit * choices.below(WHOLE.len() / unit);
    Span { start, end: WHOLE.end.min(start + unit * (1 + choices.below(most))) }
}

fn overlaps(span: Span, mut others: impl Iterator<Item = Span>) -> bool {
    others.any(|other| other.overlap(span).is_some())
}
