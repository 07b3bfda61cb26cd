//! Typed memory that grows in place.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};

use super::buffer::Buffer;
use super::storage::{Home, Storage};
use super::view::{View, ViewMut, within};
use crate::adapters::cudarc::failure;
use crate::allocator::GrowableBytes;
use crate::error::{Error, Result};
use crate::range_set::RangeSet;

/// Elements of `T` in device memory, whose number can change with no copy and at the same address.
///
/// It goes wherever a [`Buffer`] does, and has the same rules for streams, graphs and sleep. Its maximum
/// length costs only addresses. Memory comes in steps, from the allocator's idle chunks where it has any, and
/// goes back there. New elements are zeros.
///
/// ```no_run
/// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let memory = cuvmm::Allocator::new(0)?.on(&stream)?;
/// let mut column = memory.growable::<f32>(1 << 30)?;
/// let address = column.address();
///
/// column.resize(3)?;
/// stream.memcpy_htod(&[1.0, 2.0], &mut column.slice_mut(1..)?)?;
/// column.resize(1 << 20)?;
/// assert_eq!(stream.clone_dtoh(&column.slice(..4)?)?, [0.0, 1.0, 2.0, 0.0]);
/// assert_eq!(column.address(), address);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A graph that was captured over it stays valid as it grows. While such a graph exists, a call that would
/// give memory back is refused. During a capture its memory can't change at all.
///
/// Growing within the capacity writes nothing. So it shows what a backed range has, and what a graph has written
/// above the length. A sleep that discards contents leaves the whole capacity undefined.
pub struct Growable<T> {
    /// It has the elements up to the length. Every other byte that has memory is zero, backed or dirty.
    pub(super) buffer: Buffer<T>,
    /// Bytes that were cut off, and that the driver then would not zero.
    dirty: RangeSet,
    bytes: GrowableBytes,
    max_len: usize,
}

impl<T: DeviceRepr + ValidAsZeroBits> Growable<T> {
    pub(super) fn new(home: &Arc<Home>, max_len: usize, step_bytes: usize) -> Result<Self> {
        let most = max_len.saturating_mul(size_of::<T>());
        let (bytes, block) = GrowableBytes::new(&home.stream, home.pool.clone(), most, step_bytes)?;
        Ok(Self {
            buffer: Buffer::new(Storage::new(block, home.clone()), 0),
            dirty: RangeSet::default(),
            bytes,
            max_len,
        })
    }

    /// Changes the length. If that fails, the length and the contents are as they were.
    ///
    /// Growing within the capacity makes no driver call. Shrinking gives back the steps above the new
    /// length, after the work that is queued on them, and the host doesn't wait.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let (old, new) = (self.bytes.len(), self.in_bytes(0..len)?.end);
        if len >= self.len() {
            self.clean(old..new)?;
            self.bytes.reserve(new, |range| zero(&self.buffer.storage, range))?;
            self.bytes.set_len(new);
            self.buffer.len = len;
            return Ok(());
        }
        self.shrink(len, old)
    }

    /// Makes room for at least `additional` more elements, so that growing by them is free.
    pub fn reserve(&mut self, additional: usize) -> Result<()> {
        let capacity = self.in_bytes(0..self.len().saturating_add(additional))?.end;
        self.bytes.reserve(capacity, |range| zero(&self.buffer.storage, range))
    }

    /// Shortens it and keeps its capacity, which a graph doesn't mind. A greater `len` changes nothing.
    pub fn truncate(&mut self, len: usize) -> Result<()> {
        let cut = self.in_bytes(len.min(self.len())..self.len())?;
        zero(&self.buffer.storage, cut.clone())?;
        self.bytes.set_len(cut.start);
        self.buffer.len = len.min(self.len());
        Ok(())
    }

    /// Gives back the capacity above the length.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        self.shrink(self.len(), self.bytes.len())
    }

    /// Puts memory behind a range above the length, such as one request's slot in a cache. It can then be
    /// [sliced](Self::slice). The elements that had no memory, or had been released, are zeros.
    pub fn back(&mut self, range: Range<usize>) -> Result<()> {
        let range = self.in_bytes(range)?;
        self.clean(range.clone())?;
        self.bytes.back(range, |range| zero(&self.buffer.storage, range))
    }

    /// Undoes [`back`](Self::back) for a range above the length. A step goes back once no range needs it.
    pub fn release(&mut self, range: Range<usize>) -> Result<()> {
        let range = self.in_bytes(range)?;
        self.buffer.storage.prepare_to_change()?;
        self.bytes.release(range.clone())?;
        self.discard(range);
        Ok(())
    }

    fn shrink(&mut self, len: usize, old_bytes: usize) -> Result<()> {
        let new = len * size_of::<T>();
        self.buffer.storage.prepare_to_change()?;
        self.bytes.shrink(new)?;
        self.buffer.len = len;
        self.discard(new..old_bytes);
        Ok(())
    }

    /// The range has been cut off already, so a failure is left for the call that would bring it back.
    fn discard(&mut self, range: Range<usize>) {
        self.dirty.insert(range.clone());
        let _ = self.clean(range);
    }

    fn clean(&mut self, range: Range<usize>) -> Result<()> {
        let dirty = Vec::from_iter(self.dirty.overlapping(range));
        for whole in dirty {
            let parts = self.bytes.with_memory(whole.clone());
            parts.into_iter().try_for_each(|part| zero(&self.buffer.storage, part))?;
            self.dirty.remove(whole);
        }
        Ok(())
    }
}

impl<T> Growable<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.buffer.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The length up to which it can grow with no more memory.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity().checked_div(size_of::<T>()).unwrap_or(self.max_len)
    }

    /// The most that the length can be.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// The `CUdeviceptr`, which never changes. Uses through it are not seen or ordered.
    pub fn address(&self) -> u64 {
        self.buffer.address
    }

    /// [`Buffer::record_stream`]. The stream then counts at each shrinking too.
    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.buffer.record_stream(stream)
    }

    /// The elements up to the length, to read.
    pub fn as_view(&self) -> View<'_, T> {
        self.buffer.as_view()
    }

    /// The same, to write.
    pub fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        self.buffer.as_view_mut()
    }

    /// A range of its elements, to read. It must be within the length, or have been backed. With no end, it
    /// ends at the length.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let backed =
            within(bounds, self.max_len).ok().filter(|_| bounds.1 != std::ops::Bound::Unbounded);
        match backed.and_then(|it| Some((self.in_bytes(it.clone()).ok()?, it.len()))) {
            Some((bytes, len)) if self.bytes.is_usable(bytes.clone()) => {
                Ok(View::new(&self.buffer.storage, self.address() + bytes.start as u64, len))
            }
            _ => self.buffer.slice(bounds),
        }
    }

    /// The same, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.slice(range).map(ViewMut::new)
    }

    fn in_bytes(&self, Range { start, end }: Range<usize>) -> Result<Range<usize>> {
        if start > end || end > self.max_len {
            return Err(Error::PastMaximum { start, end, max_len: self.max_len });
        }
        Ok(start * size_of::<T>()..end * size_of::<T>())
    }
}

impl<T> fmt::Debug for Growable<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_view().describe("Growable", f)
    }
}

/// The bytes have memory, and no view has them.
fn zero(storage: &Storage, bytes: Range<usize>) -> Result<()> {
    if bytes.is_empty() {
        return Ok(());
    }
    storage.prepare_to_change()?;
    let view = View::<u8>::new(storage, storage.address() + bytes.start as u64, bytes.len());
    Ok(storage
        .home
        .cuda
        .memset_zeros(&mut ViewMut::new(view))
        .map_err(failure("cuMemsetD8Async"))?)
}
