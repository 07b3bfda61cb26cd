//! Fences, and the queue of them on one stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::driver::{Device, Event, Outcome};

/// A point in a stream's work. It can be waited for without the allocator's lock.
pub(crate) enum Fence {
    At(Event),
    /// For work that no event could be put behind. Waiting for it breaks every capture.
    WholeDevice {
        device: Arc<Device>,
        was_awaited: AtomicBool,
    },
}

impl Fence {
    pub fn wait(&self) -> Outcome {
        match self {
            Self::At(event) => event.wait(),
            Self::WholeDevice { device, was_awaited } => {
                device.call(|driver| driver.synchronize_context())?;
                was_awaited.store(true, Ordering::Release);
                Ok(())
            }
        }
    }

    /// `None` if there is no telling.
    pub(super) fn has_passed(&self) -> Outcome<Option<bool>> {
        match self {
            Self::At(event) => event.has_passed().map(Some),
            Self::WholeDevice { was_awaited, .. } => {
                Ok(was_awaited.load(Ordering::Acquire).then_some(true))
            }
        }
    }
}

/// What waits for one stream's work, oldest first. An entry with no fence passes with the next.
pub(super) struct Queue<T>(VecDeque<(Option<Arc<Fence>>, T)>);

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, cargo: T) {
        self.0.push_back((None, cargo));
    }

    /// Whether an event is behind every entry.
    pub fn is_sealed(&self) -> bool {
        self.0.back().is_none_or(|(fence, _)| matches!(fence.as_deref(), Some(Fence::At(_))))
    }

    /// `fence` is behind every entry.
    pub fn seal(&mut self, fence: Fence) {
        if let Some((last, _)) = self.0.back_mut() {
            *last = Some(Arc::new(fence));
        }
    }

    pub fn last_fence(&self) -> Option<&Arc<Fence>> {
        self.0.back()?.0.as_ref()
    }

    /// The last fence that can be waited for beside a capture.
    pub fn last_event(&self) -> Option<&Arc<Fence>> {
        let mut fences = self.0.iter().rev().filter_map(|(fence, _)| fence.as_ref());
        fences.find(|fence| matches!(***fence, Fence::At(_)))
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.0.drain(..).map(|(_, cargo)| cargo)
    }

    /// A fence that has passed vouches for all before it.
    pub fn take_passed(&mut self) -> Outcome<impl Iterator<Item = T>> {
        let mut count = 0;
        for (index, (fence, _)) in self.0.iter().enumerate() {
            match fence.as_ref().map_or(Ok(None), |fence| fence.has_passed())? {
                Some(true) => count = index + 1,
                Some(false) => break,
                None => {}
            }
        }
        Ok(self.0.drain(..count).map(|(_, cargo)| cargo))
    }

    #[cfg(feature = "sim")]
    pub fn cargo(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, cargo)| cargo)
    }
}
