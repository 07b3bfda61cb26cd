//! A point in the work of one stream, or of several.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::driver::{Event, Outcome};

/// It has passed when all its events have, and can be waited for without the allocator's lock.
#[derive(Clone, Default)]
pub(crate) struct Fence(SmallVec<[Arc<Event>; 1]>);

impl Fence {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, event: Event) {
        self.0.push(Arc::new(event));
    }

    pub(super) fn merge(&mut self, other: Self) {
        for event in other.0 {
            if !self.0.iter().any(|own| Arc::ptr_eq(own, &event)) {
                self.0.push(event);
            }
        }
    }

    /// An event that the driver won't speak for stays.
    pub(super) fn drop_passed(&mut self) {
        self.0.retain(|event| event.has_passed() != Ok(true));
    }

    pub fn has_passed(&self) -> Outcome<bool> {
        self.0.iter().try_fold(true, |so_far, event| Ok(so_far && event.has_passed()?))
    }

    pub fn wait(&self) -> Outcome {
        self.0.iter().try_for_each(|event| event.wait())
    }
}

impl From<Event> for Fence {
    fn from(event: Event) -> Self {
        Self([Arc::new(event)].into())
    }
}
