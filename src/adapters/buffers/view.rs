//! Borrowed parts of a buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use super::storage::Storage;
use crate::error::{Error, Result};

/// A range of a [`Buffer`](crate::Buffer), to read. Streams are ordered as for the whole buffer.
pub struct View<'a, T> {
    pub(super) storage: &'a Storage,
    /// A kernel argument is a reference to this.
    pub(super) address: u64,
    pub(super) len: usize,
    element: PhantomData<fn(T) -> T>,
}

/// A range of a [`Buffer`](crate::Buffer), to write. Streams are ordered as for the whole buffer.
pub struct ViewMut<'a, T> {
    pub(super) view: View<'a, T>,
}

impl<'a, T> View<'a, T> {
    pub(super) fn new(storage: &'a Storage, address: u64, len: usize) -> Self {
        Self { storage, address, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `CUdeviceptr` of its start. Uses through it are not seen or ordered.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// A range of its elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        let offset = (range.start * size_of::<T>()) as u64;
        Ok(Self::new(self.storage, self.address + offset, range.len()))
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at(&self, middle: usize) -> Result<(Self, Self)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    /// Its first bytes as `len` elements of another type. `None` if it has too few.
    ///
    /// # Safety
    ///
    /// The bytes must be valid values of `S`, and aligned for it.
    #[allow(unsafe_code)]
    pub unsafe fn transmute<S>(&self, len: usize) -> Option<View<'a, S>> {
        let fits = len.checked_mul(size_of::<S>())? <= self.len * size_of::<T>();
        fits.then(|| View::new(self.storage, self.address, len))
    }

    pub(super) fn describe(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = format_args!("{:#x}", self.address);
        f.debug_struct(name).field("address", &address).field("len", &self.len).finish()
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// The caller must have `view`'s range to itself for all of `'a`.
    pub(super) fn new(view: View<'a, T>) -> Self {
        Self { view }
    }

    /// The caller must have `whole`'s range to itself for all of `'a`.
    pub(super) fn halves(whole: View<'a, T>, middle: usize) -> Result<(Self, Self)> {
        let halves = (Self::new(whole.slice(..middle)?), Self::new(whole.slice(middle..)?));
        whole.storage.note_split();
        Ok(halves)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.view.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.view.is_empty()
    }

    /// The `CUdeviceptr` of its start. Uses through it are not seen or ordered.
    pub fn address(&self) -> u64 {
        self.view.address
    }

    /// All of it, to read.
    pub fn as_view(&self) -> View<'_, T> {
        self.view
    }

    /// A range of its elements, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.view.slice(range)
    }

    /// A range of its elements, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.slice(range).map(ViewMut::new)
    }

    /// The elements before `middle`, and the rest.
    pub fn split_at_mut(&mut self, middle: usize) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
        ViewMut::halves(self.view, middle)
    }

    /// All of it, to read for as long as it was borrowed.
    pub fn into_view(self) -> View<'a, T> {
        self.view
    }

    /// [`View::transmute`], to write.
    ///
    /// # Safety
    ///
    /// As for that, and what is written must leave valid values of `T`.
    #[allow(unsafe_code)]
    pub unsafe fn transmute_mut<S>(&mut self, len: usize) -> Option<ViewMut<'_, S>> {
        // SAFETY: passed on to the caller.
        unsafe { self.view.transmute(len) }.map(ViewMut::new)
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.describe("View", f)
    }
}

impl<T> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view.describe("ViewMut", f)
    }
}

pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => {
            let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
            Err(Error::OutOfRange { start, end, len })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_range_is_taken_up_to_the_end() {
        let after_one = (Bound::Excluded(1), Bound::Unbounded);
        let taken = [within(.., 4), within(4.., 4), within(1..=3, 4), within(after_one, 4)];
        assert_eq!(taken.map(Result::unwrap), [0..4, 4..4, 1..4, 2..4]);
    }

    #[test]
    fn a_range_that_is_outside_backwards_or_overflows_is_an_error() {
        let backwards = Range { start: 3, end: 2 };
        let refused = [within(5.., 4), within(..=4, 4), within(backwards, 4)];
        assert!(refused.iter().all(|it| matches!(it, Err(Error::OutOfRange { len: 4, .. }))));
        assert!(within(..=usize::MAX, usize::MAX).is_err());
        let message = within(2..9, 4).unwrap_err().to_string();
        assert_eq!(message, "the range 2..9 is not within a buffer of 4 elements");
    }
}
