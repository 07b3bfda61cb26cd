//! The fences on one stream.

use std::collections::VecDeque;

use super::fence::Fence;
use crate::driver::Outcome;

/// What waits for one stream's work, oldest first. An entry with no fence passes with the next.
pub(crate) struct Queue<T>(VecDeque<(Option<Fence>, T)>);

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, item: T) {
        self.0.push_back((None, item));
    }

    /// Whether a fence is behind every entry.
    pub fn is_fenced(&self) -> bool {
        self.0.back().is_none_or(|(fence, _)| fence.is_some())
    }

    /// `fence` is behind every entry.
    pub(super) fn set_fence(&mut self, fence: Fence) {
        if let Some((last, _)) = self.0.back_mut() {
            *last = Some(fence);
        }
    }

    pub(super) fn last_fence(&self) -> Option<Fence> {
        self.0.iter().rev().find_map(|(fence, _)| fence.clone())
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = T> {
        self.0.drain(..).map(|(_, item)| item)
    }

    /// A fence that has passed vouches for all before it.
    pub(super) fn take_passed(&mut self) -> Outcome<impl Iterator<Item = T>> {
        let mut count = 0;
        for (index, (fence, _)) in self.0.iter().enumerate() {
            match fence {
                Some(fence) if fence.has_passed()? => count = index + 1,
                Some(_) => break,
                None => {}
            }
        }
        Ok(self.0.drain(..count).map(|(_, item)| item))
    }

    pub(super) fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().map(|(_, item)| item)
    }

    pub fn items(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|(_, item)| item)
    }
}
