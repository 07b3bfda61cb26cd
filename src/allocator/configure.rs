//! The settings of an allocator that exists.

use std::sync::atomic::Ordering;

use super::Allocator;
use crate::backend::{Backend, FallbackReason};
use crate::backing;
use crate::driver::cuda::require_parent;
use crate::error::{Error, Result, warn};
use crate::heap::inspect;
use crate::heap::slow_path::pools;
use crate::settings::{self, Change};

impl Allocator {
    /// Every setting in force, as a text that [`Builder::config`](super::Builder::config) takes.
    /// It names the backend that was chosen, and so insists on it.
    pub fn settings(&self) -> String {
        let settings = inspect::settings_in_force(&self.lock());
        settings.to_string()
    }

    /// A sentence for each setting that was given and has no effect. Each has also been written to
    /// standard error once.
    pub fn ignored_settings(&self) -> Vec<String> {
        self.lock().settings().ignored(self.backend())
    }

    /// Changes settings, from a text like that of [`Builder::config`](super::Builder::config).
    ///
    /// If one is refused, none changes. Only the backend can't change any more. Under a lower limit
    /// the allocator trims what it can, and grows no more until it is within it.
    pub fn configure(&self, text: &str) -> Result<()> {
        self.apply(&settings::parse(text)?)
    }

    pub(crate) fn apply(&self, changes: &[Change]) -> Result<()> {
        require_parent()?;
        let device_bytes = self.0.device.total_bytes;
        let wants_flags = changes.contains(&Change::Exportable(true));
        let flags =
            wants_flags.then(|| pools::all_flags(self.0.kind, &self.0.device)).transpose()?;
        if changes.iter().any(|it| matches!(it, Change::Overflow(Some(1..)))) {
            backing::require_host_chunks(&self.0.device, self.0.kind)?;
        }
        let mut heap = self.lock();
        let mut settings = heap.settings().clone();
        let ignored = settings.ignored(self.backend());
        for change in changes {
            self.refuse_another_backend(change)?;
            settings.apply(change.clone())?;
        }
        settings.check_for(device_bytes)?;
        let limit = settings.limit(device_bytes);
        let is_new = limit != heap.settings().limit(device_bytes);
        let is_above = |limit| limit < inspect::stats(&heap).reserved_bytes.all.current;
        let limit = limit.filter(|&limit| is_new || is_above(limit));
        self.0.has_history.store(settings.history > 0, Ordering::Relaxed);
        if settings.is_exportable != heap.settings().is_exportable {
            heap.set_general_flags(flags.filter(|_| settings.is_exportable).unwrap_or_default());
        }
        heap.set_settings(settings);
        drop(heap);
        self.warn_of_ignored(&ignored);
        // A growth that is under way was planned under the old limit, so this waits for it.
        match limit {
            Some(limit) if limit < self.executor()?.held() => self.trim_to(limit).map(drop),
            _ => Ok(()),
        }
    }

    pub(super) fn warn_of_ignored(&self, known: &[String]) {
        for sentence in self.ignored_settings().iter().filter(|it| !known.contains(it)) {
            warn(&format!("the setting {sentence}"));
        }
    }

    fn refuse_another_backend(&self, change: &Change) -> Result<()> {
        let (key, wanted) = match *change {
            Change::Backend(wanted) => ("backend", wanted),
            Change::ExpandableSegments(is_expandable) => {
                ("expandable_segments", (!is_expandable).then_some(Backend::Fallback))
            }
            _ => return Ok(()),
        };
        let is_the_best = self.fallback_reason() != Some(FallbackReason::Requested);
        if wanted.map_or(is_the_best, |wanted| wanted == self.backend()) {
            return Ok(());
        }
        let backend = self.backend();
        Err(Error::setting(key, format!("comes too late: the allocator has the {backend} backend")))
    }
}
