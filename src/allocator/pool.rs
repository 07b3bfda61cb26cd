//! Memory that is kept apart from the rest.

use std::fmt;
use std::sync::Arc;

use super::{Allocator, Registration, Stream};
use crate::backing::HostStore;
use crate::block::Block;
use crate::driver::cuda::require_parent;
use crate::error::{Error, Result};
use crate::heap::slow_path::{pools, trim};
use crate::observer::Observer;
use crate::stats::PoolStats;
use crate::sync::Mutex;
use crate::types::{PoolId, PoolOptions, Rdma};
use crate::units::BLOCK_ALIGN;

const LONGEST_NAME: usize = 256;

/// Blocks with chunks of their own, which can [sleep](Self::sleep) or be
/// [exported](Allocator::export). [`Allocator::pool`] makes one, and each [`Graph`](crate::Graph)
/// has one.
///
/// Its blocks follow the same rules for streams as any others, and [`Allocator::free`] frees them.
/// Clones share the pool. When the last has gone, and its graphs too, its live blocks stay valid
/// and its free memory goes to the others. If it ends asleep, its blocks can only be freed.
///
/// ```no_run
/// let allocator = cuvmm::Allocator::new(0)?;
/// let weights = allocator.pool("weights").limit(24 << 30).build()?;
/// let block = weights.allocate(20 << 30, &allocator.default_stream())?;
///
/// // SAFETY: no other thread uses the pool.
/// unsafe { weights.sleep(cuvmm::Contents::Save) }?;
/// assert_eq!(weights.stats().reserved_bytes.current, 0);
/// weights.wake()?;
/// # Ok::<(), cuvmm::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Owner>);

pub(super) struct Owner {
    /// Locked for the whole of a sleep or a waking. It is dropped outside the allocator's lock,
    /// because unpinning is slow and waits for the device.
    pub store: Mutex<Option<HostStore>>,
    pub allocator: Allocator,
    pub id: PoolId,
    pub name: String,
}

/// The options of a [`Pool`] to be.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    allocator: Allocator,
    options: PoolOptions,
}

impl Allocator {
    /// Starts a pool. The name, of 1 to 256 bytes, is for errors and snapshots.
    pub fn pool(&self, name: &str) -> PoolBuilder {
        let options = PoolOptions { name: name.into(), ..PoolOptions::default() };
        PoolBuilder { allocator: self.clone(), options }
    }
}

impl PoolBuilder {
    /// Lets its blocks be [exported](Allocator::export), and registered with NCCL.
    pub fn exportable(mut self, is_exportable: bool) -> Self {
        self.options.is_exportable = is_exportable;
        self
    }

    /// Lets a network card reach its memory through GPUDirect RDMA.
    pub fn rdma(mut self, need: Rdma) -> Self {
        self.options.rdma = Some(need);
        self
    }

    /// Keeps its chunks where they are, free ones too, even when others run short. Only its own
    /// [`trim`](Pool::trim) and [`sleep`](Pool::sleep) then unmap any.
    pub fn keep_in_place(mut self, is_kept: bool) -> Self {
        self.options.is_kept = is_kept;
        self
    }

    /// The most physical memory that it may hold, in bytes. The allocator's limit holds too.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.options.limit = Some(bytes);
        self
    }

    /// Makes the pool, which holds no memory yet.
    pub fn build(self) -> Result<Pool> {
        let (Self { allocator, options }, store) = (self, Mutex::default());
        if !(1..=LONGEST_NAME).contains(&options.name.len()) {
            let problem = format!("needs a name of 1 to {LONGEST_NAME} bytes");
            return Err(Error::pool(&String::from_iter(options.name.chars().take(20)), problem));
        }
        let name = options.name.clone();
        require_parent()?;
        let flags = pools::flags_for(&options, allocator.0.kind, allocator.open_device())?;
        let id = pools::open(&mut allocator.lock(), options, flags);
        Ok(Pool(Arc::new(Owner { store, allocator, id, name })))
    }
}

impl Pool {
    /// [`Allocator::allocate`], from this pool. A capture that `stream` is in must be
    /// [into this pool](Self::capture).
    pub fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Block> {
        self.allocate_aligned(bytes, BLOCK_ALIGN, stream)
    }

    /// [`Allocator::allocate_aligned`], from this pool.
    pub fn allocate_aligned(&self, bytes: usize, align: usize, stream: &Stream) -> Result<Block> {
        let allocator = self.allocator();
        allocator.allocate_checked(bytes, allocator.check_alignment(align)?, stream, self.id())
    }

    /// Gives back the pool's free chunks, even if it is kept in place, and says how many bytes that
    /// was. It waits for the work that may still use freed blocks. What graphs have stays.
    pub fn trim(&self) -> Result<usize> {
        require_parent()?;
        Ok(trim::trim_pool(self.allocator().heap(), self.id())?)
    }

    /// Its counters. Reading them calls no driver.
    pub fn stats(&self) -> PoolStats {
        self.allocator().lock().recorder().pool_stats(self.id())
    }

    /// [`Allocator::observe`], for this pool's memory alone. The result keeps the pool alive.
    pub fn observe(&self, observer: impl Observer) -> Registration {
        self.allocator().register_observer(Box::new(observer), Some(self.clone()))
    }

    /// Whether its new chunks are RDMA-capable. Under [`Rdma::Preferred`] that may end at any
    /// growth or waking.
    pub fn is_rdma_capable(&self) -> bool {
        self.allocator().lock().pools().flags(self.id()).rdma
    }

    /// The name that it was given, or `graph` if a capture made it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The allocator that it is part of.
    pub fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }

    pub(crate) fn id(&self) -> PoolId {
        self.0.id
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(mut executor) = self.allocator.executor_for_drop() {
            pools::close(&mut executor, self.id);
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").field("name", &self.name()).finish_non_exhaustive()
    }
}
