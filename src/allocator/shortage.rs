//! What a request does that no cache serves: it grows, waits, and then asks the caller's callback.

use std::cell::RefCell;
use std::sync::Arc;

use super::Allocator;
use super::lock::Turn;
use crate::error::{Error, OutOfMemory, Result};
use crate::pools::{Grant, PoolNumber, Progress, Request, Start};
use crate::sync::thread_local;

/// A request that is short of memory waits this many times for each fence with the lock released.
/// After that it keeps the lock, so that other threads can't starve it by taking what it waits for.
const UNLOCKED_ROUNDS: usize = 16;

/// A callback that asks for this many tries in a row, and makes no more room, is asked no more.
const FRUITLESS_TRIES: usize = 8;

/// What an [out-of-memory callback](Allocator::on_out_of_memory) answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// It has freed something: the request is to be tried again.
    Retry,
    /// The request is to return its error.
    Fail,
}

pub(super) type Callback = Arc<dyn Fn(&Allocator, &OutOfMemory) -> Remedy + Send + Sync>;

thread_local! {
    /// The allocators whose callbacks this thread is in.
    static IN_CALLBACK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

impl Allocator {
    /// Sets what is called before a request fails for lack of memory, in place of any earlier one.
    ///
    /// It runs on the requesting thread with no lock held, so it can free blocks, trim, or save a
    /// snapshot. A request of its own that fails doesn't call it again. It is asked for as long as
    /// it answers [`Remedy::Retry`], unless eight tries in a row have made no more room.
    ///
    /// A stream, buffer or clone that it owns keeps the allocator alive until it is replaced.
    ///
    /// ```no_run
    /// # let allocator = cuvmm::Allocator::new(0)?;
    /// allocator.on_out_of_memory(|allocator, _| {
    ///     let _ = allocator.snapshot().save("out_of_memory.pickle");
    ///     cuvmm::Remedy::Fail
    /// });
    /// # Ok::<(), cuvmm::Error>(())
    /// ```
    pub fn on_out_of_memory(
        &self,
        callback: impl Fn(&Self, &OutOfMemory) -> Remedy + Send + Sync + 'static,
    ) {
        // The old one is the caller's code too, so it is dropped after the guard.
        let _old = self.0.callback.open().replace(Arc::new(callback));
    }

    /// The slow path for a stream that is in no capture. Other threads' caches serve them meanwhile.
    #[cold]
    pub(super) fn allocate_slowly(
        &self,
        request: Request,
        pool: Option<PoolNumber>,
    ) -> Result<Grant> {
        self.persist(|pools| {
            let request = pools.direct(request, pool)?;
            match pools.start_slowly(request)? {
                Start::Ended(progress) => Ok(progress),
                Start::Growing(growth) => {
                    let grown = pools.without_lock(|| growth.run());
                    pools.resume_slowly(grown)
                }
            }
        })
    }

    /// Makes `attempt` until it is done, or neither waiting nor the callback helps.
    #[cold]
    pub(crate) fn persist<T>(
        &self,
        attempt: impl Fn(&mut Turn<'_>) -> Result<Progress<T>>,
    ) -> Result<T> {
        let (mut least, mut fruitless) = ([usize::MAX; 4], 0);
        let mut is_counted = false;
        loop {
            let figures = match self.wait_out(&attempt, &mut is_counted) {
                Err(Error::OutOfMemory(figures)) => figures,
                outcome => return outcome,
            };
            let pressure = pressure(&figures);
            let has_more_room = pressure.iter().zip(least).any(|(&now, least)| now < least);
            least = std::array::from_fn(|at| least[at].min(pressure[at]));
            fruitless = if has_more_room { 0 } else { fruitless + 1 };
            if fruitless == FRUITLESS_TRIES || self.ask_callback(&figures) == Remedy::Fail {
                self.lock().stats_mut().num_ooms += 1;
                return Err(figures.into());
            }
            self.lock().stats_mut().num_alloc_retries += 1;
        }
    }

    /// Makes `attempt`, and waits for each fence that blocks it. A request counts as retried once.
    fn wait_out<T>(
        &self,
        attempt: impl Fn(&mut Turn<'_>) -> Result<Progress<T>>,
        is_counted: &mut bool,
    ) -> Result<T> {
        let (mut kept_lock, mut waits, mut most_fences) = (None, 0, 0);
        loop {
            let mut pools = kept_lock.take().unwrap_or_else(|| self.take_turn());
            let progress = attempt(&mut pools);
            if pools.take_shortage() && !std::mem::replace(is_counted, true) {
                pools.stats_mut().num_alloc_retries += 1;
            }
            let fence = match progress? {
                Progress::Done(outcome) => return Ok(outcome),
                Progress::Blocked(fence) => fence,
            };
            waits += 1;
            most_fences = pools.most_fences().max(most_fences);
            pools.is_exclusive = waits > UNLOCKED_ROUNDS * most_fences;
            kept_lock = Some(pools).filter(|pools| pools.is_exclusive);
            fence.wait()?;
        }
    }

    fn ask_callback(&self, figures: &OutOfMemory) -> Remedy {
        struct Leave;

        impl Drop for Leave {
            fn drop(&mut self) {
                IN_CALLBACK.with(|inside| inside.borrow_mut().pop());
            }
        }

        let enter = |inside: &RefCell<Vec<u64>>| {
            let is_new = !inside.borrow().contains(&self.0.id);
            is_new.then(|| inside.borrow_mut().push(self.0.id)).map(|()| Leave)
        };
        let callback = self.0.callback.open().clone();
        match callback.zip(IN_CALLBACK.try_with(enter).ok().flatten()) {
            Some((callback, _leave)) => callback(self, figures),
            None => Remedy::Fail,
        }
    }
}

/// What a callback can bring down. A new low in any of them is progress.
fn pressure(figures: &OutOfMemory) -> [usize; 4] {
    let &OutOfMemory { live, held, cached, limit, device_free, .. } = figures;
    [
        live,
        held - cached,
        usize::MAX - limit.unwrap_or(usize::MAX),
        usize::MAX - device_free.unwrap_or(0),
    ]
}
