//! Typed memory for cudarc.

mod order;
mod storage;
mod use_events;

mod buffer;
mod growable;
mod loan;
mod traits;
mod view;

use std::sync::Arc;

use cudarc::driver::{CudaStream, DevicePtr, DeviceRepr, HostSlice, ValidAsZeroBits};

pub use self::buffer::Buffer;
pub use self::growable::Growable;
use self::storage::{Home, Storage};
pub use self::view::{View, ViewMut};
use super::Graph;
use super::cudarc::failure;
use crate::allocator::{Allocator, Pool, Stream};
use crate::error::{DriverError, Error, Result};

/// An allocator and a cudarc stream together: it makes [`Buffer`]s, under the names that
/// `CudaStream` has for making slices. Clones are cheap.
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use cuvmm::Allocator;
///
/// let allocator = Allocator::new(0)?;
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let memory = allocator.on(&stream)?;
///
/// let ones = memory.clone_htod(&[1.0f32; 4])?;
/// let mut wide = memory.alloc_zeros::<f32>(6)?;
/// stream.memcpy_dtod(&ones, &mut wide.slice_mut(1..5)?)?;
/// assert_eq!(stream.clone_dtoh(&wide)?, [0.0, 1.0, 1.0, 1.0, 1.0, 0.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct StreamAllocator(Arc<Home>);

impl Allocator {
    /// Typed buffers on a stream of the device's primary context.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<StreamAllocator> {
        StreamAllocator::new(self, stream, None)
    }
}

impl Pool {
    /// [`Allocator::on`], for buffers and captures in this pool. They keep it alive.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<StreamAllocator> {
        StreamAllocator::new(self.allocator(), stream, Some(self.clone()))
    }
}

impl StreamAllocator {
    fn new(allocator: &Allocator, cuda: &Arc<CudaStream>, pool: Option<Pool>) -> Result<Self> {
        Ok(Self(Arc::new(Home { cuda: cuda.clone(), stream: allocator.stream(cuda)?, pool })))
    }

    /// A buffer of `len` elements with undefined contents.
    ///
    /// # Safety
    ///
    /// The memory holds what its last user left, which need not be valid values of `T`. Each
    /// element must be written before it is read.
    #[allow(unsafe_code)]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<Buffer<T>> {
        self.unwritten(len)
    }

    /// A buffer of `len` zeros.
    ///
    /// In a capture it holds old bytes until the first launch. So there, a type that some bytes are
    /// no value of, such as `bool`, is refused.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(&self, len: usize) -> Result<Buffer<T>> {
        self.written(len, |buffer| {
            self.0.cuda.memset_zeros(buffer).map_err(failure("cuMemsetD8Async"))
        })
    }

    /// A buffer with a copy of other device memory. In a capture, types are refused as for
    /// [`alloc_zeros`](Self::alloc_zeros).
    pub fn clone_dtod<T: DeviceRepr>(&self, source: &impl DevicePtr<T>) -> Result<Buffer<T>> {
        let copy = |buffer: &mut _| self.0.cuda.memcpy_dtod(source, buffer);
        self.written(source.len(), |buffer| copy(buffer).map_err(failure("cuMemcpyDtoDAsync")))
    }

    /// An empty [`Growable`] of at most `max_len` elements. Its step is 1/64 of that, from a granule up to
    /// 32 MiB. The fallback has none, and gives [`Error::Unsupported`].
    pub fn growable<T: DeviceRepr + ValidAsZeroBits>(&self, max_len: usize) -> Result<Growable<T>> {
        Growable::new(&self.0, max_len, 0)
    }

    /// The same, which takes `step_bytes` of memory at a time, rounded up to granules. Small steps waste
    /// less. Large ones take fewer driver calls, and copies over them are faster.
    pub fn growable_with_step<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        max_len: usize,
        step_bytes: usize,
    ) -> Result<Growable<T>> {
        Growable::new(&self.0, max_len, step_bytes.max(1))
    }

    /// A buffer with a copy of `host`. In a capture this is refused: each launch would read `host`.
    pub fn clone_htod<T: DeviceRepr>(
        &self,
        host: &(impl HostSlice<T> + ?Sized),
    ) -> Result<Buffer<T>> {
        self.outside_capture("each launch would read the host's slice: copy it before", || {
            let mut buffer = self.unwritten(host.len())?;
            if buffer.address() != 0 {
                self.0.cuda.memcpy_htod(host, &mut buffer).map_err(failure("cuMemcpyHtoDAsync"))?;
            }
            Ok(buffer)
        })
    }

    /// [`Allocator::capture`] on this stream, or [`Pool::capture`] if this is a pool's.
    ///
    /// ```no_run
    /// # let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
    /// # let memory = cuvmm::Allocator::new(0)?.on(&stream)?;
    /// let mut input = memory.alloc_zeros::<u32>(2)?;
    /// let (graph, output) = memory.capture(|| {
    ///     let mut output = memory.alloc_zeros::<u32>(3)?;
    ///     stream.memcpy_dtod(&input, &mut output)?;
    ///     Ok::<_, Box<dyn std::error::Error>>(output)
    /// })?;
    ///
    /// stream.memcpy_htod(&[7, 8], &mut input)?;
    /// // SAFETY: the graph uses only buffers, and no other stream does.
    /// unsafe { graph.launch() }?;
    /// assert_eq!(stream.clone_dtoh(&output)?, [7, 8, 0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn capture<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        match &self.0.pool {
            Some(pool) => pool.capture(&self.0.stream, work),
            None => self.allocator().capture(&self.0.stream, work),
        }
    }

    /// The allocator, for its statistics or for other streams.
    pub fn allocator(&self) -> &Allocator {
        &self.0.stream.allocator
    }

    /// The stream, as the allocator's own methods take it.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// The stream, as cudarc takes it.
    pub fn cuda_stream(&self) -> &Arc<CudaStream> {
        &self.0.cuda
    }

    /// It asks again afterwards, since another thread may begin a capture at any moment.
    fn outside_capture<T>(&self, why: &'static str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let check = || match self.allocator().open_device().is_capturing(self.0.stream.key.raw)? {
            true => Err(Error::Capture(why)),
            false => Ok(()),
        };
        let value = check().and_then(|()| work())?;
        check().map(|()| value)
    }

    /// `write` queues the work that fills the buffer, which in a capture runs only at a launch.
    fn written<T>(
        &self,
        len: usize,
        write: impl FnOnce(&mut Buffer<T>) -> Result<(), DriverError>,
    ) -> Result<Buffer<T>> {
        let has_invalid_bytes = size_of::<Option<T>>() == size_of::<T>();
        let filled = || {
            let mut buffer = self.unwritten(len)?;
            if buffer.address() != 0 {
                write(&mut buffer)?;
            }
            Ok(buffer)
        };
        let why = "the type would be invalid until a launch: use an integer";
        if has_invalid_bytes { self.outside_capture(why, filled) } else { filled() }
    }

    fn unwritten<T>(&self, len: usize) -> Result<Buffer<T>> {
        // A size that overflows is too large for any device, and is reported as that.
        let bytes = len.saturating_mul(size_of::<T>());
        let block = match &self.0.pool {
            Some(pool) => pool.allocate_aligned(bytes, align_of::<T>(), &self.0.stream),
            None => self.allocator().allocate_aligned(bytes, align_of::<T>(), &self.0.stream),
        }?;
        Ok(Buffer::new(Storage::new(block, self.0.clone()), len))
    }
}

impl<T: DeviceRepr> Buffer<T> {
    /// [`StreamAllocator::clone_dtod`], on the buffer's own stream and in its pool.
    pub fn try_clone(&self) -> Result<Self> {
        StreamAllocator(self.storage.home.clone()).clone_dtod(self)
    }
}
