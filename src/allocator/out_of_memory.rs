//! What a request does that no cache serves: it grows, waits, and then asks the caller's callback.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process;
use std::sync::Arc;

use super::Allocator;
use crate::error::{Error, OutOfMemory, Result};
use crate::heap::fast_path::{self, Purpose};
use crate::heap::slow_path::allocate;
use crate::heap::slow_path::retry::{Progress, retry_after_fences};
use crate::heap::{Executor, Heap};
use crate::sync::thread_local;
use crate::types::{Allocation, Request};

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

/// Says whether it has made room.
pub(super) type Reclaim = Box<dyn Fn(&Allocator) -> bool + Send + Sync>;

/// Says where the block at an address was allocated.
pub(super) type Namer = Box<dyn Fn(u64) -> Option<String> + Send + Sync>;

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
        let _old = self.0.callback.lock().replace(Arc::new(callback));
    }

    /// Sets what a host does before a request overflows or fails. Only the first call counts.
    pub(crate) fn on_shortage(&self, reclaim: impl Fn(&Self) -> bool + Send + Sync + 'static) {
        self.0.reclaim.get_or_init(|| Box::new(reclaim));
        self.on_out_of_memory(|it, _| if it.reclaim() { Remedy::Retry } else { Remedy::Fail });
    }

    pub(crate) fn set_namer(&self, namer: Namer) {
        self.0.namer.get_or_init(|| namer);
    }

    fn reclaim(&self) -> bool {
        self.0.reclaim.get().is_some_and(|reclaim| reclaim(self))
    }

    #[cold]
    pub(super) fn serve_slowly(&self, request: Request, purpose: Purpose) -> Result<Allocation> {
        self.retry_with_callback(
            |heap| fast_path::allocate_any_free(heap, request, purpose),
            |executor| allocate::attempt(executor, request, purpose),
        )
    }

    /// [`retry_after_fences`] until it is done, or neither waiting nor the callback helps.
    #[cold]
    pub(super) fn retry_with_callback<T>(
        &self,
        shortcut: impl Fn(&mut Heap) -> Result<Option<T>>,
        attempt: impl Fn(&mut Executor<'_>) -> Result<Progress<T>>,
    ) -> Result<T> {
        let (mut least, mut fruitless) = ([usize::MAX; 4], 0);
        let (mut is_counted, reclaim) = (false, || _ = self.reclaim());
        let reclaim = self.0.reclaim.get().map(|_| &reclaim as &dyn Fn());
        loop {
            let figures = match retry_after_fences(
                self.heap(),
                &shortcut,
                &attempt,
                reclaim,
                &mut is_counted,
            ) {
                Err(Error::OutOfMemory(figures)) => figures,
                outcome => return outcome,
            };
            let pressure = pressure(&figures);
            let has_more_room = pressure.iter().zip(least).any(|(&now, least)| now < least);
            least = std::array::from_fn(|at| least[at].min(pressure[at]));
            fruitless = if has_more_room { 0 } else { fruitless + 1 };
            if fruitless == FRUITLESS_TRIES || self.ask_callback(&figures) == Remedy::Fail {
                return Err(self.give_up(figures).into());
            }
            self.lock().recorder().count_retry();
        }
    }

    /// Adds what only the last failure of a request is worth.
    fn give_up(&self, mut figures: OutOfMemory) -> OutOfMemory {
        let mut heap = self.lock();
        heap.recorder().count_out_of_memory();
        let path = heap.settings().snapshot_on_oom.as_deref().map(path_of_this_process);
        drop(heap);
        if path.is_some() || self.has_history() {
            let snapshot = self.snapshot();
            figures.account.groups =
                snapshot.largest_groups(|at| self.0.namer.get().and_then(|it| it(at)));
            figures.account.snapshot = path.map(|path| match snapshot.save(&path) {
                Ok(()) => format!("A snapshot is in {path:?}."),
                Err(error) => format!("The snapshot {path:?} can't be written: {error}."),
            });
        }
        figures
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
        let callback = self.0.callback.lock().clone();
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

fn path_of_this_process(given: &str) -> PathBuf {
    let given = Path::new(given);
    let numbered = given.with_extension(process::id().to_string());
    numbered.with_added_extension(given.extension().unwrap_or_default())
}
