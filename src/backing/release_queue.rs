//! The driver calls that the tables take as made, kept in order until they succeed.

use std::collections::VecDeque;
use std::sync::Arc;

use super::ledger::Ledger;
use crate::driver::{CopyStream, Device, Driver, Outcome, RawChunk, with_second_try};
use crate::error::DriverError;
use crate::types::{ChunkKind, DriverEvent};
use crate::units::Span;

pub(super) enum ReleaseCall {
    /// Copies that may still be running, on memory that a later call gives up.
    Wait(Arc<CopyStream>),
    Unmap(Span),
    /// A chunk and its size.
    Release(RawChunk, usize, ChunkKind),
    /// The handle of another process's chunk.
    ReleaseImported(RawChunk),
    FreeReservation(Span),
    FreeSegment(Span, ChunkKind),
    /// A chunk that takes another's place.
    Map(Span, RawChunk),
    /// For such a chunk, and the device with this ordinal.
    SetAccess(Span, usize),
}

impl ReleaseCall {
    fn run(&self, driver: &dyn Driver) -> Outcome {
        match *self {
            Self::Wait(ref copies) => copies.finish(),
            Self::Unmap(span) => driver.unmap(span),
            Self::Release(chunk, ..) | Self::ReleaseImported(chunk) => driver.release_chunk(chunk),
            Self::FreeReservation(span) => driver.free_reservation(span),
            Self::FreeSegment(span, _) => driver.free_segment(span.start),
            Self::Map(span, chunk) => driver.map(span, chunk),
            Self::SetAccess(span, device) => driver.set_access(span, device),
        }
    }

    /// What it comes to when it succeeds, or else when the context is lost.
    fn event(&self, has_succeeded: bool) -> Option<DriverEvent> {
        match (self.memory(), self) {
            (Some((kind, len)), _) if has_succeeded => Some(DriverEvent::Released(kind, len)),
            (Some((kind, len)), _) => Some(DriverEvent::Lost(kind, len)),
            (_, Self::Map(..)) if has_succeeded => Some(DriverEvent::Mapped),
            (_, Self::Unmap(_)) if has_succeeded => Some(DriverEvent::Unmapped),
            (_, Self::FreeReservation(span)) if has_succeeded => {
                Some(DriverEvent::Unreserved(span.len()))
            }
            _ => None,
        }
    }

    fn memory(&self) -> Option<(ChunkKind, usize)> {
        match *self {
            Self::Release(_, len, kind) => Some((kind, len)),
            Self::FreeSegment(span, kind) => Some((kind, span.len())),
            _ => None,
        }
    }
}

/// A call is made after all those before it, and never again once it has had its effect.
#[derive(Default)]
pub(super) struct ReleaseQueue(VecDeque<ReleaseCall>);

impl ReleaseQueue {
    pub fn extend(&mut self, calls: impl IntoIterator<Item = ReleaseCall>) {
        self.0.extend(calls);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_mappings(&self) -> bool {
        self.0.iter().any(|call| matches!(call, ReleaseCall::Map(..) | ReleaseCall::SetAccess(..)))
    }

    pub fn physical_bytes(&self) -> usize {
        self.0.iter().filter_map(ReleaseCall::memory).map(|(_, len)| len).sum()
    }

    /// Stops at the first failure, because later calls rely on earlier ones.
    pub fn run(&mut self, driver: &dyn Driver, ledger: &mut Ledger) -> Outcome {
        while let Some(call) = self.0.front() {
            let outcome = call.run(driver);
            // A call that reports a kernel's fault may still have had its effect, so it gets no other.
            if outcome.err().is_none_or(DriverError::is_fatal) {
                call.event(outcome.is_ok()).into_iter().for_each(|event| ledger.note(event));
                self.0.pop_front();
            }
            outcome?;
        }
        Ok(())
    }

    /// For the end, when no later try will come. Only a wait that fails holds up the rest.
    pub fn run_what_will_go(&mut self, device: &Device) {
        for call in self.0.drain(..) {
            let outcome = with_second_try(|| device.call(|driver| call.run(driver)));
            if matches!(call, ReleaseCall::Wait(_)) && outcome.is_err_and(|it| !it.is_fatal()) {
                return;
            }
        }
    }
}
