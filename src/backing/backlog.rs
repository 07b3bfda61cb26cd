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
    fn run(&self, driver: &dyn Driver) -> Outcome {
        match *self {
            Self::Wait(ref copies) => copies.finish(),
            Self::Unmap(span) => driver.unmap(span),
            Self::Release(chunk, ..) | Self::Forget(chunk) => driver.release_chunk(chunk),
            Self::FreeReservation(span) => driver.free_reservation(span),
            Self::FreeSegment(span, _) => driver.free_segment(span.start),
        }
    }

    /// Counts the call that this would undo.
    pub fn count_made(&self, stats: &mut Stats) {
        stats.chunks.mapped += u64::from(matches!(self, Self::Unmap(_)));
        if let Some((class, len)) = self.memory() {
            stats.reserved_bytes.add(class, len);
            stats.chunks.created += 1;
        }
    }

    fn count_undone(&self, has_succeeded: bool, stats: &mut Stats) {
        self.memory().into_iter().for_each(|(class, len)| stats.reserved_bytes.sub(class, len));
        match *self {
            _ if !has_succeeded => {}
            Self::Unmap(_) => stats.chunks.unmapped += 1,
            Self::FreeReservation(span) => stats.address_bytes.sub(span.len()),
            Self::Release(..) | Self::FreeSegment(..) => stats.chunks.released += 1,
            Self::Wait(_) | Self::Forget(_) => {}
        }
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
pub(super) struct Backlog {
    waiting: VecDeque<Undo>,
    /// Not counted yet. Each says whether it succeeded.
    ended: Vec<(Undo, bool)>,
}

impl Backlog {
    pub fn push(&mut self, undo: Undo) {
        self.waiting.push_back(undo);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Stops at the first failure, because later calls rely on earlier ones.
    pub fn run(&mut self, driver: &dyn Driver) -> Outcome {
        while let Some(undo) = self.waiting.front() {
            let outcome = undo.run(driver);
            // A call that reports a kernel's fault may still have had its effect, so it gets no other.
            if outcome.err().is_none_or(DriverError::is_fatal) {
                self.ended.extend(self.waiting.pop_front().map(|undo| (undo, outcome.is_ok())));
            }
            outcome?;
        }
        Ok(())
    }

    /// Counts what has run.
    pub fn count(&mut self, stats: &mut Stats) {
        for (undo, has_succeeded) in std::mem::take(&mut self.ended) {
            undo.count_undone(has_succeeded, stats);
        }
    }

    /// For the end, when no later try will come. Only a wait that fails holds up the rest.
    pub fn flush_what_will_go(&mut self, device: &Device) {
        for undo in self.waiting.drain(..) {
            let outcome = with_second_try(|| device.call(|driver| undo.run(driver)));
            if matches!(undo, Undo::Wait(_)) && outcome.is_err_and(|error| !error.is_fatal()) {
                return;
            }
        }
    }

    pub fn physical_bytes(&self) -> usize {
        self.waiting.iter().filter_map(|undo| undo.memory()).map(|(_, len)| len).sum()
    }
}
