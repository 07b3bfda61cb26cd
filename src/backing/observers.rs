//! Telling observers of the mappings that come and go.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, PoisonError};

use super::{Backing, Mapping};
use crate::observer::{MappedRange, Observer, ObserverResult};
use crate::sync::thread::{self, ThreadId};
use crate::sync::{Mutex, MutexGuard};

type News = fn(&mut (dyn Observer + 'static), &MappedRange) -> ObserverResult;

/// A value that is read without the allocator's lock.
#[derive(Debug)]
pub(crate) struct Mailbox<T>(Arc<Mutex<Option<T>>>);

impl<T> Mailbox<T> {
    pub fn open(&self) -> MutexGuard<'_, Option<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

struct Listener {
    observer: Box<dyn Observer>,
    /// The only private pool that it hears of.
    pool: Option<u32>,
    /// Its first failure that nobody has read. The mailbox also stands for the listener.
    failure: Mailbox<String>,
}

/// The thread that is inside an observer.
pub(crate) struct Caller {
    pub thread: ThreadId,
    /// What it has done that it must not.
    pub offence: Option<&'static str>,
}

#[derive(Default)]
pub(crate) struct Observers {
    listeners: Vec<Listener>,
    /// Mappings in the backlog that the listeners still believe in.
    going: Vec<Mapping>,
    pub caller: Mailbox<Caller>,
}

impl Observers {
    pub(super) fn note_going(&mut self, mapping: Mapping) {
        if !self.listeners.is_empty() {
            self.going.push(mapping);
        }
    }
}

impl Backing {
    /// The observer first hears of all that is mapped. Its failures go to the result.
    pub fn add_observer(
        &mut self,
        observer: Box<dyn Observer>,
        pool: Option<u32>,
    ) -> Mailbox<String> {
        // It is not to hear of mappings that have been given up.
        let _ = self.flush();
        let failure = Mailbox::default();
        let mut newcomer = [Listener { observer, pool, failure: failure.clone() }];
        self.tell(&mut newcomer, self.mappings(), Observer::mapped);
        self.observers.listeners.extend(newcomer);
        failure
    }

    /// The observer is told that all is going, and handed back.
    pub fn remove_observer(&mut self, failure: &Mailbox<String>) -> Option<Box<dyn Observer>> {
        let _ = self.flush();
        let listeners = &mut self.observers.listeners;
        let index = listeners.iter().position(|it| Arc::ptr_eq(&it.failure.0, &failure.0))?;
        let mut leaver = [listeners.remove(index)];
        self.tell(&mut leaver, self.mappings(), Observer::unmapping);
        leaver.into_iter().next().map(|listener| listener.observer)
    }

    pub(super) fn announce_mapped(&mut self, mappings: impl Iterator<Item = Mapping>) {
        if !self.observers.listeners.is_empty() {
            self.tell_all(mappings.collect(), Observer::mapped);
        }
    }

    /// For mappings that are new only to the observers of their pool.
    pub(super) fn announce_arrived(&mut self, mappings: Vec<Mapping>) {
        let mut listeners = std::mem::take(&mut self.observers.listeners);
        for listener in listeners.iter_mut().filter(|listener| listener.pool.is_some()) {
            self.tell(std::slice::from_mut(listener), mappings.clone(), Observer::mapped);
        }
        self.observers.listeners = listeners;
    }

    pub(super) fn announce_going(&mut self) {
        if !self.observers.going.is_empty() {
            let going = std::mem::take(&mut self.observers.going);
            self.tell_all(going, Observer::unmapping);
        }
    }

    fn tell_all(&mut self, mappings: Vec<Mapping>, news: News) {
        let mut listeners = std::mem::take(&mut self.observers.listeners);
        self.tell(&mut listeners, mappings, news);
        self.observers.listeners = listeners;
    }

    fn tell(&self, listeners: &mut [Listener], mut mappings: Vec<Mapping>, news: News) {
        mappings.sort_unstable();
        let granule = self.kind.granule();
        let runs = mappings.chunk_by(|low, high| {
            low.pool == high.pool && low.span.end == high.span.start && self.can_join(low.span.end)
        });
        self.device.lend_context(|| {
            for run in runs {
                let range = MappedRange { chunks: run.iter().map(|it| it.span).collect(), granule };
                listeners
                    .iter_mut()
                    .filter(|listener| listener.pool.is_none_or(|pool| pool == run[0].pool))
                    .for_each(|listener| listener.hear(&range, news, &self.observers.caller));
            }
        });
    }
}

impl Listener {
    fn hear(&mut self, range: &MappedRange, news: News, caller: &Mailbox<Caller>) {
        *caller.open() = Some(Caller { thread: thread::current().id(), offence: None });
        // Showing and dropping the error are the observer's code too.
        let call = || news(&mut *self.observer, range).err().map(|error| error.to_string());
        let failure = panic::catch_unwind(AssertUnwindSafe(call));
        let failure = failure.unwrap_or_else(|payload| Some(describe_panic(payload)));
        let offence = caller.open().take().and_then(|caller| caller.offence);
        if let Some(why) = offence.map(String::from).or(failure) {
            self.failure
                .open()
                .get_or_insert_with(|| format!("at {:#x?}: {why}", range.addresses()));
        }
    }
}

fn describe_panic(payload: Box<dyn Any + Send>) -> String {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    match owned.or(payload.downcast_ref::<&str>().copied()) {
        Some(message) => format!("it panicked: {message}"),
        None => {
            // Dropping it would run more of the observer's code.
            std::mem::forget(payload);
            "it panicked".into()
        }
    }
}
