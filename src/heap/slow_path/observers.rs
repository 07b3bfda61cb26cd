//! Adding and removing observers.

use super::executor::Executor;
use crate::observer::Observer;
use crate::sync::SharedSlot;
use crate::types::PoolId;

/// The observer first hears of all that is mapped, or of all in one pool. Its failures go to the result.
pub(crate) fn add(
    executor: &mut Executor<'_>,
    observer: Box<dyn Observer>,
    pool: Option<PoolId>,
) -> SharedSlot<String> {
    let mapped = executor.memory.mappings();
    executor.unlocked(|backing| {
        // It is not to find mappings that it won't hear of.
        let _ = backing.flush();
        backing.observers.add(observer, pool, mapped)
    })
}

/// The observer hears that all is going, and is handed back.
pub(crate) fn remove(
    executor: &mut Executor<'_>,
    failure: &SharedSlot<String>,
) -> Option<Box<dyn Observer>> {
    let mapped = executor.memory.mappings();
    executor.unlocked(|backing| {
        let _ = backing.flush();
        backing.observers.remove(failure, mapped)
    })
}
