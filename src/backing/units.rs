//! The table of units, and all that follows from a change to it: the count of segments and the
//! history.

use super::{Backing, Kind};
use crate::driver::{ChunkFlags, RawChunk};
use crate::snapshot::Action;
use crate::stats::SizeClass;
use crate::units::{Address, Span};

/// The least that can be given back: a chunk, or on the fallback a whole segment.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    /// What blocks can use.
    pub span: Span,
    pub memory: Memory,
    pub tenant: Tenant,
}

/// Whose a unit is.
#[derive(Clone, Copy)]
pub(crate) struct Tenant {
    /// The number of a private pool, or 0.
    pub pool: u32,
    pub class: SizeClass,
    pub flags: ChunkFlags,
}

/// Addresses as the driver has them, and the number of their pool.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mapping {
    pub span: Span,
    pub pool: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Memory {
    Chunk(RawChunk),
    /// The whole `cuMemAlloc` range, which may start below the first aligned address.
    Segment(Span),
}

impl Unit {
    pub fn mapping(self) -> Mapping {
        let span = match self.memory {
            Memory::Chunk(_) => self.span,
            Memory::Segment(whole) => whole,
        };
        Mapping { span, pool: self.tenant.pool }
    }
}

impl Backing {
    /// The units that lie wholly inside `span`, lowest first.
    pub fn units_in(&self, span: Span) -> impl Iterator<Item = Span> {
        let units = self.units.range(span.start..span.end).map(|(_, unit)| unit.span);
        units.filter(move |unit| unit.end <= span.end)
    }

    /// The units that overlap `span`, which has memory throughout, lowest first.
    pub fn units_under(&self, span: Span) -> impl Iterator<Item = Span> {
        let first = self.units.range(..=span.start).next_back();
        let start = first.map_or(span.start, |(&start, _)| start);
        self.units.range(start..span.end).map(|(_, unit)| unit.span)
    }

    pub fn flags_of(&self, unit: Span) -> Option<ChunkFlags> {
        self.units.get(&unit.start).map(|unit| unit.tenant.flags)
    }

    /// Gives all that is mapped in `span` to another pool. The old one has no observer.
    pub fn hand_over(&mut self, span: Span, pool: u32) {
        let _ = self.flush();
        let units = self.units.range_mut(span.start..span.end).map(|(_, unit)| unit);
        let mut arrivals = Vec::new();
        for unit in units.filter(|unit| unit.tenant.pool != pool) {
            unit.tenant.pool = pool;
            arrivals.push(unit.mapping());
        }
        self.vacated.range_mut(span.start..span.end).for_each(|(_, old)| old.pool = pool);
        self.announce_arrived(arrivals);
    }

    /// Every mapping that has not been given up, in no order.
    pub(super) fn mappings(&self) -> Vec<Mapping> {
        let vacated = self.vacated.values().copied();
        self.units.values().map(|unit| unit.mapping()).chain(vacated).collect()
    }

    pub(super) fn insert_unit(&mut self, unit: Unit) {
        let neighbours = self.note(Action::Map, unit.span);
        self.stats.segment.change(unit.tenant.class, 1 - neighbours);
        self.least_unit = self.least_unit.min(unit.span.len());
        self.units.insert(unit.span.start, unit);
    }

    pub(super) fn remove_unit(&mut self, start: Address) -> Option<Unit> {
        let unit = self.units.remove(&start)?;
        let neighbours = self.note(Action::Unmap, unit.span);
        self.stats.segment.change(unit.tenant.class, neighbours - 1);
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
