//! The order in which dearer and dearer means are tried for a request.

use super::grow::Effort;
use super::growth::{Grown, Growth};
use super::labels::PoolId;
use super::site::Site;
use super::{Grant, Pools, Progress, Request};
use crate::backend::Backend;
use crate::backing::Kind;
use crate::driver::{ChunkFlags, Outcome};
use crate::error::{Error, LimitedPool, OutOfMemory, Result, code};
use crate::snapshot::Action;
use crate::streams::StreamId;
use crate::units::MAX_BYTES;

pub(crate) enum Start {
    Ended(Progress),
    /// To be run, with or without the lock, and given to [`Pools::resume_slowly`].
    Growing(Box<Growth>),
}

impl Pools {
    /// Serves a request that the fast path could not.
    pub fn start_slowly(&mut self, request: Request) -> Result<Start> {
        self.review_habits();
        let request @ Request { bytes, stream, pools, .. } = self.rounded(request);
        let passes_own_limit = self.private.of(pools).is_some_and(|pool| {
            pool.terms
                .limit
                .is_some_and(|it| pool.stats.allocated_bytes.current + request.len() > it)
        });
        if self.live_bytes() + request.len() > self.capacity() || passes_own_limit {
            return Err(self.shortage(bytes, Some(stream), pools));
        }

        self.collect_all(Some(stream))?;
        let effort = self.choose_effort(request)?;
        let found = match effort {
            Effort::Thrifty => self.allocate_from_cache(request).or_else(|| self.borrow(request)),
            _ => self.allocate_in_place(request),
        };
        if let Some(grant) = found {
            return Ok(Start::Ended(Progress::Done(grant)));
        }

        let created = self.backing.stats.chunks.created;
        let grown = match self.backing.kind {
            // A pool with flags may need several tries.
            Kind::Vmm { granule } if self.private.flags(pools) == ChunkFlags::default() => {
                match self.begin_growth(request, effort, granule) {
                    Ok(Some(growth)) => return Ok(Start::Growing(growth)),
                    other => other.map(|_| None),
                }
            }
            Kind::Vmm { .. } => self.grow(request, effort),
            Kind::Fallback { .. } => {
                // A segment can't be made of idle ones, so they go first.
                self.collect_garbage(stream, request.len());
                self.grow(request, effort)
            }
        };
        self.after_growth(request, grown, created).map(Start::Ended)
    }

    pub fn resume_slowly(&mut self, grown: Grown) -> Result<Progress> {
        let (request, created) = (grown.0.request, self.backing.stats.chunks.created);
        let grown = self.end_growth(grown).map(Some);
        self.after_growth(request, grown, created)
    }

    /// `created` is the count of chunks before it.
    fn after_growth(
        &mut self,
        request: Request,
        grown: Outcome<Option<Grant>>,
        created: u64,
    ) -> Result<Progress> {
        let (stream, grown) = (request.stream, unless_short(grown)?);
        if grown.is_some() {
            self.policy.note_live(self.in_use());
            self.collect_garbage(stream, 0);
        }
        // Lodging is not worth a wait.
        let request = Request { is_lodger: false, ..request };
        let Some(grant) = grown.or_else(|| self.allocate_in_place(request)) else {
            return self.allocate_when_short(request);
        };
        // A fence breaks a cache up, so there is none until the others' memory has been missed.
        if self.backing.stats.chunks.created > created {
            self.fence_caches(Some(stream).filter(|_| !self.has_unmovable_cache(request)));
        }
        Ok(Progress::Done(grant))
    }

    fn allocate_when_short(&mut self, request: Request) -> Result<Progress> {
        let Request { bytes, stream, pools, .. } = request;
        self.was_short = true;
        self.collect(stream)?;
        let only = self.is_short_by_own_limit(request)?.then(|| pools.number());
        if let Some(fence) = self.next_fence(stream, only)? {
            return Ok(Progress::Blocked(fence));
        }

        // Every free block that waiting can help is idle now, and merged with its neighbours.
        if let Some(grant) = self.allocate_in_place(request) {
            return Ok(Progress::Done(grant));
        }
        self.release_idle_of(only, 0)?;
        // A small block in the large pool may pin a lot, which is still better than failing.
        let grant = unless_short(self.grow(request, Effort::LastResort))?
            .or_else(|| self.allocate_from(request.pools.large(), request));
        grant.map(Progress::Done).ok_or_else(|| self.shortage(bytes, Some(stream), pools))
    }

    /// Whether a request has been short of memory since the last call.
    pub fn take_shortage(&mut self) -> bool {
        std::mem::take(&mut self.was_short)
    }

    /// The fast path and then the slow one, with the lock held throughout.
    pub(super) fn allocate_somehow(&mut self, request: Request) -> Result<Progress> {
        if let Some(grant) = self.allocate_cached(request) {
            return Ok(Progress::Done(grant));
        }
        match self.start_slowly(request)? {
            Start::Ended(progress) => Ok(progress),
            Start::Growing(growth) => self.resume_slowly(growth.run()),
        }
    }

    fn choose_effort(&mut self, request: Request) -> Outcome<Effort> {
        self.note_draw(request.stream);
        self.inherit(request);
        if self.must_be_thrifty(request) {
            // If it is idle, it is in nobody's way.
            self.collect(request.stream)?;
        }
        let is_vmm = self.backing.kind.backend() == Backend::Vmm;
        Ok(if is_vmm && self.must_be_thrifty(request) { Effort::Thrifty } else { Effort::Usual })
    }

    /// Whether the stream has cached chunks that it can have for this request only once they are idle.
    fn has_unmovable_cache(&self, request: Request) -> bool {
        let has_flags = |id| self.private.of(id).is_some_and(|pool| pool.has_flags);
        self.private.giving().any(|pool| {
            pool.id().number() != request.pools.number()
                && (has_flags(pool.id()) || has_flags(request.pools))
                && !self.blocks.cached(pool, request.stream).is_empty()
        })
    }

    /// If so, the other pools and their streams can't help, and are left alone.
    fn is_short_by_own_limit(&self, request: Request) -> Outcome<bool> {
        let most_needed = request.padded_len() + 2 * self.backing.kind.granule().unwrap_or(0);
        Ok(self.private.allowance(request.pools) < most_needed
            && self.physical() + most_needed <= self.ceiling(Effort::Usual)?)
    }

    /// What the fast path overlooks, and still needs no memory mapped.
    fn allocate_in_place(&mut self, request: Request) -> Option<Grant> {
        self.allocate_from(request.pool(), request)
            .or_else(|| self.borrow(request))
            // Neighbours that differ in their fences have not merged, and may serve together.
            .or_else(|| {
                let site = Site::find(&self.blocks, request).filter(|site| site.missing == 0)?;
                (!self.is_oversize(site.near)).then(|| self.occupy(site, request))
            })
    }

    /// A large block pins nothing in the small pool, so it may borrow there.
    fn borrow(&mut self, request: Request) -> Option<Grant> {
        self.allocate_from(request.pools.small(), request)
    }

    /// The error for a request, which goes into the history too.
    pub fn out_of_memory(&mut self, requested: usize, stream: StreamId) -> Error {
        self.shortage(requested, Some(stream), PoolId::GENERAL)
    }

    pub(super) fn shortage(
        &mut self,
        requested: usize,
        stream: Option<StreamId>,
        id: PoolId,
    ) -> Error {
        let others = self.streams.ids().filter(|&other| Some(other) != stream);
        let caches = others.flat_map(|other| self.private.giving().map(move |pool| (pool, other)));
        let cached_by_others: usize =
            caches.map(|(pool, other)| self.blocks.cached(pool, other).bytes()).sum();
        let pending = cached_by_others + self.backing.stats.pending_bytes.current;
        let (live, held, kept) = (self.live_bytes(), self.physical(), self.free_but_kept());
        let device_free = self.backing.device.free_bytes().ok();
        let action = Action::OutOfMemory { device_free };
        self.backing.history.note(
            action,
            0,
            requested,
            stream.map_or(0, |it| self.streams.handle(it)),
        );
        let pool = self.private.of(id).and_then(|pool| {
            let (limit, held) = (pool.terms.limit?, pool.stats.reserved_bytes.current);
            Some(Box::new(LimitedPool { name: pool.terms.name.clone(), held, limit }))
        });
        Error::OutOfMemory(OutOfMemory {
            device: self.backing.device.ordinal,
            requested,
            // A waking asks for whole chunks, on no stream.
            rounded: stream
                .map_or(0, |_| self.settings.divisions.round(requested.min(MAX_BYTES)))
                .max(requested),
            live,
            cached: held - live - pending - kept,
            pending,
            kept_free: kept,
            held,
            limit: self.policy.limit,
            device_free,
            pool,
        })
    }

    /// What no move could put to another use: live blocks, and what is kept in place.
    pub(super) fn in_use(&self) -> usize {
        self.live_bytes() + self.free_but_kept()
    }

    /// The most that could ever be held.
    pub(super) fn capacity(&self) -> usize {
        self.backing.device.total_bytes.min(self.policy.limit.unwrap_or(usize::MAX))
    }
}

/// A driver that is out of memory is not at fault: the next step may make room.
pub(super) fn unless_short<T>(grown: Outcome<Option<T>>) -> Outcome<Option<T>> {
    grown.or_else(|error| if error.code == code::OUT_OF_MEMORY { Ok(None) } else { Err(error) })
}
