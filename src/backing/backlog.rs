//! The driver calls that give things up, kept in order until they succeed.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::driver::{CopyStream, Device, Driver, Outcome, RawChunk, with_second_try};
use crate::error::DriverError;
use crate::stats::{SizeClass, Stats};
use crate::units::Span;

pub(super) enum Undo {
    /// Copies that may still be running, on memory that a later call gives up.
    Wait(Arc<CopyStream>),
    Unmap(Span),
    /// A chunk and its size.
    Release(RawChunk, usize, SizeClass),
    /// The handle of another process's chunk.
    Forget(RawChunk),
    FreeReservation(Span),
    FreeSegment(Span, SizeClass),
}

impl Undo {
    fn run(&self, driver: &dyn Driver, stats: &mut Stats) -> Outcome {
        match *self {
            Self::Wait(ref copies) => copies.finish(),
            Self::Unmap(span) => driver.unmap(span).map(|()| stats.chunks.unmapped += 1),
            Self::Release(chunk, ..) | Self::Forget(chunk) => driver.release_chunk(chunk),
            Self::FreeReservation(span) => {
                driver.free_reservation(span).map(|()| stats.address_bytes.sub(span.len()))
            }
            Self::FreeSegment(span, _) => driver.free_segment(span.start),
        }?;
        if let Some((class, len)) = self.memory() {
            stats.reserved_bytes.sub(class, len);
            stats.chunks.released += 1;
        }
        Ok(())
    }

    fn memory(&self) -> Option<(SizeClass, usize)> {
        match *self {
            Self::Release(_, len, class) => Some((class, len)),
            Self::FreeSegment(span, class) => Some((class, span.len())),
            Self::Wait(_) | Self::Unmap(_) | Self::Forget(_) | Self::FreeReservation(_) => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Backlog(VecDeque<Undo>);

impl Backlog {
    pub fn push(&mut self, undo: Undo) {
        self.0.push_back(undo);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Stops at the first failure, because later calls rely on earlier ones.
    pub fn flush(&mut self, driver: &dyn Driver, stats: &mut Stats) -> Outcome {
        while let Some(undo) = self.0.front() {
            let outcome = undo.run(driver, stats);
            // A call that reports a kernel's fault may still have had its effect, so it gets no other.
            if outcome.err().is_none_or(DriverError::is_fatal) {
                let lost =
                    self.0.pop_front().and_then(|it| it.memory()).filter(|_| outcome.is_err());
                lost.into_iter().for_each(|(class, len)| stats.reserved_bytes.sub(class, len));
            }
            outcome?;
        }
        Ok(())
    }

    /// For the end, when no later try will come. Only a wait that fails holds up the rest.
    pub fn flush_what_will_go(&mut self, device: &Device, stats: &mut Stats) {
        for undo in self.0.drain(..) {
            let outcome = with_second_try(|| device.call(|driver| undo.run(driver, stats)));
            if matches!(undo, Undo::Wait(_)) && outcome.is_err_and(|error| !error.is_fatal()) {
                return;
            }
        }
    }

    #[cfg(feature = "sim")]
    pub fn physical_bytes(&self) -> usize {
        self.0.iter().filter_map(|undo| undo.memory()).map(|(_, len)| len).sum()
    }
}
