//! The model checker's lock in place of ours, whose waiting it would take for work.

use std::sync::PoisonError;

pub(crate) use super::MutexGuard as Guard;

pub(crate) struct Lock<T>(super::Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(super::Mutex::new(value))
    }

    pub fn lock_first(&self) -> Guard<'_, T> {
        self.lock()
    }

    pub fn lock(&self) -> Guard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
