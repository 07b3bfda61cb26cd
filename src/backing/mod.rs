//! Physical memory and the addresses that it stands behind.
//!
//! This layer knows nothing of blocks or streams: it trusts its caller that what it is told to
//! give up is idle. Memory is added all or nothing. Giving up never fails, because calls that the
//! driver refuses stay in a backlog until [`Backing::flush`] gets them through.

mod backlog;
mod chunks;
mod host_store;
mod job;
mod observers;
mod peers;
mod segments;
mod select;
mod sharing;
mod units;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use self::backlog::{Backlog, Undo};
pub(crate) use self::host_store::HostStore;
pub(crate) use self::job::{Job, Placement};
use self::observers::Observers;
pub(crate) use self::observers::{Caller, Mailbox};
pub(crate) use self::units::Tenant;
use self::units::{Mapping, Memory, Unit};
use crate::backend::{Backend, FallbackReason};
use crate::driver::{CopyStream, Device, Driver, Outcome};
use crate::error::{Error, Result};
use crate::snapshot::History;
use crate::stats::Stats;
use crate::units::{Address, Span};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Vmm {
        granule: usize,
    },
    /// The granule is only for observers, and the driver may have none.
    Fallback {
        reason: FallbackReason,
        granule: Option<usize>,
    },
}

impl Kind {
    pub fn backend(self) -> Backend {
        match self {
            Self::Vmm { .. } => Backend::Vmm,
            Self::Fallback { .. } => Backend::Fallback,
        }
    }

    pub fn granule(self) -> Option<usize> {
        match self {
            Self::Vmm { granule } => Some(granule),
            Self::Fallback { granule, .. } => granule,
        }
    }

    /// Gives the granule. `feature` is what the fallback can't do.
    pub fn require_vmm(self, feature: &str) -> Result<usize> {
        match self {
            Self::Vmm { granule } => Ok(granule),
            Self::Fallback { reason, .. } => Err(Error::Unsupported(format!(
                "{feature} needs virtual memory management, and the allocator is on its fallback: {reason}"
            ))),
        }
    }
}

pub(crate) struct Backing {
    pub device: Arc<Device>,
    pub kind: Kind,
    /// The allocator's, like the next. They live in the lowest layer that writes to them.
    /// `reserved_bytes` has every unit, and those in the backlog.
    pub stats: Stats,
    pub history: History,
    pub observers: Observers,
    /// The other devices that may use the memory.
    peers: Vec<Arc<Device>>,
    /// By the start of their addresses.
    units: BTreeMap<Address, Unit>,
    /// No unit has been smaller.
    pub least_unit: usize,
    /// The mappings that moved chunks have left behind, by their start.
    vacated: BTreeMap<Address, Mapping>,
    /// Other processes' chunks, by the start of the reservation that they fill.
    imports: BTreeMap<Address, Vec<Span>>,
    reservations: BTreeSet<Span>,
    backlog: Backlog,
}

impl Backing {
    fn new(device: Arc<Device>, kind: Kind) -> Self {
        let (stats, history, observers, peers, units, vacated, imports, reservations, backlog) =
            Default::default();
        Self {
            device,
            kind,
            stats,
            history,
            observers,
            peers,
            units,
            least_unit: usize::MAX,
            vacated,
            imports,
            reservations,
            backlog,
        }
    }

    /// Gives up a unit. Its earlier addresses must have been [abandoned](Self::abandon) already,
    /// or the driver would keep the memory.
    pub fn release(&mut self, span: Span) {
        let Some(unit @ Unit { memory, tenant: Tenant { class, .. }, .. }) =
            self.remove_unit(span.start)
        else {
            return debug_assert!(false, "{span:?} is not a unit");
        };
        self.observers.note_going(unit.mapping());
        match memory {
            Memory::Chunk(chunk) => {
                self.backlog.push(Undo::Unmap(span));
                self.backlog.push(Undo::Release(chunk, span.len(), class));
            }
            Memory::Segment(segment) => self.backlog.push(Undo::FreeSegment(segment, class)),
        }
    }

    /// Nothing more is given up, or added, until these copies are known to have run.
    pub fn hold_for(&mut self, copies: Arc<CopyStream>) {
        self.backlog.push(Undo::Wait(copies));
    }

    /// Makes the calls that give things up.
    pub fn flush(&mut self) -> Outcome {
        if self.backlog.is_empty() {
            return Ok(());
        }
        self.announce_going();
        let outcome = self.timed(|this, driver| this.backlog.run(driver));
        self.backlog.count(&mut self.stats);
        outcome
    }

    /// The same, if that would give memory back.
    pub fn flush_memory(&mut self) -> Outcome {
        if self.backlog.physical_bytes() > 0 { self.flush() } else { Ok(()) }
    }

    /// Forgets all the memory without giving it back.
    pub fn leak(&mut self) {
        self.mappings().into_iter().for_each(|mapping| self.observers.note_going(mapping));
        self.units.clear();
        self.vacated.clear();
        self.imports.clear();
        self.reservations.clear();
        self.backlog = Backlog::default();
    }

    fn timed<T>(&mut self, calls: impl FnOnce(&mut Self, &dyn Driver) -> Outcome<T>) -> Outcome<T> {
        let (device, start) = (self.device.clone(), Instant::now());
        let outcome = device.call(|driver| calls(self, driver));
        self.stats.driver_time += start.elapsed();
        outcome
    }

    /// The addresses that are in use, for recounting.
    #[cfg(feature = "sim")]
    pub fn census(&self) -> Census {
        let unit_bytes = self.units.values().map(|unit| unit.mapping().span.len());
        Census {
            units: self.units.values().map(|unit| unit.span).collect(),
            vacated: self.vacated.values().map(|old| old.span).collect(),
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
        while let Some((&start, _)) = self.imports.first_key_value() {
            self.end_import(start);
        }
        while let Some(&reservation) = self.reservations.first() {
            self.unreserve(reservation);
        }
        self.announce_going();
        self.backlog.flush_what_will_go(&self.device);
    }
}
