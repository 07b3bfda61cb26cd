//! The promises that a sleep needs, which cudarc's traits give us no way to check.

use crate::allocator::Pool;
use crate::error::Result;

/// What becomes of a pool's contents when it [sleeps](Pool::sleep).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They go to pinned host memory, and are back after waking.
    Save,
    /// They are undefined after waking.
    Discard,
}

impl Pool {
    /// Gives the pool's physical memory back to the driver, and keeps its addresses. After
    /// [`wake`](Self::wake), its pointers and the graphs that use them work as before.
    ///
    /// It first waits for all the work of the device's primary context. So it fails during a capture
    /// that it can see, and would break any other. A second sleep changes nothing.
    ///
    /// Meanwhile blocks can be freed. It is an error to allocate from the pool, to hand one of its
    /// [`Buffer`](crate::Buffer)s to cudarc, or to launch a graph that keeps any of its memory.
    ///
    /// If it fails, no saved contents are lost. The pool is then awake or, if some of its memory had
    /// gone already, [asleep](Self::is_asleep), and can be woken or put to sleep again.
    ///
    /// # Safety
    ///
    /// - During the call, nothing may be about to use the memory: no other thread may be queuing
    ///   work on it, no buffer be on loan or in a launch that is being built, and no other device or
    ///   context have work on it.
    /// - Until it has woken, no kernel may be launched on the memory. Only a launch in the buffer's
    ///   own `CudaContext` is refused, and only if no other thread takes that error first.
    /// - After [`Contents::Discard`], each element of a buffer must be written before it is read.
    #[allow(unsafe_code)]
    pub unsafe fn sleep(&self, contents: Contents) -> Result<()> {
        self.fall_asleep(contents == Contents::Save, || Ok(()))
    }
}
