//! The table of units, and all that follows from a change to it: the count of segments and the
//! history.

use super::{Backing, Kind};
use crate::driver::RawChunk;
use crate::snapshot::Action;
use crate::stats::SizeClass;
use crate::units::{Address, Span};

/// The least that can be given back: a chunk, or on the fallback a whole segment.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    /// What blocks can use.
    pub span: Span,
    pub memory: Memory,
    pub class: SizeClass,
}

#[derive(Clone, Copy)]
pub(super) enum Memory {
    Chunk(RawChunk),
    /// The whole `cuMemAlloc` range, which may start below the first aligned address.
    Segment(Span),
}

impl Unit {
    /// Its addresses, as the driver has them.
    pub fn mapping(self) -> Span {
        match self.memory {
            Memory::Chunk(_) => self.span,
            Memory::Segment(whole) => whole,
        }
    }
}

impl Backing {
    /// The units that lie wholly inside `span`, lowest first.
    pub fn units_in(&self, span: Span) -> impl Iterator<Item = Span> {
        let units = self.units.range(span.start..span.end).map(|(_, unit)| unit.span);
        units.filter(move |unit| unit.end <= span.end)
    }

    /// Every mapping that has not been given up, in no order.
    pub(super) fn mappings(&self) -> Vec<Span> {
        let vacated = self.vacated.iter().map(|(&start, &end)| Span { start, end });
        self.units.values().map(|unit| unit.mapping()).chain(vacated).collect()
    }

    pub(super) fn insert_unit(&mut self, unit: Unit) {
        let neighbours = self.note(Action::Map, unit.span);
        self.stats.segment.change(unit.class, 1 - neighbours);
        self.units.insert(unit.span.start, unit);
    }

    pub(super) fn remove_unit(&mut self, start: Address) -> Option<Unit> {
        let unit = self.units.remove(&start)?;
        let neighbours = self.note(Action::Unmap, unit.span);
        self.stats.segment.change(unit.class, neighbours - 1);
        Some(unit)
    }

    /// Whether units that meet at this address are of one segment.
    pub(super) fn can_join(&self, at: Address) -> bool {
        let next = self.reservations.range(Span::at(at, 0)..).next();
        matches!(self.kind, Kind::Vmm { .. }) && next.is_none_or(|next| next.start != at)
    }

    /// Adds to the history, and says how many units of the same segment touch `span`.
    fn note(&mut self, action: Action, span: Span) -> isize {
        let can_join @ [down, up] = [span.start, span.end].map(|at| self.can_join(at));
        self.history.note_chunk(action, span, can_join);
        let below = self.units.range(..span.start).next_back();
        isize::from(down && below.is_some_and(|(_, unit)| unit.span.end == span.start))
            + isize::from(up && self.units.contains_key(&span.end))
    }
}
