//! Putting chunks behind addresses, all or none.
//!
//! The driver's calls are slow, so they are a job that needs nothing of the backing's.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Backing, Backlog, Mapping, Memory, Tenant, Undo, Unit};
use crate::driver::{Device, Driver, Outcome, RawChunk};
use crate::units::Span;

/// One chunk to put behind some addresses.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub span: Span,
    /// Where the chunk is now, or `None` for a new one.
    pub from: Option<Span>,
}

/// It has the backlog, so until it is [finished](Backing::finish) nothing may be given up or added.
pub(crate) struct Job {
    device: Arc<Device>,
    users: Vec<usize>,
    tenant: Tenant,
    /// It comes first: the addresses may be ones whose unmapping is still in it.
    backlog: Backlog,
    placements: Vec<Placement>,
    /// By placement. The new ones are `None` until they have been created.
    chunks: Outcome<Vec<Option<RawChunk>>>,
    rollback: Vec<Undo>,
    time: Duration,
}

impl Job {
    pub fn run(&mut self) {
        let (device, start) = (self.device.clone(), Instant::now());
        if let Err(error) = device.call(|driver| self.make_calls(driver)) {
            self.chunks = Err(error);
        }
        self.time = start.elapsed();
    }

    /// Creates first and maps afterwards: running out of memory then leaves less to undo.
    fn make_calls(&mut self, driver: &dyn Driver) -> Outcome {
        let Tenant { class, flags, .. } = self.tenant;
        let chunks = self.chunks.as_mut().map_err(|error| *error)?;
        self.backlog.run(driver)?;
        for (Placement { span, .. }, slot) in self.placements.iter().zip(&mut *chunks) {
            if slot.is_none() {
                let chunk = driver.create_chunk(self.device.ordinal, span.len(), flags)?;
                self.rollback.push(Undo::Release(*slot.insert(chunk), span.len(), class));
            }
        }
        let mut pairs = self.placements.iter().zip(chunks.iter().flatten());
        pairs.try_for_each(|(it, &chunk)| {
            map(driver, it.span, chunk, &self.users, &mut self.rollback)
        })
    }
}

/// Maps a chunk, and opens it to the devices `users`.
pub(super) fn map(
    driver: &dyn Driver,
    span: Span,
    chunk: RawChunk,
    users: &[usize],
    rollback: &mut Vec<Undo>,
) -> Outcome {
    driver.map(span, chunk)?;
    rollback.push(Undo::Unmap(span));
    users.iter().try_for_each(|&device| driver.set_access(span, device))
}

impl Backing {
    /// A whole job at once.
    pub fn place(&mut self, placements: Vec<Placement>, tenant: Tenant) -> Outcome {
        let mut job = self.prepare(placements, tenant);
        job.run();
        self.finish(job)
    }

    pub fn prepare(&mut self, placements: Vec<Placement>, tenant: Tenant) -> Job {
        self.announce_going();
        let chunk = |it: &Placement| it.from.map(|old| self.chunk_at(old.start)).transpose();
        Job {
            chunks: placements.iter().map(chunk).collect(),
            device: self.device.clone(),
            users: self.users(),
            tenant,
            backlog: std::mem::take(&mut self.backlog),
            placements,
            rollback: Vec::new(),
            time: Duration::ZERO,
        }
    }

    /// Takes in a job that has run, or undoes it. A moved chunk stays mapped at its old addresses
    /// too, until they are [abandoned](Self::abandon).
    pub fn finish(&mut self, job: Job) -> Outcome {
        let Job { tenant, backlog, placements, chunks, rollback, time, .. } = job;
        debug_assert!(self.backlog.is_empty());
        self.backlog = backlog;
        self.backlog.count(&mut self.stats);
        rollback.iter().for_each(|undo| undo.count_made(&mut self.stats));
        self.stats.driver_time += time;
        let chunks = chunks.inspect_err(|_| self.roll_back(rollback))?;

        // Removals come first, so that the history never counts a chunk twice.
        placements.iter().filter_map(|it| it.from).for_each(|old| self.vacate(old, tenant.class));
        for (&Placement { span, .. }, chunk) in placements.iter().zip(chunks.into_iter().flatten())
        {
            self.insert_unit(Unit { span, memory: Memory::Chunk(chunk), tenant });
        }
        self.announce_mapped(
            placements.iter().map(|it| Mapping { span: it.span, pool: tenant.pool }),
        );
        Ok(())
    }
}
