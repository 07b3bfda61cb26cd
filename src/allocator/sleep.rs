//! Putting a pool to sleep and waking it. Every wait here is made without the allocator's locks.

use std::sync::atomic::Ordering;
use std::sync::{PoisonError, TryLockError};

use super::{Allocator, Pool, nccl};
use crate::backing::HostStore;
use crate::driver::Direction;
use crate::driver::cuda::require_parent;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::heap::slow_path::sleep::{self, Batch};
use crate::sync::MutexGuard;

impl Pool {
    /// Gives a sleeping pool its memory back, at the same addresses and with any contents that were
    /// saved. For a pool that is awake it does nothing.
    ///
    /// It makes room as any request would. If it fails, the pool is still asleep, has lost nothing,
    /// and can be woken later.
    pub fn wake(&self) -> Result<()> {
        let (allocator, id, mut store) = (self.allocator(), self.id(), self.lock_store()?);
        if !self.is_asleep() {
            return Ok(());
        }
        let batches = allocator
            .retry_with_callback(|_| Ok(None), |it| sleep::restore(it, id, store.as_ref()))?;
        if let Some(Err(error)) = store.as_ref().map(|store| store.stream.finish()) {
            sleep::evict_again(&mut allocator.heap().executor(), &batches, store.as_ref());
            return Err(error.into());
        }
        self.end_sleep(&mut store);
        Ok(())
    }

    /// Whether it has been put to [sleep](Self::sleep) and not woken.
    pub fn is_asleep(&self) -> bool {
        self.allocator().lock().pools().is_asleep(self.id())
    }

    /// Frees the pinned host memory that an earlier sleep has left for the next, and says how many
    /// bytes that was. The pool must be awake.
    pub fn release_host_memory(&self) -> Result<usize> {
        let mut store = self.lock_store()?;
        self.allocator().lock().pools().require_awake(self.id())?;
        let bytes = store.take().map_or(0, |store| store.pinned_bytes());
        self.count_host_bytes(-(bytes as isize));
        Ok(bytes)
    }

    /// `others` waits for the work of other devices.
    pub(crate) fn fall_asleep(
        &self,
        saves: bool,
        others: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (allocator, mut store) = (self.allocator(), self.lock_store()?);
        let was_awake = !self.is_asleep();
        let mut executor = allocator.heap().executor();
        sleep::begin(&mut executor, self.id())?;
        allocator.note_sleepers(&executor);
        let may_be_registered =
            executor.pools().flags(self.id()).descriptors && executor.has_graphs();
        drop(executor);
        if may_be_registered {
            nccl::warn_of_graph_registrations(self.name());
        }
        let outcome = self.evict_all(saves, &mut store, others);
        if outcome.is_err()
            && was_awake
            && store.as_ref().is_none_or(|it| it.stream.finish().is_ok())
        {
            self.end_sleep(&mut store);
        }
        outcome
    }

    fn evict_all(
        &self,
        saves: bool,
        store: &mut Option<HostStore>,
        others: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let allocator = self.allocator();
        if self.stats().reserved_bytes.current == 0 {
            return Ok(allocator.heap().executor().flush()?);
        }
        others()?;
        if !allocator.wait_for_device()? {
            return Err(Error::sleep_in_capture());
        }
        let [mut used, free] = sleep::chunks_to_evict(&mut allocator.heap().executor(), self.id())?;
        if saves && !used.is_empty() {
            let store = match store {
                Some(store) => store,
                None => store.insert(HostStore::new(allocator.open_device())?),
            };
            self.save(&std::mem::take(&mut used), store)?;
        }
        for batch in used.iter().chain(&free) {
            store.iter_mut().for_each(|store| store.forget(&batch.spans));
            sleep::evict(&mut allocator.heap().executor(), batch)?;
        }
        Ok(())
    }

    /// Each batch is given up while the next is copied.
    fn save(&self, batches: &[Batch], store: &mut HostStore) -> Result<()> {
        let (allocator, before) = (self.allocator(), store.pinned_bytes());
        store.make_room(&Vec::from_iter(batches.iter().flat_map(|batch| &batch.spans).copied()))?;
        self.count_host_bytes((store.pinned_bytes() - before) as isize);

        let queue = |batch: &Batch| {
            store.copy(Direction::ToHost, &batch.spans).and_then(|()| store.stream.event())
        };
        let pipeline = || {
            let mut copied = batches.iter().map(|batch| Ok((batch, queue(batch)?))).peekable();
            while let Some(next) = copied.next() {
                let (batch, event) = next?;
                // This queues the next batch's copies.
                copied.peek();
                event.wait()?;
                sleep::evict(&mut allocator.heap().executor(), batch)?;
            }
            Ok(())
        };
        pipeline()
            .inspect_err(|_| {
                allocator.heap().executor().unlocked(|it| it.wait_for_copies(store.stream.clone()))
            })
            .map_err(Error::Driver)
    }

    fn end_sleep(&self, store: &mut Option<HostStore>) {
        let mut heap = self.allocator().lock();
        if sleep::end(&mut heap, self.id()) {
            store.iter_mut().for_each(HostStore::clear);
        }
        self.allocator().note_sleepers(&heap);
    }

    fn count_host_bytes(&self, by: isize) {
        self.allocator().lock().recorder().count_in_pool(self.id(), |it| it.host_bytes.change(by));
    }

    /// Waiting for it could deadlock an out-of-memory callback, which runs during a waking.
    fn lock_store(&self) -> Result<MutexGuard<'_, Option<HostStore>>> {
        require_parent()?;
        self.0.store.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => Ok(poisoned.into_inner()),
            TryLockError::WouldBlock => {
                Err(Error::pool(self.name(), "is being put to sleep or woken just now"))
            }
        })
    }
}

impl Allocator {
    /// Runs a check that passes while no pool is asleep, and then skips the lock.
    #[inline]
    pub(crate) fn check_sleepers(&self, check: impl FnOnce(&Heap) -> Result<()>) -> Result<()> {
        if self.0.may_have_sleepers.load(Ordering::SeqCst) { check(&self.lock()) } else { Ok(()) }
    }

    fn note_sleepers(&self, heap: &Heap) {
        self.0.may_have_sleepers.store(heap.pools().has_sleepers(), Ordering::SeqCst);
    }

    /// Waits for the work of every stream, known or not. It says no instead if it sees a capture,
    /// which that would break.
    pub(crate) fn wait_for_device(&self) -> Result<bool> {
        let _no_capture_begins = self.between_device_waits();
        if self.lock().sees_a_capture()? {
            return Ok(false);
        }
        self.0.device.call(|driver| driver.wait_for_context())?;
        Ok(true)
    }

    /// Held to wait for the whole device, and to open a capture.
    pub(crate) fn between_device_waits(&self) -> MutexGuard<'_, ()> {
        // An observer must be stopped before it waits for a thread that waits for it.
        self.heap().stop_observer();
        self.0.device_wait.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
