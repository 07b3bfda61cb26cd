//! Putting other chunks behind addresses that are in use.

use std::sync::Arc;

use super::memory_calls::Backing;
use super::release_queue::ReleaseCall;
use crate::driver::{ChunkFlags, CopyStream, Outcome, RawChunk, with_second_try};
use crate::stats::SizeClass;
use crate::types::{ChunkKind, DriverEvent};
use crate::units::Span;

/// A chunk, and the addresses of its own that it has or is to have.
#[derive(Clone, Copy)]
pub(crate) struct OwnedChunk {
    pub handle: RawChunk,
    pub span: Span,
    pub flags: ChunkFlags,
    pub class: SizeClass,
}

/// A chunk and all its mappings.
pub(crate) struct MappedChunk {
    pub chunk: OwnedChunk,
    pub places: Vec<Span>,
}

impl OwnedChunk {
    fn release(&self) -> ReleaseCall {
        let kind = ChunkKind { class: self.class, on_host: self.flags.on_host };
        ReleaseCall::Release(self.handle, self.span.len(), kind)
    }
}

/// At each moment an address has the chunk that the tables will say, or none. So no write is lost.
impl Backing {
    /// Makes a new chunk with the contents of each of `parts`, or none at all. The chunks are mapped
    /// nowhere, and no observer hears of them. No work may be writing to the parts.
    pub fn duplicate(
        &mut self,
        parts: &[(Span, ChunkFlags)],
        class: SizeClass,
        copies: &Arc<CopyStream>,
    ) -> Outcome<Vec<OwnedChunk>> {
        self.flush()?;
        self.require_host_memory(parts.iter().map(|&(span, flags)| (span.len(), flags)))?;
        let len = parts.iter().map(|(span, _)| span.len()).sum();
        let scratch = self.reserve(len, len, self.kind.granule().unwrap_or(1))?;
        let (mut unmap, mut release) = (vec![ReleaseCall::FreeReservation(scratch)], Vec::new());
        let (mut chunks, mut next) = (Vec::new(), scratch.start);
        let outcome = self.timed(|this, driver| {
            parts.iter().try_for_each(|&(part, flags)| {
                let chunk = this.create_chunk(driver, part.len(), class, flags, &mut release)?;
                let place = Span::at(next, part.len());
                this.map_chunk(driver, place, chunk, &mut unmap)?;
                chunks.push(OwnedChunk { handle: chunk, span: part, flags, class });
                next = place.end;
                copies.copy_within(part, place.start)
            })
        });
        let outcome = outcome.and_then(|()| copies.finish());
        if outcome.is_err() {
            unmap.splice(..0, release);
            unmap.push(ReleaseCall::Wait(copies.clone()));
        }
        self.roll_back(unmap);
        outcome.map(|()| chunks)
    }

    /// Unmaps `old` everywhere, and hands `new` back. If it can't, `old` is put back and `new` given up.
    pub fn take_away(
        &mut self,
        old: &MappedChunk,
        new: Vec<OwnedChunk>,
    ) -> Outcome<Vec<OwnedChunk>> {
        let mut places = Vec::new();
        let outcome = self.flush().and_then(|()| {
            self.timed(|this, driver| {
                old.places.iter().try_for_each(|&span| {
                    driver.unmap(span)?;
                    this.ledger.note(DriverEvent::Unmapped);
                    places.push(span);
                    Ok(())
                })
            })
        });
        if let Err(error) = outcome {
            self.put_in_place(&[MappedChunk { chunk: old.chunk, places }], &new)?;
            return Err(error);
        }
        Ok(new)
    }

    /// Maps chunks at addresses that have none, and gives up the `unused` ones. A call that the driver
    /// refuses stays queued.
    pub fn put_in_place(&mut self, chunks: &[MappedChunk], unused: &[OwnedChunk]) -> Outcome {
        for MappedChunk { chunk, places } in chunks {
            for &span in places {
                let access =
                    Vec::from_iter(self.users().map(|it| ReleaseCall::SetAccess(span, it)));
                self.queue.extend([ReleaseCall::Map(span, chunk.handle)].into_iter().chain(access));
            }
        }
        self.queue.extend(unused.iter().map(OwnedChunk::release));
        with_second_try(|| self.flush())
    }

    /// Whether some addresses that are in use lack their memory until the next flush succeeds.
    pub fn has_queued_mappings(&self) -> bool {
        self.queue.has_mappings()
    }
}
