//! What the driver has given and taken back.

use std::time::Duration;

use crate::types::{ChunkKind, DriverEvent};

/// The totals are the sums of all the events so far.
#[derive(Default)]
pub(crate) struct Ledger {
    held: usize,
    on_host: usize,
    reserved: usize,
    /// Since the last report, like the next.
    events: Vec<DriverEvent>,
    time: Duration,
}

impl Ledger {
    /// The physical bytes on the device, with those that the driver has yet to take back.
    pub fn held(&self) -> usize {
        self.held
    }

    /// The same on the host.
    pub fn on_host(&self) -> usize {
        self.on_host
    }

    /// The bytes of reserved addresses.
    pub fn reserved(&self) -> usize {
        self.reserved
    }

    /// For the statistics.
    pub fn take_report(&mut self) -> (Vec<DriverEvent>, Duration) {
        (std::mem::take(&mut self.events), std::mem::take(&mut self.time))
    }

    pub(super) fn note(&mut self, event: DriverEvent) {
        match event {
            DriverEvent::Reserved(len) => self.reserved += len,
            DriverEvent::Unreserved(len) => self.reserved -= len,
            DriverEvent::Created(kind, len) => *self.total_of(kind) += len,
            DriverEvent::Released(kind, len) | DriverEvent::Lost(kind, len) => {
                *self.total_of(kind) -= len;
            }
            DriverEvent::Mapped | DriverEvent::Unmapped => {}
        }
        self.events.push(event);
    }

    pub(super) fn add_time(&mut self, time: Duration) {
        self.time += time;
    }

    fn total_of(&mut self, kind: ChunkKind) -> &mut usize {
        if kind.on_host { &mut self.on_host } else { &mut self.held }
    }
}
