//! The driver calls that give things up, kept in order until they succeed.

use std::collections::VecDeque;

use super::Tally;
use crate::driver::{Device, Driver, Outcome, RawChunk, with_second_try};
use crate::units::Span;

#[derive(Clone, Copy)]
pub(super) enum Undo {
    Unmap(Span),
    /// A chunk and its size.
    Release(RawChunk, usize),
    FreeReservation(Span),
    FreeSegment(Span),
}

impl Undo {
    fn run(self, driver: &dyn Driver, tally: &mut Tally) -> Outcome {
        match self {
            Self::Unmap(span) => driver.unmap(span),
            Self::Release(chunk, _) => driver.release_chunk(chunk),
            Self::FreeReservation(span) => driver.free_reservation(span),
            Self::FreeSegment(span) => driver.free_segment(span.start),
        }?;
        tally.physical.sub(self.physical_bytes());
        tally.chunks.unmapped += u64::from(matches!(self, Self::Unmap(_)));
        tally.chunks.released += u64::from(self.physical_bytes() > 0);
        Ok(())
    }

    fn physical_bytes(self) -> usize {
        match self {
            Self::Release(_, len) => len,
            Self::FreeSegment(span) => span.len(),
            Self::Unmap(_) | Self::FreeReservation(_) => 0,
        }
    }
}

#[derive(Default)]
pub(super) struct Backlog(VecDeque<Undo>);

impl Backlog {
    pub fn push(&mut self, undo: Undo) {
        self.0.push_back(undo);
    }

    /// Stops at the first failure, because later calls rely on earlier ones.
    pub fn flush(&mut self, device: &Device, tally: &mut Tally) -> Outcome {
        if self.0.is_empty() {
            return Ok(());
        }
        device.call(|driver| {
            while let Some(undo) = self.0.front() {
                undo.run(driver, tally)?;
                self.0.pop_front();
            }
            Ok(())
        })
    }

    /// For the end, when no later try will come: a failure doesn't hold up the rest.
    pub fn flush_what_will_go(&mut self, device: &Device, tally: &mut Tally) {
        for undo in self.0.drain(..) {
            let _ = with_second_try(|| device.call(|driver| undo.run(driver, tally)));
        }
    }

    #[cfg(feature = "sim")]
    pub fn physical_bytes(&self) -> usize {
        self.0.iter().map(|undo| undo.physical_bytes()).sum()
    }
}
