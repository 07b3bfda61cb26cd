//! cudarc's traits for device memory.

#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop,
};

use super::order::Access;
use super::{Buffer, Growable, View, ViewMut};

/// `$fields` leads from the type to its storage, address and length.
macro_rules! readable {
    ($type:ty $(, $fields:ident)?) => {
        impl<T> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                self$(.$fields)?.len
            }

            fn stream(&self) -> &Arc<CudaStream> {
                &self$(.$fields)?.storage.home.cuda
            }
        }

        impl<T> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self$(.$fields)?.storage.hand_over(self.address(), stream, Access::Read)
            }
        }

        // SAFETY: the kernel gets a device address, from a field that outlives the launch.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b $type> for LaunchArgs<'a> {
            fn arg(&mut self, memory: &'b $type) -> &mut Self {
                memory$(.$fields)?.storage.use_unseen(Access::Read);
                self.arg(&memory$(.$fields)?.address)
            }
        }
    };
}

macro_rules! writable {
    ($type:ty $(, $fields:ident)?) => {
        impl<T> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
                self$(.$fields)?.storage.hand_over(self.address(), stream, Access::Write)
            }
        }

        // SAFETY: the kernel gets a device address, from a field that outlives the launch.
        unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut $type> for LaunchArgs<'a> {
            fn arg(&mut self, memory: &'b mut $type) -> &mut Self {
                memory$(.$fields)?.storage.use_unseen(Access::Write);
                self.arg(&memory$(.$fields)?.address)
            }
        }
    };
}

readable!(Buffer<T>);
readable!(View<'_, T>);
readable!(ViewMut<'_, T>, view);
readable!(Growable<T>, buffer);
writable!(Buffer<T>);
writable!(Growable<T>, buffer);
writable!(ViewMut<'_, T>, view);
