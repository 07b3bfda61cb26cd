//! The virtual memory backend: reservations, and chunks mapped into them.

use super::{Backing, Mapping, Memory, Tenant, Undo, Unit};
use crate::driver::{Driver, Outcome, RawChunk};
use crate::error::{DriverError, code};
use crate::stats::SizeClass;
use crate::units::{Address, Span};

/// One chunk to put behind some addresses.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub span: Span,
    /// Where the chunk is now, or `None` for a new one.
    pub from: Option<Span>,
}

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

    /// Maps all the chunks or none. A moved chunk stays mapped at its old addresses too, until they
    /// are [abandoned](Self::abandon).
    pub fn place(&mut self, placements: &[Placement], tenant: Tenant) -> Outcome {
        let Tenant { pool, class, .. } = tenant;
        // The addresses may be ones whose unmapping is still in the backlog.
        self.flush()?;
        let mut rollback = Vec::new();
        match self.timed(|this, driver| this.map_all(driver, placements, tenant, &mut rollback)) {
            Ok(chunks) => {
                // Removals come first, so that the history never counts a chunk twice.
                placements.iter().filter_map(|it| it.from).for_each(|old| self.vacate(old, class));
                for (&Placement { span, .. }, chunk) in placements.iter().zip(chunks) {
                    self.insert_unit(Unit { span, memory: Memory::Chunk(chunk), tenant });
                }
                self.announce_mapped(placements.iter().map(|it| Mapping { span: it.span, pool }));
                Ok(())
            }
            Err(error) => {
                self.roll_back(rollback);
                Err(error)
            }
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

    fn vacate(&mut self, old: Span, new_class: SizeClass) {
        if let Some(unit) = self.remove_unit(old.start) {
            self.vacated.insert(old.start, unit.mapping());
            self.stats.reserved_bytes.transfer(unit.tenant.class, new_class, old.len());
            self.stats.chunks.moved += 1;
        }
    }

    /// Creates first and maps afterwards: running out of memory then leaves less to undo.
    fn map_all(
        &mut self,
        driver: &dyn Driver,
        placements: &[Placement],
        Tenant { class, flags, .. }: Tenant,
        rollback: &mut Vec<Undo>,
    ) -> Outcome<Vec<RawChunk>> {
        let mut chunks = Vec::with_capacity(placements.len());
        for &Placement { span, from } in placements {
            chunks.push(match from {
                Some(old) => self.chunk_at(old.start)?,
                None => {
                    let chunk = driver.create_chunk(self.device.ordinal, span.len(), flags)?;
                    self.stats.reserved_bytes.add(class, span.len());
                    self.stats.chunks.created += 1;
                    rollback.push(Undo::Release(chunk, span.len(), class));
                    chunk
                }
            });
        }
        for (&Placement { span, .. }, &chunk) in placements.iter().zip(&chunks) {
            self.map(driver, span, chunk, rollback)?;
        }
        Ok(chunks)
    }

    pub(super) fn map(
        &mut self,
        driver: &dyn Driver,
        span: Span,
        chunk: RawChunk,
        rollback: &mut Vec<Undo>,
    ) -> Outcome {
        driver.map(span, chunk)?;
        self.stats.chunks.mapped += 1;
        rollback.push(Undo::Unmap(span));
        self.set_access(driver, span)
    }

    pub(super) fn chunk_at(&self, start: Address) -> Outcome<RawChunk> {
        match self.units.get(&start) {
            Some(&Unit { memory: Memory::Chunk(chunk), .. }) => Ok(chunk),
            _ => Err(DriverError { call: "cuMemMap", code: code::INVALID_HANDLE }),
        }
    }
}
