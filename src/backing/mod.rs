//! Physical memory and the addresses that it stands behind.
//!
//! This layer knows nothing of blocks or streams: it trusts its caller that what it is told to
//! give up is idle. Memory is added all or nothing. Giving up never fails, because calls that the
//! driver refuses stay in a backlog until [`Backing::flush`] gets them through.

mod backlog;
mod chunks;
mod segments;
mod select;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::backlog::{Backlog, Undo};
pub(crate) use self::chunks::Placement;
use crate::config::FallbackReason;
use crate::driver::{Device, Outcome, RawChunk};
use crate::stats::{ChunkCounts, Gauge};
use crate::units::{Address, Span};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Vmm { granule: usize },
    Fallback(FallbackReason),
}

/// The least that can be given back: a chunk, or on the fallback a whole segment.
#[derive(Clone, Copy)]
enum Unit {
    Chunk(RawChunk),
    /// The whole `cuMemAlloc` range, which may start below the first aligned address.
    Segment(Span),
}

/// What the driver has done for us.
#[derive(Default)]
pub(crate) struct Tally {
    /// The bytes of every unit, and of those in the backlog.
    pub physical: Gauge,
    pub chunks: ChunkCounts,
}

pub(crate) struct Backing {
    pub device: Arc<Device>,
    pub kind: Kind,
    pub tally: Tally,
    /// Each unit by the start of its addresses, with their end.
    units: BTreeMap<Address, (Address, Unit)>,
    /// The start and end of the mappings that moved chunks have left behind.
    vacated: BTreeMap<Address, Address>,
    reservations: BTreeSet<Span>,
    backlog: Backlog,
}

impl Backing {
    fn new(device: Arc<Device>, kind: Kind) -> Self {
        Self {
            device,
            kind,
            tally: Tally::default(),
            units: BTreeMap::new(),
            vacated: BTreeMap::new(),
            reservations: BTreeSet::new(),
            backlog: Backlog::default(),
        }
    }

    /// The units that lie wholly inside `span`, lowest first.
    pub fn units_in(&self, span: Span) -> impl Iterator<Item = Span> {
        let units = self.units.range(span.start..span.end);
        units
            .map(|(&start, &(end, _))| Span { start, end })
            .filter(move |unit| unit.end <= span.end)
    }

    /// Gives up a unit. Its earlier addresses must have been [abandoned](Self::abandon) already,
    /// or the driver would keep the memory.
    pub fn release(&mut self, unit: Span) {
        match self.units.remove(&unit.start) {
            Some((_, Unit::Chunk(chunk))) => {
                self.backlog.push(Undo::Unmap(unit));
                self.backlog.push(Undo::Release(chunk, unit.len()));
            }
            Some((_, Unit::Segment(segment))) => self.backlog.push(Undo::FreeSegment(segment)),
            None => debug_assert!(false, "{unit:?} is not a unit"),
        }
    }

    /// Makes the calls that give things up.
    pub fn flush(&mut self) -> Outcome {
        self.backlog.flush(&self.device, &mut self.tally)
    }

    /// Forgets all the memory without giving it back.
    pub fn leak(&mut self) {
        self.units.clear();
        self.vacated.clear();
        self.reservations.clear();
        self.backlog = Backlog::default();
    }

    /// The bytes of addresses that are reserved.
    pub fn reserved(&self) -> usize {
        self.reservations.iter().map(|span| span.len()).sum()
    }

    /// The addresses that are in use, for recounting.
    #[cfg(feature = "sim")]
    pub fn census(&self) -> Census {
        let span = |(&start, &end): (&Address, &Address)| Span { start, end };
        let unit_bytes = self.units.iter().map(|(&start, &(end, unit))| match unit {
            Unit::Chunk(_) => end - start,
            Unit::Segment(segment) => segment.len(),
        });
        Census {
            units: self.units.iter().map(|(start, (end, _))| span((start, end))).collect(),
            vacated: self.vacated.iter().map(span).collect(),
            reservations: self.reservations.iter().copied().collect(),
            physical: unit_bytes.sum::<usize>() + self.backlog.physical_bytes(),
        }
    }
}

#[cfg(feature = "sim")]
pub(crate) struct Census {
    pub units: Vec<Span>,
    pub vacated: Vec<Span>,
    pub reservations: Vec<Span>,
    pub physical: usize,
}

impl Drop for Backing {
    /// The owner has waited for the work that uses the memory, or [leaked](Backing::leak) it.
    fn drop(&mut self) {
        self.abandon(Span::EVERYTHING);
        for unit in self.units_in(Span::EVERYTHING).collect::<Vec<_>>() {
            self.release(unit);
        }
        while let Some(&reservation) = self.reservations.first() {
            self.unreserve(reservation);
        }
        self.backlog.flush_what_will_go(&self.device, &mut self.tally);
    }
}
