//! The owner of typed memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::storage::Storage;
use super::view::{View, ViewMut};
use crate::allocator::Export;
use crate::error::Result;

/// Elements of `T` in device memory, freed on drop. [`StreamAllocator`] makes them, and has an example.
///
/// It goes wherever cudarc takes device memory: copies, memset, kernel arguments and cuBLAS. It
/// keeps its allocator and its stream alive.
///
/// # On other streams
///
/// Where cudarc names the stream, as in copies and cuBLAS calls, a use on another stream waits for
/// the uses that it clashes with, and the memory is not reused before it has run.
///
/// A kernel launch names none, and is taken to be on the buffer's own stream. To launch on another,
/// call [`record_stream`](Self::record_stream), and order the two with `CudaStream::join`.
///
/// A copy to another device doesn't name its stream to the source either. After one, make the
/// source's own stream `join` the stream of the copy.
///
/// # Asleep
///
/// While its pool [sleeps](crate::Pool::sleep), a copy, launch or loan fails. After a failed copy,
/// the context's next call fails too, with `CUDA_ERROR_NOT_MAPPED`. A library such as cuRAND
/// gets a null address, and its kernel fails with an illegal address, which ends the context.
///
/// [`StreamAllocator`]: crate::StreamAllocator
pub struct Buffer<T> {
    pub(super) storage: Storage,
    /// A kernel argument is a reference to this.
    pub(super) address: u64,
    pub(super) len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl<T> Buffer<T> {
    pub(super) fn new(storage: Storage, len: usize) -> Self {
        Self { address: storage.address(), storage, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `CUdeviceptr`, or 0 if it takes no memory. Uses through it are not seen or ordered.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Says that `stream` uses the buffer, now or at any time until it is dropped.
    ///
    /// The memory is then not reused before `stream` has run all that it had at the drop. This
    /// makes no stream wait for another.
    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.storage.record_stream(stream)
    }

    /// [`Allocator::export`](crate::Allocator::export) for the buffer's block.
    pub fn export(&self) -> Result<Export> {
        self.storage.export()
    }

    /// [`Allocator::set_cold`](crate::Allocator::set_cold) for the buffer's block.
    pub fn set_cold(&self, is_cold: bool) -> Result<()> {
        self.storage.set_cold(is_cold)
    }

    /// All of it, to read.
    pub fn as_view(&self) -> View<'_, T> {
        View::new(&self.storage, self.address, self.len)
    }

    /// All of it, to write.
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.as_view())
    }

    /// A range of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.as_view().slice(range)
    }

    /// A range of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.slice(range).map(ViewMut::new)
    }

    /// The elements before `middle`, and the rest, to read.
    pub fn split_at(&self, middle: usize) -> Result<(View<'_, T>, View<'_, T>)> {
        self.as_view().split_at(middle)
    }

    /// [`View::transmute`] for the whole buffer.
    ///
    /// # Safety
    ///
    /// The bytes must be valid values of `S`, and aligned for it.
    #[allow(unsafe_code)]
    pub unsafe fn transmute<S>(&self, len: usize) -> Option<View<'_, S>> {
        // SAFETY: passed on to the caller.
        unsafe { self.as_view().transmute(len) }
    }

    /// The same, to write.
    ///
    /// # Safety
    ///
    /// As for that, and what is written must leave valid values of `T`.
    #[allow(unsafe_code)]
    pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<ViewMut<'_, S>> {
        // SAFETY: passed on to the caller.
        unsafe { self.transmute(len) }.map(ViewMut::new)
    }

    /// The elements before `middle`, and the rest. From now on, reads on two streams take turns
    /// too.
    pub fn split_at_mut(&mut self, middle: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
        ViewMut::halves(self.as_view(), middle)
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().describe("Buffer", f)
    }
}
