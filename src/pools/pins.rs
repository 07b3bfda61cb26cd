//! Counting the free bytes that active blocks pin, in constant time.
//!
//! A block pins free bytes only in the units that its two ends lie in. So each chain has a table
//! from granule to unit, and each unit a count of the bytes that such ends take.

use crate::interval_map::IntervalId;
use crate::units::{Address, Span};

/// Names a chain while it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChainId(u32);

#[derive(Clone, Copy)]
struct Unit {
    span: Span,
    taken: usize,
}

pub(super) struct Chain {
    pub span: Span,
    pub lowest: IntervalId,
    /// A cell is 2^this bytes.
    shift: u32,
    /// For each cell, the place in `units` of the last that was put there.
    cells: Vec<u32>,
    /// A place is used again when another unit covers its start.
    units: Vec<Unit>,
    spare: Vec<u32>,
}

/// What one active block adds to the pinned bytes and to the number of free stretches they make.
#[derive(Clone, Copy, Default)]
pub(super) struct Pinned {
    pub bytes: isize,
    pub stretches: isize,
}

impl Unit {
    /// The first block in a unit pins the rest of it. Any other takes its part out of one stretch.
    #[inline(always)]
    fn count(&mut self, part: usize, is_active: bool, sum: &mut Pinned) {
        let others = if is_active { self.taken } else { self.taken - part };
        self.taken = if is_active { others + part } else { others };
        sum.bytes += if others == 0 { self.span.len() as isize } else { 0 } - part as isize;
        sum.stretches -= isize::from(others > 0);
    }
}

impl Chain {
    /// With no granule, the chain is one unit.
    pub fn new(span: Span, lowest: IntervalId, granule: Option<usize>) -> Self {
        let shift = granule.unwrap_or(span.len().next_power_of_two()).ilog2();
        let (cells, units, spare) = Default::default();
        let mut chain = Self { span, lowest, shift, cells, units, spare };
        if granule.is_none() {
            chain.add_unit(span);
        }
        chain
    }

    pub fn add_unit(&mut self, span: Span) {
        let cells = self.cell(span.start)..self.cell(span.end - 1) + 1;
        self.cells.resize(self.cells.len().max(cells.end), u32::MAX);
        for cell in cells.clone() {
            let old = self.units.get(self.cells[cell] as usize);
            if old.is_some_and(|old| self.cell(old.span.start) == cell) {
                self.spare.push(self.cells[cell]);
            }
        }
        let place = self.spare.pop().unwrap_or(self.units.len() as u32);
        self.units.resize(self.units.len().max(place as usize + 1), Unit { span, taken: 0 });
        self.units[place as usize] = Unit { span, taken: 0 };
        self.cells[cells].fill(place);
    }

    /// The free bytes that are pinned in a unit.
    pub fn pinned_in(&self, unit: Span) -> usize {
        let Unit { taken, .. } = self.units[self.cells[self.cell(unit.start)] as usize];
        if taken > 0 { unit.len() - taken } else { 0 }
    }

    /// Counts a block that becomes active or stops being so. `is_free_beside` is for the addresses
    /// just below and above it.
    #[inline(always)]
    pub fn count(&mut self, block: Span, is_active: bool, is_free_beside: [bool; 2]) -> Pinned {
        let (mut sum, mut part) = (Pinned::default(), block);
        let mut unit = self.unit_at(block.start);
        sum.stretches += isize::from(is_free_beside[0] & (unit.span.start < block.start));
        if unit.span.end < block.end {
            unit.count(unit.span.end - block.start, is_active, &mut sum);
            unit = self.unit_at(block.end - 1);
            part.start = unit.span.start;
        }
        unit.count(part.len(), is_active, &mut sum);
        sum.stretches += isize::from(is_free_beside[1] & (block.end < unit.span.end));
        sum
    }

    #[inline(always)]
    fn unit_at(&mut self, at: Address) -> &mut Unit {
        let place = self.cells[self.cell(at)];
        &mut self.units[place as usize]
    }

    #[inline]
    fn cell(&self, at: Address) -> usize {
        (at - self.span.start) >> self.shift
    }
}

#[derive(Default)]
pub(super) struct Chains {
    all: Vec<Chain>,
    spare: Vec<ChainId>,
}

impl Chains {
    /// The id that the next chain gets.
    pub fn next_id(&self) -> ChainId {
        self.spare.last().copied().unwrap_or(ChainId(self.all.len() as u32))
    }

    pub fn add(&mut self, chain: Chain) {
        match self.spare.pop() {
            Some(id) => self[id] = chain,
            None => self.all.push(chain),
        }
    }

    pub fn remove(&mut self, id: ChainId) {
        let chain = &mut self[id];
        *chain = Chain::new(Span::at(chain.span.start, 0), chain.lowest, Some(1));
        self.spare.push(id);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Chain> {
        self.all.iter().filter(|chain| chain.span.len() > 0)
    }
}

impl std::ops::Index<ChainId> for Chains {
    type Output = Chain;

    #[inline]
    fn index(&self, id: ChainId) -> &Chain {
        &self.all[id.0 as usize]
    }
}

impl std::ops::IndexMut<ChainId> for Chains {
    #[inline]
    fn index_mut(&mut self, id: ChainId) -> &mut Chain {
        &mut self.all[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(start: u64, end: u64) -> Span {
        Span { start: Address(start), end: Address(end) }
    }

    #[test]
    fn a_block_pins_the_rest_of_the_units_at_its_ends() {
        let mut chain = Chain::new(span(0, 64), IntervalId(0), Some(2));
        [span(0, 8), span(8, 12), span(12, 28)].into_iter().for_each(|unit| chain.add_unit(unit));
        let mut count = |block, is_active, is_free_beside| {
            let Pinned { bytes, stretches } = chain.count(block, is_active, is_free_beside);
            (bytes, stretches)
        };
        assert_eq!(count(span(3, 13), true, [true; 2]), (3 + 15, 2));
        assert_eq!(count(span(20, 22), true, [true; 2]), (-2, 1));
        assert_eq!(count(span(0, 3), true, [false; 2]), (-3, -1));
        assert_eq!(count(span(3, 13), false, [false, true]), (-5 - 1, -1));
        assert_eq!(
            [span(0, 8), span(8, 12), span(12, 28)].map(|it| chain.pinned_in(it)),
            [5, 0, 14]
        );
    }

    #[test]
    fn the_places_of_units_that_have_been_covered_are_used_again() {
        let mut chain = Chain::new(span(0, 64), IntervalId(0), Some(2));
        for len in [2, 8, 4, 16, 2, 8].into_iter().cycle().take(60) {
            (0..64).step_by(len).for_each(|at| chain.add_unit(span(at, at + len as u64)));
            assert!((0..64).all(|at| chain.unit_at(Address(at)).span.len() == len));
        }
        assert_eq!(chain.units.len(), 32);
    }
}
