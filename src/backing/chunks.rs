//! The virtual memory backend: reservations, and the addresses that chunks leave.

use super::{Backing, Memory, Undo, Unit};
use crate::driver::{Outcome, RawChunk};
use crate::error::{DriverError, code};
use crate::stats::SizeClass;
use crate::units::{Address, Span};

impl Backing {
    /// Reserves `preferred` bytes of addresses, or halves that as often as the driver refuses, down
    /// to `least`. The span is whole granules.
    pub fn reserve(&mut self, preferred: usize, least: usize, granule: usize) -> Outcome<Span> {
        let least = least.next_multiple_of(granule);
        let mut len = preferred;
        loop {
            len = len.next_multiple_of(granule).max(least);
            match self.timed(|_, driver| driver.reserve(len, granule)) {
                Ok(start) => {
                    self.stats.address_bytes.add(len);
                    self.reservations.insert(Span::at(start, len));
                    return Ok(Span::at(start, len));
                }
                Err(DriverError { code: code::OUT_OF_MEMORY | code::INVALID_VALUE, .. })
                    if len > least =>
                {
                    len /= 2;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives up a reservation that has nothing in it.
    pub fn unreserve(&mut self, reservation: Span) {
        if self.reservations.remove(&reservation) {
            self.backlog.push(Undo::FreeReservation(reservation));
        }
    }

    /// Gives up the old addresses of moved chunks, in `span`.
    pub fn abandon(&mut self, span: Span) {
        while let Some((&start, &old)) = self.vacated.range(span.start..span.end).next() {
            self.vacated.remove(&start);
            self.observers.note_going(old);
            self.backlog.push(Undo::Unmap(old.span));
        }
    }

    /// The first error is the one to report, so what fails here just stays in the backlog.
    pub(super) fn roll_back(&mut self, rollback: Vec<Undo>) {
        rollback.into_iter().rev().for_each(|undo| self.backlog.push(undo));
        let _ = self.flush();
    }

    pub(super) fn vacate(&mut self, old: Span, new_class: SizeClass) {
        if let Some(unit) = self.remove_unit(old.start) {
            self.vacated.insert(old.start, unit.mapping());
            self.stats.reserved_bytes.transfer(unit.tenant.class, new_class, old.len());
            self.stats.chunks.moved += 1;
        }
    }

    pub(super) fn chunk_at(&self, start: Address) -> Outcome<RawChunk> {
        match self.units.get(&start) {
            Some(&Unit { memory: Memory::Chunk(chunk), .. }) => Ok(chunk),
            _ => Err(DriverError { call: "cuMemMap", code: code::INVALID_HANDLE }),
        }
    }
}
