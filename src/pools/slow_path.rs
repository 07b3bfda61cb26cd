//! The order in which dearer and dearer means are tried for a request.

use super::blocks::State;
use super::grow::Effort;
use super::site::Site;
use super::{Grant, Pools, Progress, Request};
use crate::error::{DriverError, Error, OutOfMemory, Result, code};
use crate::streams::StreamId;

impl Pools {
    /// Serves a request that the fast path could not.
    pub fn allocate_slowly(&mut self, request: Request) -> Result<Progress> {
        let Request { bytes, stream, .. } = request;
        if self.allocated.current + request.len() > self.capacity() {
            return Err(self.out_of_memory(bytes, stream));
        }

        self.collect_all(Some(stream))?;
        if let Some(grant) = self.allocate_in_place(request) {
            return Ok(Progress::Done(grant));
        }
        if let Some(grant) = unless_short(self.grow(request, Effort::Usual))? {
            self.policy.note_live(self.in_use());
            return Ok(Progress::Done(grant));
        }

        self.collect(stream)?;
        if let Some(fence) = self.next_fence(stream)? {
            return Ok(Progress::Blocked(fence));
        }

        // Every free block that waiting can help is idle now, and merged with its neighbours.
        if let Some(grant) = self.allocate_in_place(request) {
            return Ok(Progress::Done(grant));
        }
        self.release_idle(0)?;
        // A small block in the large pool may pin a lot, which is still better than failing.
        let grant = unless_short(self.grow(request, Effort::LastResort))?
            .or_else(|| self.allocate_from(request.pools.large(), request));
        grant.map(Progress::Done).ok_or_else(|| self.out_of_memory(bytes, stream))
    }

    /// The fast path, and then the slow one.
    pub(super) fn allocate_somehow(&mut self, request: Request) -> Result<Progress> {
        let cached = self.allocate_cached(request).map(Progress::Done);
        cached.map_or_else(|| self.allocate_slowly(request), Ok)
    }

    /// What the fast path overlooks, and still needs no memory mapped.
    fn allocate_in_place(&mut self, request: Request) -> Option<Grant> {
        self.allocate_cached(request)
            // A large block pins nothing in the small pool, so it may borrow there.
            .or_else(|| self.allocate_from(request.pools.small(), request))
            // Neighbours that differ in their fences have not merged, and may serve together.
            .or_else(|| {
                let site = Site::find(&self.blocks, request).filter(|site| site.missing == 0)?;
                Some(self.occupy(site, request))
            })
    }

    pub fn out_of_memory(&self, requested: usize, stream: StreamId) -> Error {
        let others = self.streams.ids().filter(|&other| other != stream);
        let cached_by_others: usize = others.map(|other| self.cached_bytes(other)).sum();
        let map = self.blocks.map();
        let tied_up = self.ties.keys().filter(|&&id| map.value(id).state == State::Pending);
        let pending = cached_by_others + tied_up.map(|&id| map.span(id).len()).sum::<usize>();
        let (live, held, in_graphs) = (self.allocated.current, self.physical(), self.graphs.free());
        Error::OutOfMemory(OutOfMemory {
            device: self.backing.device.ordinal,
            requested,
            live,
            cached: held - live - pending - in_graphs,
            pending,
            in_graphs,
            held,
            limit: self.policy.limit,
            device_free: self.backing.device.free_bytes().ok(),
        })
    }

    /// What no move could put to another use: live blocks, and the rest of the private pools.
    pub(super) fn in_use(&self) -> usize {
        self.allocated.current + self.graphs.free()
    }

    /// The most that could ever be held.
    pub(super) fn capacity(&self) -> usize {
        self.backing.device.total_bytes.min(self.policy.limit.unwrap_or(usize::MAX))
    }
}

/// A driver that is out of memory is not at fault: the next step may make room.
fn unless_short(grown: Result<Option<Grant>, DriverError>) -> Result<Option<Grant>, DriverError> {
    grown.or_else(|error| if error.code == code::OUT_OF_MEMORY { Ok(None) } else { Err(error) })
}
