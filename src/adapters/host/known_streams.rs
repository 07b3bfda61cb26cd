//! The streams that a host has named by their handles.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard, Weak};

use crate::allocator::{Allocator, Stream};
use crate::driver::RawStream;
use crate::driver::cuda::is_forked;
use crate::error::Result;
use crate::heap::stream_life;
use crate::streams::StreamKey;

type Table = RwLock<HashMap<StreamKey, Arc<Stream>>>;

/// One device's. A stream is known from its first use until it is forgotten, or its thread exits.
/// The legacy stream is known once a per-thread stream has been, since other threads can fence that
/// only through it.
#[derive(Default)]
pub(super) struct KnownStreams(Arc<Table>);

/// Takes a per-thread stream out of its table when it is dropped.
struct ThreadStream(Weak<Table>, StreamKey);

thread_local!(static OWN: RefCell<Vec<ThreadStream>> = const { RefCell::new(Vec::new()) });

impl KnownStreams {
    /// `raw` must be a live stream, and stay so until it is forgotten.
    #[inline]
    pub fn get(&self, allocator: &Allocator, raw: RawStream) -> Result<Arc<Stream>> {
        let key = StreamKey::here(raw);
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&key).cloned();
        known.map_or_else(|| self.add(allocator, key), Ok)
    }

    /// Makes the handle safe to destroy. It does nothing for a default or unknown stream.
    pub fn forget(&self, raw: RawStream) -> Result<()> {
        let (key, mut table) = (StreamKey::here(raw), write(&self.0));
        if let Some(stream) = table.get(&key).filter(|_| !key.is_default()) {
            stream_life::forget(&mut stream.allocator.lock(), stream.id)?;
            table.remove(&key);
        }
        Ok(())
    }

    /// For a reset of the context, which destroys all but the default streams.
    pub fn forget_created(&self) {
        write(&self.0).retain(|key, _| key.is_default());
    }

    #[cold]
    fn add(&self, allocator: &Allocator, key: StreamKey) -> Result<Arc<Stream>> {
        if key.is_thread_bound() {
            self.get(allocator, RawStream::LEGACY)?;
        }
        let stream = Arc::new(allocator.register(key.raw, None)?);
        let end_with_thread = |own: &RefCell<Vec<_>>| {
            own.borrow_mut().push(ThreadStream(Arc::downgrade(&self.0), key))
        };
        if key.is_thread_bound() && OWN.try_with(end_with_thread).is_err() {
            // The thread is exiting, and would never take it out again.
            return Ok(stream);
        }
        Ok(write(&self.0).entry(key).or_insert(stream).clone())
    }
}

impl Drop for ThreadStream {
    fn drop(&mut self) {
        if let Some(table) = self.0.upgrade().filter(|_| !is_forked()) {
            let _stream = write(&table).remove(&self.1);
        }
    }
}

fn write(table: &Table) -> RwLockWriteGuard<'_, HashMap<StreamKey, Arc<Stream>>> {
    table.write().unwrap_or_else(PoisonError::into_inner)
}
