//! The public type: it checks what callers pass.

mod builder;
mod configure;
mod growable;
mod headroom;
mod inspect;
mod nccl;
mod out_of_memory;
mod pool;
mod rebalance;
mod sharing;
mod sleep;
mod stream;

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

pub use self::builder::Builder;
pub(crate) use self::growable::GrowableBytes;
pub use self::inspect::Registration;
pub use self::out_of_memory::Remedy;
use self::out_of_memory::{Callback, Namer, Reclaim};
pub use self::pool::{Pool, PoolBuilder};
pub use self::sharing::{Export, Import};
#[cfg(all(feature = "_ipc", target_os = "linux"))]
pub(crate) use self::sharing::{ExportHold, ImportedChunks};
pub(crate) use self::stream::sealed::Register;
pub use self::stream::{Stream, StreamSource};
use crate::backend::{Backend, FallbackReason};
use crate::backing::Kind;
use crate::block::Block;
use crate::driver::Device;
use crate::driver::cuda::{is_forked, require_parent};
use crate::error::{Error, Result};
use crate::heap::fast_path::{self, Purpose};
use crate::heap::slow_path::{sharing as shared_memory, trim};
use crate::heap::{Executor, Heap, SharedHeap, free};
use crate::interval_map::IntervalId;
use crate::settings::Settings;
use crate::sync::{Guard, Mutex, SharedSlot};
use crate::types::{Allocation, BlockId, PoolId, Request};
use crate::units::{Address, BLOCK_ALIGN, MAX_BYTES};

/// Allocates one device's memory, in the order of the streams that use it.
///
/// Clones share the allocator. Any thread can use it, with or without a current context, and keeps
/// the context that it had. It lives as long as its clones, streams, pools, buffers and graphs. Dropping
/// the last of those waits for its streams and gives all the memory back, that of live blocks too.
///
/// In the child of a fork, frees and drops do nothing, and what needs the device is an
/// [`Error::Forked`].
///
/// [`on`](Self::on) gives typed buffers for cudarc. The rest of the methods deal in addresses:
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use cuvmm::Allocator;
///
/// let allocator = Allocator::new(0)?;
/// let stream = allocator.stream(&CudaContext::new(0)?.new_stream()?)?;
///
/// let block = allocator.allocate(1 << 30, &stream)?;
/// println!("1 GiB at {:#x}", block.address());
/// allocator.free(block)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Allocator(Arc<Shared>);

struct Shared {
    /// Unique in the process. Blocks and streams carry it.
    id: u64,
    device: Arc<Device>,
    kind: Kind,
    #[cfg(feature = "sim")]
    sim: Option<crate::driver::sim::SimDriver>,
    heap: SharedHeap,
    /// Lets a buffer skip the lock when nothing is being captured.
    open_captures: AtomicUsize,
    /// Lets it skip the lock while no pool is asleep. It is set under the heap's lock.
    may_have_sleepers: AtomicBool,
    device_wait: Mutex<()>,
    workspace_bytes: OnceLock<usize>,
    /// Lets a label skip the lock.
    has_history: AtomicBool,
    callback: SharedSlot<Callback>,
    /// A host's own way to make room, which comes before overflow too.
    reclaim: OnceLock<Reclaim>,
    namer: OnceLock<Namer>,
    is_polling_for_headroom: AtomicBool,
}

impl Shared {
    fn new(device: Arc<Device>, kind: Kind, settings: Settings) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            device: device.clone(),
            kind,
            #[cfg(feature = "sim")]
            sim: None,
            open_captures: AtomicUsize::new(0),
            may_have_sleepers: AtomicBool::new(false),
            device_wait: Mutex::new(()),
            workspace_bytes: OnceLock::new(),
            has_history: AtomicBool::new(settings.history > 0),
            callback: SharedSlot::default(),
            reclaim: OnceLock::new(),
            namer: OnceLock::new(),
            is_polling_for_headroom: AtomicBool::new(false),
            heap: SharedHeap::new(device, kind, settings),
        }
    }
}

impl Allocator {
    /// An allocator for the device with this ordinal, with the settings in `CUVMM_CONF`.
    pub fn new(device: usize) -> Result<Self> {
        Self::builder().device(device).build()
    }

    /// Starts an allocator with other settings.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Allocates `bytes` for work on `stream`, aligned to 512 bytes. The contents are undefined.
    ///
    /// Work that is already queued on `stream` may still be using the memory. Another stream must
    /// therefore wait for `stream` before it uses the block, and be
    /// [recorded](Self::record_stream).
    ///
    /// This waits for the GPU only when it would otherwise run out of memory. Zero bytes give an
    /// empty block. If `stream` is being captured, that must be by [`capture`](Self::capture).
    #[inline]
    pub fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Block> {
        self.allocate_checked(bytes, BLOCK_ALIGN, stream, PoolId::GENERAL)
    }

    /// Like [`allocate`](Self::allocate), at a multiple of `align`, which is a power of two.
    pub fn allocate_aligned(&self, bytes: usize, align: usize, stream: &Stream) -> Result<Block> {
        self.allocate_checked(bytes, self.check_alignment(align)?, stream, PoolId::GENERAL)
    }

    /// Says that `stream` uses a block of another stream, now or at any time until it is freed.
    ///
    /// The memory is then not reused, moved or unmapped before `stream` has run all that it had at
    /// the free. This makes no stream wait for another.
    pub fn record_stream(&self, block: &Block, stream: &Stream) -> Result<()> {
        if !self.owns(block) {
            return Err(Error::InvalidStream("it is not of the allocator that the block is from"));
        }
        let stream = stream.id_in(self)?;
        if !block.is_empty() {
            free::record_stream(&mut self.lock(), block.id(), stream);
        }
        Ok(())
    }

    /// Frees a block, after the work that is queued now on its stream and on those recorded for it.
    ///
    /// If none is recorded, its own stream can reuse the memory at once. The only error is
    /// [`Error::ForeignBlock`].
    pub fn free(&self, block: Block) -> Result<()> {
        if !self.owns(&block) {
            return Err(Error::ForeignBlock(block));
        }
        if !block.is_empty() && !is_forked() {
            let mut heap = self.lock();
            fast_path::free(&mut heap, block.id());
            self.end_free(heap);
        }
        Ok(())
    }

    /// Gives all the memory that it can back to the driver, and says how many bytes that was.
    ///
    /// This is for the sake of other users of the device. The allocator itself never needs it.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(0)
    }

    /// Gives memory back until at most `target` bytes are held, and says how many bytes that was.
    ///
    /// Idle memory goes first. If that is not enough, this waits for the work that may still use
    /// freed blocks. A chunk with a live block in it stays, and so does what a graph or a capture
    /// has, or a pool that is kept in place, so `target` may not be reached.
    pub fn trim_to(&self, target: usize) -> Result<usize> {
        require_parent()?;
        Ok(trim::trim(self.heap(), target)?)
    }

    /// Lets the kernels and copies of another device use all the memory, present and future.
    ///
    /// `cuCtxEnablePeerAccess` alone doesn't reach mapped chunks. Work on the peer that uses a block
    /// must have run, or have been waited for by the block's stream, before the block is freed.
    pub fn allow_peer(&self, peer: usize) -> Result<()> {
        shared_memory::allow_peer(&mut self.executor()?, peer)
    }

    /// The device's ordinal.
    pub fn device(&self) -> usize {
        self.0.device.ordinal
    }

    /// Where the memory comes from.
    pub fn backend(&self) -> Backend {
        self.0.kind.backend()
    }

    /// Why the backend is [`Backend::Fallback`], if it is.
    pub fn fallback_reason(&self) -> Option<FallbackReason> {
        match self.0.kind {
            Kind::Vmm { .. } => None,
            Kind::Fallback { reason, .. } => Some(reason),
        }
    }

    /// Recounts the allocator's tables, and describes the first thing that is wrong (feature `sim`).
    ///
    /// This is slow, and meant for tests. An error is a bug in cuvmm.
    #[cfg(feature = "sim")]
    #[doc(hidden)]
    pub fn audit(&self) -> Result<(), String> {
        crate::heap::audit::audit(&self.heap().executor())
    }

    pub(crate) fn heap(&self) -> &SharedHeap {
        &self.0.heap
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, Heap> {
        self.0.heap.lock()
    }

    /// For a destructor. In the child of a fork, it gives nothing back.
    #[inline(always)]
    pub(crate) fn lock_for_drop(&self) -> Option<Guard<'_, Heap>> {
        (!is_forked()).then(|| self.lock())
    }

    pub(crate) fn executor(&self) -> Result<Executor<'_>> {
        require_parent().map(|()| self.0.heap.executor())
    }

    /// With `None`, what the destructor would give back is leaked.
    pub(crate) fn executor_for_drop(&self) -> Option<Executor<'_>> {
        if is_forked() { None } else { self.0.heap.executor_for_drop() }
    }

    #[inline]
    pub(crate) fn owns(&self, block: &Block) -> bool {
        block.allocator == self.0.id
    }

    #[inline]
    pub(crate) fn open_device(&self) -> &Arc<Device> {
        &self.0.device
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulator(&self) -> Option<&crate::driver::sim::SimDriver> {
        self.0.sim.as_ref()
    }

    #[cfg(feature = "cli")]
    pub(crate) fn granule(&self) -> Option<usize> {
        self.0.kind.granule()
    }

    pub(crate) fn open_captures(&self) -> &AtomicUsize {
        &self.0.open_captures
    }

    pub(crate) fn workspace_bytes(&self) -> &OnceLock<usize> {
        &self.0.workspace_bytes
    }

    /// `None` for zero bytes.
    #[inline]
    pub(crate) fn request(
        &self,
        bytes: usize,
        align: usize,
        stream: &Stream,
        pool: PoolId,
    ) -> Result<Option<Request>> {
        let stream = stream.id_here(self)?;
        let total = self.0.device.total_bytes;
        if bytes > total
            && bytes > MAX_BYTES.min(total + self.lock().settings().overflow.unwrap_or(0))
        {
            // It can never fit, but is counted and reported like any other that doesn't.
            let request = Request::new(bytes, align, stream).for_part(pool.ordinary());
            let refuse = |it: &mut Executor<'_>| Err(it.out_of_memory(request));
            return self.retry_with_callback(|_| Ok(None), refuse);
        }
        Ok((bytes > 0).then(|| Request::new(bytes, align, stream)))
    }

    fn check_alignment(&self, align: usize) -> Result<usize> {
        if !align.is_power_of_two() || align > self.0.device.total_bytes {
            return Err(Error::InvalidAlignment(align));
        }
        Ok(align.max(BLOCK_ALIGN))
    }

    fn allocate_checked(
        &self,
        bytes: usize,
        align: usize,
        stream: &Stream,
        pool: PoolId,
    ) -> Result<Block> {
        let Some(request) = self.request(bytes, align, stream, pool)? else {
            return Ok(self.block(Allocation { id: IntervalId(0), address: Address(0) }, 0));
        };
        let purpose = if self.0.device.is_capturing(stream.key.raw)? {
            let capture = self.0.device.capture_id(stream.key.raw)?;
            Purpose::Captured(capture.ok_or(Error::Capture("an earlier call has broken it"))?, pool)
        } else {
            Purpose::Block(pool)
        };
        Ok(self.block(self.serve(request, purpose)?, bytes))
    }

    #[inline(always)]
    pub(crate) fn serve(&self, request: Request, purpose: Purpose) -> Result<Allocation> {
        let cached = fast_path::allocate(&mut self.lock(), request, purpose)?;
        cached.map_or_else(|| self.serve_slowly(request, purpose), Ok)
    }

    #[inline]
    pub(crate) fn block(&self, Allocation { id, address }: Allocation, len: usize) -> Block {
        Block { address, len, slot: id.0, allocator: self.0.id }
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        // The memory is the parent's, and so are the streams and the observers.
        if is_forked() {
            std::mem::forget(self.0.clone());
        }
    }
}

impl Block {
    #[inline]
    pub(crate) fn id(&self) -> BlockId {
        IntervalId(self.slot)
    }
}

impl fmt::Debug for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator")
            .field("device", &self.device())
            .field("backend", &self.backend())
            .finish_non_exhaustive()
    }
}
