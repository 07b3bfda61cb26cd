//! The virtual memory backend: reservations, and chunks mapped into them.

use super::{Backing, Undo, Unit};
use crate::driver::{Driver, Outcome, RawChunk};
use crate::error::{DriverError, code};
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
            match self.device.call(|driver| driver.reserve(len, granule)) {
                Ok(start) => {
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
    pub fn place(&mut self, placements: &[Placement]) -> Outcome {
        // The addresses may be ones whose unmapping is still in the backlog.
        self.flush()?;
        let mut rollback = Vec::new();
        let device = self.device.clone();
        match device.call(|driver| self.map_all(driver, placements, &mut rollback)) {
            Ok(chunks) => {
                for (&Placement { span, from }, chunk) in placements.iter().zip(chunks) {
                    self.units.insert(span.start, (span.end, Unit::Chunk(chunk)));
                    if let Some(old) = from {
                        self.units.remove(&old.start);
                        self.vacated.insert(old.start, old.end);
                    }
                }
                Ok(())
            }
            Err(error) => {
                rollback.into_iter().rev().for_each(|undo| self.backlog.push(undo));
                // The first error is the one to report. What fails here stays in the backlog.
                let _ = self.flush();
                Err(error)
            }
        }
    }

    /// Gives up the old addresses of moved chunks, in `span`.
    pub fn abandon(&mut self, span: Span) {
        while let Some((&start, &end)) = self.vacated.range(span.start..span.end).next() {
            self.vacated.remove(&start);
            self.backlog.push(Undo::Unmap(Span { start, end }));
        }
    }

    /// Creates first and maps afterwards: running out of memory then leaves less to undo.
    fn map_all(
        &mut self,
        driver: &dyn Driver,
        placements: &[Placement],
        rollback: &mut Vec<Undo>,
    ) -> Outcome<Vec<RawChunk>> {
        let mut chunks = Vec::with_capacity(placements.len());
        for &Placement { span, from } in placements {
            chunks.push(match from {
                Some(old) => self.chunk_at(old.start)?,
                None => {
                    let chunk = driver.create_chunk(self.device.ordinal, span.len())?;
                    self.tally.physical.add(span.len());
                    self.tally.chunks.created += 1;
                    rollback.push(Undo::Release(chunk, span.len()));
                    chunk
                }
            });
        }
        for (&Placement { span, .. }, &chunk) in placements.iter().zip(&chunks) {
            driver.map(span, chunk)?;
            self.tally.chunks.mapped += 1;
            rollback.push(Undo::Unmap(span));
            driver.set_access(span, self.device.ordinal)?;
        }
        Ok(chunks)
    }

    fn chunk_at(&self, start: Address) -> Outcome<RawChunk> {
        match self.units.get(&start) {
            Some(&(_, Unit::Chunk(chunk))) => Ok(chunk),
            _ => Err(DriverError { call: "cuMemMap", code: code::INVALID_HANDLE }),
        }
    }
}
