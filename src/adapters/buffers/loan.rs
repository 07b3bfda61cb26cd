//! Lending memory to code that insists on cudarc's own types.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use cudarc::driver::{CudaSlice, CudaViewMut, DevicePtr, DevicePtrMut, SyncOnDrop};

use super::order::Access;
use super::storage::Storage;
use super::{Buffer, View, ViewMut};
use crate::adapters::cudarc::failure;
use crate::error::{Error, Result};

/// A slice over memory that it doesn't own, which is leaked rather than freed, on a panic too.
struct Loan<'a, T>(ManuallyDrop<CudaSlice<T>>, &'a Storage);

impl<'a, T> Loan<'a, T> {
    fn of(view: View<'a, T>, access: Access) -> Result<Self> {
        view.storage.require_awake()?;
        let stream = &view.storage.home.cuda;
        // The slice's events go on the buffer's stream, and none may cross the edge of a capture.
        if stream.context().is_event_tracking() && !view.storage.is_in_step_with_thread()? {
            return Err(Error::Capture(
                "a loan needs the buffer's stream in this thread's capture",
            ));
        }
        // cudarc panics below if it can't make an event, as it can't after any unreported error.
        stream.context().new_event(None).map_err(failure("cuEventCreate"))?;
        view.storage.use_unseen(access);
        stream.context().check_err().map_err(failure("cuStreamWaitEvent"))?;
        // SAFETY: the range is allocated while `view` is borrowed, and the slice is never dropped.
        let slice = unsafe { stream.upgrade_device_ptr(view.address, view.len) };
        let mut loan = Self(ManuallyDrop::new(slice), view.storage);
        // To cudarc this is a write, so it makes other streams wait for what is queued so far.
        drop(loan.0.device_ptr_mut(stream));
        Ok(loan)
    }
}

impl<T> Drop for Loan<'_, T> {
    /// The buffer's stream waits for the uses that cudarc has tracked. `leak` would skip that after
    /// an error, or if the slice's own `CudaContext` has no other stream.
    fn drop(&mut self) {
        let (storage, home) = (self.1, &self.1.home.cuda);
        let follow = |(_, mut guard): (u64, SyncOnDrop<'_>)| {
            if let SyncOnDrop::Record(target) = &mut guard {
                target.take().into_iter().for_each(|(event, _)| storage.follow(event));
            }
        };
        follow(self.0.device_ptr(home));
        follow(self.0.device_ptr_mut(home));
        // SAFETY: this is the field's last use.
        unsafe { ManuallyDrop::take(&mut self.0) }.leak();
    }
}

impl<T> View<'_, T> {
    /// Lends the range as a `CudaSlice`, whose `as_view` gives a `CudaView`.
    ///
    /// During the loan cudarc orders the streams that use it, as it does for its own slices. It
    /// remembers only the last to read, so name any others to [`Buffer::record_stream`].
    ///
    /// During a capture, the buffer's stream must be in it, and this thread the one that began it.
    pub fn with_cuda_slice<R>(&self, borrower: impl FnOnce(&CudaSlice<T>) -> R) -> Result<R> {
        Ok(borrower(&Loan::of(*self, Access::Read)?.0))
    }
}

impl<T> ViewMut<'_, T> {
    /// Like [`View::with_cuda_slice`], to write.
    pub fn with_cuda_view_mut<R>(
        &mut self,
        borrower: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        Ok(borrower(Loan::of(self.view, Access::Write)?.0.as_view_mut()))
    }

    /// Like [`with_cuda_view_mut`](Self::with_cuda_view_mut), for code that takes no view.
    ///
    /// # Safety
    ///
    /// `borrower` must not assign to the slice, swap it or replace it. cudarc would then free an
    /// address that it doesn't own.
    pub unsafe fn with_cuda_slice_mut<R>(
        &mut self,
        borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
    ) -> Result<R> {
        Ok(borrower(&mut Loan::of(self.view, Access::Write)?.0))
    }
}

impl<T> Buffer<T> {
    /// [`View::with_cuda_slice`] for the whole buffer.
    pub fn with_cuda_slice<R>(&self, borrower: impl FnOnce(&CudaSlice<T>) -> R) -> Result<R> {
        self.as_view().with_cuda_slice(borrower)
    }

    /// [`ViewMut::with_cuda_view_mut`] for the whole buffer.
    pub fn with_cuda_view_mut<R>(
        &mut self,
        borrower: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        self.as_view_mut().with_cuda_view_mut(borrower)
    }

    /// [`ViewMut::with_cuda_slice_mut`] for the whole buffer.
    ///
    /// # Safety
    ///
    /// `borrower` must not assign to the slice, swap it or replace it. cudarc would then free an
    /// address that it doesn't own.
    pub unsafe fn with_cuda_slice_mut<R>(
        &mut self,
        borrower: impl FnOnce(&mut CudaSlice<T>) -> R,
    ) -> Result<R> {
        // SAFETY: passed on to the caller.
        unsafe { self.as_view_mut().with_cuda_slice_mut(borrower) }
    }
}
