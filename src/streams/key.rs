//! What tells one stream from another.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::driver::RawStream;
use crate::sync::thread_local;

/// A handle, and for the per-thread default stream the thread too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct StreamKey {
    pub raw: RawStream,
    thread: Option<ThreadKey>,
}

impl StreamKey {
    pub const LEGACY: Self = Self { raw: RawStream::LEGACY, thread: None };

    /// The stream that the handle names on this thread.
    #[inline]
    pub fn here(raw: RawStream) -> Self {
        match raw {
            RawStream::NULL => Self::LEGACY,
            RawStream::PER_THREAD => Self { raw, thread: Some(ThreadKey::current()) },
            _ => Self { raw, thread: None },
        }
    }

    /// The handle, as PyTorch would show it.
    pub fn handle(self) -> u64 {
        if self == Self::LEGACY { 0 } else { self.raw.0 as u64 }
    }

    pub fn is_thread_bound(self) -> bool {
        self.thread.is_some()
    }

    /// Whether it is a stream that nobody can destroy.
    pub fn is_default(self) -> bool {
        self == Self::LEGACY || self.is_thread_bound()
    }

    /// Whether the handle names it on this thread.
    #[inline]
    pub fn is_here(self) -> bool {
        self.thread.is_none_or(|thread| thread == ThreadKey::current())
    }

    /// Where this thread can record an event behind the stream's work. The legacy stream waits for
    /// every thread's default stream, at the price that they then wait for it.
    pub fn stand_in(self) -> RawStream {
        if self.is_here() { self.raw } else { RawStream::LEGACY }
    }
}

/// Unlike std's, it can be had at every moment of a thread's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ThreadKey(u64);

impl ThreadKey {
    pub fn current() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        thread_local!(static KEY: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
        Self(KEY.with(|&key| key))
    }
}
