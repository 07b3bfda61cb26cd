//! Keeping a stream alive, and noticing when nobody else does.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use crate::sync::{locked, thread_local};

type Shared = Arc<dyn Any + Send + Sync>;

/// Keeps a stream's handle valid. All the allocators of the process share one reference to the
/// stream, or each would take the others for users and none would let go.
#[derive(Clone)]
pub(crate) struct StreamOwner(Arc<Reference>);

struct Reference(Shared);

thread_local!(static LIFE: Arc<()> = Arc::new(()));

/// By the address of what they refer to.
fn references() -> MutexGuard<'static, BTreeMap<usize, Weak<Reference>>> {
    static ALL: Mutex<BTreeMap<usize, Weak<Reference>>> = Mutex::new(BTreeMap::new());
    locked(&ALL)
}

impl StreamOwner {
    pub fn new(stream: Shared) -> Self {
        let mut references = references();
        let known = references.entry(Arc::as_ptr(&stream).addr()).or_default();
        let reference = known.upgrade().unwrap_or_else(|| Arc::new(Reference(stream)));
        *known = Arc::downgrade(&reference);
        Self(reference)
    }

    /// Stands for this thread's default stream: the thread holds it until it exits.
    pub fn of_this_thread() -> Self {
        Self::new(LIFE.try_with(Arc::clone).unwrap_or_default())
    }

    pub fn is_thread_exiting() -> bool {
        LIFE.try_with(|_| ()).is_err()
    }

    /// Whether nobody can queue more work through it.
    pub fn is_last(&self) -> bool {
        Arc::strong_count(&self.0.0) == 1
    }
}

impl PartialEq for StreamOwner {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let (mut references, address) = (references(), Arc::as_ptr(&self.0).addr());
        // Another thread may already have put a new one in its place.
        if references.get(&address).is_some_and(|known| known.strong_count() == 0) {
            references.remove(&address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_owners_of_one_stream_share_a_reference_until_the_last_goes() {
        let (stream, other): (Shared, Shared) = (Arc::new(1), Arc::new(2));
        let [first, second] = [0; 2].map(|_| StreamOwner::new(stream.clone()));
        assert!(first == second && first != StreamOwner::new(other));
        assert_eq!(Arc::strong_count(&stream), 2);

        let is_listed = || references().contains_key(&Arc::as_ptr(&stream).addr());
        drop(first);
        assert!(is_listed());
        drop(second);
        assert!(!is_listed() && !StreamOwner::is_thread_exiting());
    }
}
