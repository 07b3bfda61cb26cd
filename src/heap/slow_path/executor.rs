//! The heap's two locks, and carrying out a plan.

use std::ops::{Deref, DerefMut};
use std::panic;
use std::sync::{Arc, PoisonError, TryLockError};

use crate::backing::{Backing, Caller, Kind, Release};
use crate::driver::{Attribute, ChunkFlags, Device, Outcome};
use crate::error::DriverError;
use crate::heap::growth::Growth;
use crate::heap::state::Heap;
use crate::heap::{fast_path, fences, pool_life, stream_life, waits};
use crate::placement::{self, Conditions, FreeChunk, Plan, SearchMode, Target};
use crate::settings::Settings;
use crate::sync::{Guard, Lock, Mutex, MutexGuard, SharedSlot, thread};
use crate::tables::{Physical, State};
use crate::types::{Allocation, Request, StreamId};

/// A plan may only get addresses. A pool that ends just then takes a reservation that is still empty
/// with it, so two plans are not always enough.
const MOST_PLANS: usize = 8;

const USE: &str = "it used the allocator that it observes";
const DROP: &str = "it dropped something of the allocator's, which is now leaked";

/// One device's heap and backing. The backing's lock is taken first, and only for an [`Executor`].
pub(crate) struct SharedHeap {
    heap: Lock<Heap>,
    /// It is held over slow calls, so its waiters sleep until they are woken.
    backing: Mutex<Backing>,
    /// The thread that is inside an observer, and so has the backing's lock.
    observing: SharedSlot<Caller>,
}

impl SharedHeap {
    pub fn new(device: Arc<Device>, kind: Kind, settings: Settings) -> Self {
        let granule = if let Kind::Vmm { granule } = kind { Some(granule) } else { None };
        let (heap, backing) =
            (Heap::new(device.clone(), granule, settings), Backing::new(device, kind));
        let observing = backing.observers.caller.clone();
        Self { heap: Lock::new(heap), backing: Mutex::new(backing), observing }
    }

    /// It is never held for long.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, Heap> {
        self.heap.lock()
    }

    /// It waits for the driver calls of another thread's executor. An observer is unwound instead,
    /// since it would wait for itself.
    pub fn executor(&self) -> Executor<'_> {
        self.try_executor().unwrap_or_else(|| {
            self.stop_observer();
            self.executor_with(self.backing.lock().unwrap_or_else(PoisonError::into_inner))
        })
    }

    pub fn try_executor(&self) -> Option<Executor<'_>> {
        match self.backing.try_lock() {
            Ok(backing) => Some(self.executor_with(backing)),
            Err(TryLockError::Poisoned(error)) => Some(self.executor_with(error.into_inner())),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    /// For a destructor, which must not unwind. With `None`, what it would give back is leaked.
    pub fn executor_for_drop(&self) -> Option<Executor<'_>> {
        (!self.is_observing(DROP)).then(|| self.executor())
    }

    /// Unwinds a thread that is inside an observer. That is caught where the observer was called.
    pub fn stop_observer(&self) {
        if self.is_observing(USE) {
            panic::resume_unwind(Box::new(USE));
        }
    }

    fn executor_with<'a>(&'a self, backing: MutexGuard<'a, Backing>) -> Executor<'a> {
        let (lock, heap) = (&self.heap, Some(self.heap.lock_first()));
        Executor {
            lock,
            heap,
            backing,
            was_short: false,
            may_wait: true,
            may_overflow: true,
            leaves_room: false,
            on_device: None,
            is_sparing_barriers: false,
        }
    }

    fn is_observing(&self, offence: &'static str) -> bool {
        let mut caller = self.observing.lock();
        let own = caller.as_mut().filter(|caller| caller.thread == thread::current().id());
        own.map(|caller| caller.offence.get_or_insert(offence)).is_some()
    }
}

impl Drop for SharedHeap {
    fn drop(&mut self) {
        let mut backing = self.backing.lock().unwrap_or_else(PoisonError::into_inner);
        let mut heap = self.heap.lock();
        let has_memory =
            backing.ledger.held() + backing.ledger.on_host() > 0 || backing.has_imports();
        // A context that is lost runs nothing any more.
        let is_idle =
            !has_memory || waits::finish_all_work(&mut heap).unwrap_or_else(DriverError::is_fatal);

        let memory = &mut heap.memory;
        let reservations = Vec::from_iter(memory.blocks.reservations());
        let all = reservations
            .iter()
            .flat_map(|&it| memory.blocks.from(memory.blocks.reservation(it).lowest));
        for stale in Vec::from_iter(all.filter(|&id| memory.blocks.state(id) == State::Stale)) {
            memory.release_stale(stale);
        }
        let chunks = Vec::from_iter(reservations.iter().flat_map(|&it| memory.chunks_in(it)));
        chunks.into_iter().for_each(|it| memory.evict(it));
        for reservation in reservations {
            let span = memory.blocks.reservation(reservation).span;
            memory.releases.extend(memory.policy.granule().map(|_| Release::Reservation(span)));
        }
        memory.releases.drain(..).for_each(|release| backing.release(release));
        if !is_idle {
            // A leak is better than taking memory from under a kernel, or breaking a capture.
            backing.leak();
        }
    }
}

/// The right to call the driver for memory. It has both locks, and gives up the heap's for each call. It gets
/// that back before any other thread, since every miss waits for it.
///
/// Other threads can then allocate from free blocks, free, and poll fences. So no block's id stays
/// valid across such a call, unless the block is live or claimed.
pub(crate) struct Executor<'a> {
    lock: &'a Lock<Heap>,
    /// `None` only inside [`Self::unlocked`].
    heap: Option<Guard<'a, Heap>>,
    backing: MutexGuard<'a, Backing>,
    /// Whether the usual means have not been enough for the request.
    pub(super) was_short: bool,
    /// Whether the request may still end its try to wait for a fence.
    pub(super) may_wait: bool,
    /// Whether the host has had its chance to make room on the device.
    pub(super) may_overflow: bool,
    /// Whether the ceiling is below the device's headroom, since the host can serve instead.
    pub(super) leaves_room: bool,
    /// What was held and free on the device together, when the driver was last asked.
    pub(super) on_device: Option<usize>,
    is_sparing_barriers: bool,
}

impl Executor<'_> {
    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// The physical bytes on the device, with those that the driver has yet to take back.
    pub fn held(&self) -> usize {
        self.backing.ledger.held()
    }

    /// Those, and the ones on the host.
    pub fn held_anywhere(&self) -> usize {
        self.held() + self.backing.ledger.on_host()
    }

    /// Runs `calls` without the heap's lock. All that the heap has given up so far is queued first.
    pub fn unlocked<T>(&mut self, calls: impl FnOnce(&mut Backing) -> T) -> T {
        let releases = std::mem::take(&mut self.memory.releases);
        self.streams.withhold_barriers(false);
        self.heap = None;
        releases.into_iter().for_each(|release| self.backing.release(release));
        let outcome = calls(&mut self.backing);
        let (events, time) = self.backing.ledger.take_report();
        let heap = self.heap.insert(self.lock.lock_first());
        heap.recorder().count_driver(events, time);
        heap.streams.withhold_barriers(self.is_sparing_barriers);
        outcome
    }

    /// Whether this executor goes without new barriers. Other threads still record theirs.
    pub(super) fn spare_barriers(&mut self, is_sparing: bool) {
        self.is_sparing_barriers = is_sparing;
        self.streams.withhold_barriers(is_sparing);
    }

    /// Gives back all that the heap has given up. What the driver refuses stays queued.
    pub fn flush(&mut self) -> Outcome {
        self.unlocked(Backing::flush)
    }

    /// Takes in what the streams have finished with, and ends the pools that waited for it. `own`
    /// keeps the cache that has no fence yet.
    pub(super) fn collect_all(&mut self, own: Option<StreamId>) -> Outcome {
        stream_life::collect_all(self, own)?;
        pool_life::end_emptied(&mut self.memory);
        Ok(())
    }

    /// The most that may be held now, once the memory that is queued has been given back.
    pub(super) fn ceiling(&mut self, mode: SearchMode) -> Outcome<usize> {
        let on_device = self.unlocked(|backing| {
            if backing.queued_bytes() > 0 {
                backing.flush()?;
            }
            // Where the host shares the memory, the driver may have more to give than it calls free.
            if mode == SearchMode::LastResort && backing.device.has(Attribute::Integrated)? {
                return Ok(usize::MAX);
            }
            Ok(backing.ledger.held() + backing.device.free_bytes()?)
        })?;
        self.on_device = Some(on_device);
        let left = if self.leaves_room { self.memory.policy.headroom() } else { 0 };
        Ok(self.memory.policy.capacity().min(on_device.saturating_sub(left)))
    }

    /// Asks the driver what is free, and polls the request's own stream if its chunks could move.
    pub(super) fn conditions(
        &mut self,
        Request { stream, pool, .. }: Request,
        mode: SearchMode,
        flags: ChunkFlags,
    ) -> Outcome<Conditions> {
        let ceiling = self.ceiling(mode)?;
        let can_move = self.memory.policy.granule().is_some() && !pool.part().is_captured();
        Ok(Conditions {
            mode,
            held: self.held(),
            ceiling,
            host_room: 0,
            reserved: self.backing.ledger.reserved(),
            flags,
            is_stream_idle: can_move && fences::poll(self, stream)?,
            has_fences: !self.streams.queue(stream).is_empty(),
            is_second_try: false,
        })
    }

    /// Gives the request's block, and whether memory was created for it. `None` if there is no plan. `plan` is
    /// told whether the driver has given addresses for the request already.
    pub(super) fn plan_and_execute(
        &mut self,
        request: Request,
        flags: ChunkFlags,
        plan: impl Fn(&mut Self, bool) -> Outcome<Option<Plan>>,
    ) -> Outcome<Option<(Allocation, bool)>> {
        for earlier in 0..MOST_PLANS {
            let Some(plan) = plan(self, earlier > 0)? else { break };
            let creates_memory = plan.creates_memory();
            if let Some(new) = self.execute(plan, request, flags)? {
                return Ok(Some((new, creates_memory)));
            }
        }
        Ok(None)
    }

    /// Carries out a plan, and gives the request's block unless it must be planned for again. After a
    /// failure every live block is as it was.
    fn execute(
        &mut self,
        plan: Plan,
        request: Request,
        flags: ChunkFlags,
    ) -> Outcome<Option<Allocation>> {
        match plan {
            Plan::Reserve { preferred, least, granule, is_alias } => {
                let span = self.unlocked(|backing| backing.reserve(preferred, least, granule))?;
                self.memory.add_reservation(span, request.pool, State::Hole, is_alias);
                Ok(None)
            }
            Plan::Map(plan) => {
                let growth = Growth::claim(self, plan, flags);
                let (mapped, held) =
                    self.unlocked(|backing| (backing.map(&growth.steps), backing.ledger.held()));
                match mapped {
                    Ok(handles) => Ok(Some(growth.commit(self, &handles, request, held))),
                    Err(error) => {
                        growth.undo(self);
                        Err(error)
                    }
                }
            }
            Plan::InAlias(fit) => Ok(Some(fast_path::occupy_alias(self, fit, request))),
            Plan::AllocateSegment(len) => self.allocate_segment(len, request),
            Plan::TakeSegment(target) => Ok(Some(self.take_segment(target, request))),
        }
    }

    fn allocate_segment(&mut self, len: usize, request: Request) -> Outcome<Option<Allocation>> {
        let [whole, span] = self.unlocked(|backing| backing.allocate_segment(len, request.pool))?;
        let state = fences::spare_state(self, request);
        let memory = &mut self.memory;
        let near = memory.add_reservation(span, request.pool, state, false);
        let reservation = memory.blocks.tag(near).reservation;
        let id = memory.add_chunk(reservation, span, Physical::Segment(whole));
        let Some(target) = placement::plan_in_new_segment(memory.view(), near, request) else {
            memory.release(&[FreeChunk { id, span, near }]);
            memory.remove_reservation(reservation);
            return Ok(None);
        };
        Ok(Some(fast_path::occupy(self, target, request)))
    }

    /// The pool's observers hear of the segment before any of it can be used.
    fn take_segment(&mut self, target: Target, request: Request) -> Allocation {
        let memory = &mut self.memory;
        let reservation = memory.blocks.tag(target.near).reservation;
        let claim = memory.blocks.claim(target.near, memory.blocks.span(target.near));
        memory.transfer(reservation, request.pool.part());
        let mappings = Vec::from_iter(memory.chunks_in(reservation).map(|it| memory.mapping(it)));
        self.unlocked(|backing| backing.observers.announce_transferred(mappings));
        self.memory.blocks.undo(claim);
        fast_path::occupy(self, target, request)
    }
}

/// It leaves no memory behind that is neither in the heap nor given back. What the driver refuses stays
/// queued.
impl Drop for Executor<'_> {
    fn drop(&mut self) {
        let Some(Heap { memory, .. }) = self.heap.as_deref_mut() else { return };
        pool_life::end_emptied(memory);
        if !memory.releases.iter().all(|it| matches!(it, Release::Mapping(_) | Release::Import(_)))
        {
            let _ = self.flush();
        }
    }
}

impl Deref for Executor<'_> {
    type Target = Heap;

    fn deref(&self) -> &Heap {
        self.heap.as_ref().expect("the lock is back")
    }
}

impl DerefMut for Executor<'_> {
    fn deref_mut(&mut self) -> &mut Heap {
        self.heap.as_mut().expect("the lock is back")
    }
}
