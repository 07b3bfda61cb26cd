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
struct Cell {
    /// The last unit that was put here.
    unit: Span,
    /// The unit's first cell, where `taken` is counted.
    head: usize,
    taken: usize,
}

pub(super) struct Chain {
    pub span: Span,
    pub lowest: IntervalId,
    /// A cell is 2^this bytes.
    shift: u32,
    cells: Vec<Cell>,
}

/// What one active block adds to the pinned bytes and to the number of free stretches they make.
#[derive(Clone, Copy, Default)]
pub(super) struct Pinned {
    pub bytes: isize,
    pub stretches: isize,
}

impl Chain {
    /// With no granule, the chain is one unit.
    pub fn new(span: Span, lowest: IntervalId, granule: Option<usize>) -> Self {
        let whole = granule.is_none().then_some(Cell { unit: span, head: 0, taken: 0 });
        let shift = granule.unwrap_or(span.len().next_power_of_two()).ilog2();
        Self { span, lowest, shift, cells: Vec::from_iter(whole) }
    }

    pub fn add_unit(&mut self, unit: Span) {
        let cells = self.cell(unit.start)..self.cell(unit.end);
        let cell = Cell { unit, head: cells.start, taken: 0 };
        self.cells.resize(self.cells.len().max(cells.end), cell);
        self.cells[cells].fill(cell);
    }

    /// The free bytes that are pinned in a unit.
    pub fn pinned_in(&self, unit: Span) -> usize {
        let taken = self.cells[self.cell(unit.start)].taken;
        if taken > 0 { unit.len() - taken } else { 0 }
    }

    /// Counts a block that becomes active or stops being so. `is_free_beside` is for the addresses
    /// just below and above it.
    #[inline(always)]
    pub fn count(&mut self, block: Span, is_active: bool, is_free_beside: [bool; 2]) -> Pinned {
        let low @ Cell { unit, .. } = self.cells[self.cell(block.start)];
        let mut sum = Pinned::default();
        let mut part = block;
        let mut high = low;
        if unit.end < block.end {
            high = self.cells[self.cell(block.end - 1)];
            self.count_part(low, unit.end - block.start, is_active, &mut sum);
            part.start = high.unit.start;
        }
        self.count_part(high, part.len(), is_active, &mut sum);
        sum.stretches += isize::from(is_free_beside[0] & (unit.start < block.start))
            + isize::from(is_free_beside[1] & (block.end < high.unit.end));
        sum
    }

    /// The first block in a unit pins the rest of it. Any other takes its part out of one stretch.
    #[inline(always)]
    fn count_part(&mut self, cell: Cell, part: usize, is_active: bool, sum: &mut Pinned) {
        let taken = &mut self.cells[cell.head].taken;
        let others = if is_active { *taken } else { *taken - part };
        *taken = if is_active { others + part } else { others };
        sum.bytes += if others == 0 { cell.unit.len() as isize } else { 0 } - part as isize;
        sum.stretches -= isize::from(others > 0);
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
        (chain.span.end, chain.cells) = (chain.span.start, Vec::new());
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
