//! The lock on the pools, and the turn that lets a growth give it up for the driver's calls.

use std::ops::{Deref, DerefMut};
use std::panic;

use super::Allocator;
use crate::driver::cuda::{is_forked, require_parent};
use crate::error::Result;
use crate::pools::Pools;
use crate::sync::{self, thread};

const USE: &str = "it used the allocator that it observes";
const DROP: &str = "it dropped something of the allocator's, which is now leaked";

type Guard<'a> = sync::Guard<'a, Pools>;

/// The lock, with the right to begin a growth.
pub(crate) struct Turn<'a> {
    allocator: &'a Allocator,
    /// `None` only inside [`Self::without_lock`].
    pools: Option<Guard<'a>>,
    /// Set for a request that other threads might starve: it then never gives the lock up.
    pub is_exclusive: bool,
    _turn: sync::Guard<'a, ()>,
}

impl Turn<'_> {
    pub fn without_lock<T>(&mut self, work: impl FnOnce() -> T) -> T {
        if self.is_exclusive {
            return work();
        }
        self.pools = None;
        let outcome = work();
        self.pools = Some(self.allocator.lock_amid_growth());
        outcome
    }
}

impl Deref for Turn<'_> {
    type Target = Pools;

    fn deref(&self) -> &Pools {
        self.pools.as_ref().expect("the lock is back")
    }
}

impl DerefMut for Turn<'_> {
    fn deref_mut(&mut self) -> &mut Pools {
        self.pools.as_mut().expect("the lock is back")
    }
}

impl Allocator {
    /// Takes the lock for the first time in a call that can fail.
    pub(crate) fn enter(&self) -> Result<Guard<'_>> {
        require_parent().map(|()| self.lock())
    }

    /// It waits for the end of a growth, as all do that don't say otherwise.
    pub(crate) fn lock(&self) -> Guard<'_> {
        self.after_growth(self.lock_amid_growth())
    }

    /// Only for reading, and for what [a growth allows](crate::pools::Pools::is_growing).
    #[inline(always)]
    pub(crate) fn lock_amid_growth(&self) -> Guard<'_> {
        self.lock_unless_observing(USE).unwrap_or_else(|| stop_observer())
    }

    /// For a destructor, which must not unwind. With `None`, what it would give back is leaked.
    pub(crate) fn lock_to_release(&self) -> Option<Guard<'_>> {
        self.lock_to_free().map(|pools| self.after_growth(pools))
    }

    /// The same amid a growth.
    #[inline(always)]
    pub(crate) fn lock_to_free(&self) -> Option<Guard<'_>> {
        if is_forked() { None } else { self.lock_unless_observing(DROP) }
    }

    pub(super) fn take_turn(&self) -> Turn<'_> {
        if self.is_observing(USE) {
            stop_observer();
        }
        let _turn = self.wait_for_turn();
        Turn { allocator: self, pools: Some(self.lock_amid_growth()), is_exclusive: false, _turn }
    }

    fn wait_for_turn(&self) -> sync::Guard<'_, ()> {
        self.0.turn.try_lock().unwrap_or_else(|| self.0.turn.wait())
    }

    fn after_growth<'a>(&'a self, pools: Guard<'a>) -> Guard<'a> {
        if !pools.is_growing() {
            return pools;
        }
        drop(pools);
        let _turn = self.wait_for_turn();
        self.lock_amid_growth()
    }

    #[inline(always)]
    fn lock_unless_observing(&self, offence: &'static str) -> Option<Guard<'_>> {
        self.0.pools.try_lock().or_else(|| self.wait_for_lock(offence))
    }

    #[cold]
    fn wait_for_lock(&self, offence: &'static str) -> Option<Guard<'_>> {
        (!self.is_observing(offence)).then(|| self.0.pools.wait())
    }

    /// A thread that is inside an observer has the lock, and would wait for itself.
    fn is_observing(&self, offence: &'static str) -> bool {
        let mut caller = self.0.observing.open();
        let own = caller.as_mut().filter(|caller| caller.thread == thread::current().id());
        own.map(|caller| caller.offence.get_or_insert(offence)).is_some()
    }
}

/// This is caught where the observer was called.
#[cold]
fn stop_observer() -> ! {
    panic::resume_unwind(Box::new(USE))
}
