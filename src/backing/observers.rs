//! Telling observers of the mappings that come and go.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use crate::driver::Device;
use crate::observer::{MappedRange, Observer, ObserverResult};
use crate::sync::SharedSlot;
use crate::sync::thread::{self, ThreadId};
use crate::types::PoolId;
use crate::units::{Address, Span};

type News = fn(&mut (dyn Observer + 'static), &MappedRange) -> ObserverResult;

/// A chunk's addresses as the driver has them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mapping {
    pub span: Span,
    pub pool: PoolId,
    /// The start of its reservation. A range never spans two.
    pub reservation: Address,
}

struct Listener {
    observer: Box<dyn Observer>,
    /// The only pool that it hears of.
    pool: Option<PoolId>,
    /// Its first failure that nobody has read. The slot also stands for the listener.
    failure: SharedSlot<String>,
}

/// The thread that is inside an observer.
pub(crate) struct Caller {
    pub thread: ThreadId,
    /// What it has done that it must not.
    pub offence: Option<&'static str>,
}

/// Each observer hears of a mapping once after it comes, and once before it goes.
pub(crate) struct Observers {
    device: Arc<Device>,
    granule: Option<usize>,
    listeners: Vec<Listener>,
    /// Mappings in the release queue that the listeners still believe in.
    unmapping: Vec<Mapping>,
    pub caller: SharedSlot<Caller>,
}

impl Observers {
    pub(super) fn new(device: Arc<Device>, granule: Option<usize>) -> Self {
        let (listeners, unmapping, caller) = Default::default();
        Self { device, granule, listeners, unmapping, caller }
    }

    /// The observer first hears of all that is `mapped`. Its failures go to the result.
    pub fn add(
        &mut self,
        observer: Box<dyn Observer>,
        pool: Option<PoolId>,
        mapped: Vec<Mapping>,
    ) -> SharedSlot<String> {
        self.announce_unmapping();
        let failure = SharedSlot::default();
        self.listeners.push(Listener { observer, pool, failure: failure.clone() });
        self.tell(|it| it.failure.is(&failure), mapped, Observer::mapped);
        failure
    }

    /// The observer hears that all that is `mapped` is going, and is handed back.
    pub fn remove(
        &mut self,
        failure: &SharedSlot<String>,
        mapped: Vec<Mapping>,
    ) -> Option<Box<dyn Observer>> {
        self.announce_unmapping();
        self.tell(|it| it.failure.is(failure), mapped, Observer::unmapping);
        self.listeners.extract_if(.., |it| it.failure.is(failure)).next().map(|it| it.observer)
    }

    pub fn is_watching(&self, pool: PoolId) -> bool {
        self.listeners.iter().any(|it| it.pool.is_none_or(|own| own == pool))
    }

    /// For mappings that are new only to the observers of their pool.
    pub fn announce_transferred(&mut self, mappings: Vec<Mapping>) {
        self.tell(|listener| listener.pool.is_some(), mappings, Observer::mapped);
    }

    pub(super) fn announce_mapped(&mut self, mappings: impl IntoIterator<Item = Mapping>) {
        if !self.listeners.is_empty() {
            self.tell(|_| true, Vec::from_iter(mappings), Observer::mapped);
        }
    }

    pub(super) fn note_unmapping(&mut self, mapping: Mapping) {
        if !self.listeners.is_empty() {
            self.unmapping.push(mapping);
        }
    }

    pub(super) fn announce_unmapping(&mut self) {
        let mappings = std::mem::take(&mut self.unmapping);
        self.tell(|_| true, mappings, Observer::unmapping);
    }

    fn tell(
        &mut self,
        is_told: impl Fn(&Listener) -> bool,
        mut mappings: Vec<Mapping>,
        news: News,
    ) {
        if mappings.is_empty() || !self.listeners.iter().any(&is_told) {
            return;
        }
        mappings.sort_unstable();
        let runs = mappings.chunk_by(|low, high| {
            (low.pool, low.reservation, low.span.end)
                == (high.pool, high.reservation, high.span.start)
        });
        self.device.lend_context(|| {
            for run in runs {
                let chunks = run.iter().map(|it| it.span).collect();
                let range = MappedRange { chunks, granule: self.granule, pool: run[0].pool.0 };
                let hears =
                    |it: &Listener| is_told(it) && it.pool.is_none_or(|it| it == run[0].pool);
                for listener in self.listeners.iter_mut().filter(|it| hears(it)) {
                    listener.hear(&range, news, &self.caller);
                }
            }
        });
    }
}

impl Listener {
    fn hear(&mut self, range: &MappedRange, news: News, caller: &SharedSlot<Caller>) {
        *caller.lock() = Some(Caller { thread: thread::current().id(), offence: None });
        // Showing and dropping the error are the observer's code too.
        let call = || news(&mut *self.observer, range).err().map(|error| error.to_string());
        let failure = panic::catch_unwind(AssertUnwindSafe(call));
        let failure = failure.unwrap_or_else(|payload| Some(describe_panic(payload)));
        let offence = caller.lock().take().and_then(|caller| caller.offence);
        if let Some(why) = offence.map(String::from).or(failure) {
            self.failure
                .lock()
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
