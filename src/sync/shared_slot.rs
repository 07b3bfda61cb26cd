//! A value that several owners set and read.

use std::sync::{Arc, PoisonError};

use super::source::sync::{Mutex, MutexGuard};

/// Clones share the value.
#[derive(Debug)]
pub(crate) struct SharedSlot<T>(Arc<Mutex<Option<T>>>);

impl<T> SharedSlot<T> {
    pub fn lock(&self) -> MutexGuard<'_, Option<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T> Default for SharedSlot<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for SharedSlot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
