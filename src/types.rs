//! The ids and plain values that the parts of the core pass to one another.

use crate::interval_map::IntervalId;
use crate::stats::SizeClass;
use crate::units::{Address, BLOCK_ALIGN, MIB, Span};

/// The largest request that a small pool serves.
pub(crate) const SMALL_REQUEST: usize = MIB;

/// Names a block, or any other range of a reservation, until it merges with the one below.
pub(crate) type BlockId = IntervalId;

/// Names a chunk from its creation to its release, wherever it moves and through a sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChunkId(pub u32);

/// Names an alias while it has addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AliasId(pub u32);

/// Names a reservation, or a fallback segment, while it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ReservationId(pub u32);

/// A stream's slot. It is used again once nothing refers to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(pub u32);

/// Names a graph from the start of its capture. It is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GraphId(pub u64);

/// Counts the times that a stream's frees have been put behind a fence. Only compared for equality.
pub(crate) type Epoch = u32;

/// Names the general pool, or a named pool while it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolId(pub u32);

impl PoolId {
    pub const GENERAL: Self = Self(0);

    #[inline]
    pub const fn ordinary(self) -> PoolPart {
        PoolPart(2 * self.0)
    }

    #[inline]
    pub fn captured(self) -> PoolPart {
        PoolPart(2 * self.0 + 1)
    }
}

/// What a pool's graphs have allocated from, or the rest of it. The two are apart because each
/// launch writes to the first again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolPart(u32);

impl PoolPart {
    pub const GENERAL: Self = PoolId::GENERAL.ordinary();

    #[inline]
    pub fn id(self) -> PoolId {
        PoolId(self.0 / 2)
    }

    #[inline]
    pub fn is_captured(self) -> bool {
        self.0 % 2 == 1
    }

    #[inline]
    pub const fn sized(self, class: SizeClass) -> SizePool {
        SizePool(8 * self.0 + class as u32)
    }

    pub fn size_pools(self) -> [SizePool; 2] {
        [SizeClass::Small, SizeClass::Large].map(|class| self.sized(class))
    }

    /// The pool of the steps of growables. Others take its free chunks, and never its addresses.
    pub fn fixed(self) -> SizePool {
        SizePool(8 * self.0 + SizePool::FIXED)
    }

    pub fn device_pools(self) -> [SizePool; 3] {
        let [small, large] = self.size_pools();
        [small, large, self.fixed()]
    }

    /// Those, and their free blocks on the host.
    pub fn all_pools(self) -> impl Iterator<Item = SizePool> {
        self.device_pools().into_iter().flat_map(|pool| [pool, pool.on_host()])
    }
}

/// The small or the large blocks of a part. They are apart so that a small block that lives long
/// doesn't keep a large chunk from moving.
///
/// The free blocks that have host memory behind them are a pool [of their own](Self::on_host), in the
/// same reservations, so that only a request that overflows finds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SizePool(u32);

impl SizePool {
    pub const GENERAL_SMALL: Self = PoolPart::GENERAL.sized(SizeClass::Small);
    pub const GENERAL_LARGE: Self = PoolPart::GENERAL.sized(SizeClass::Large);
    /// It is odd, and so of the large class.
    const FIXED: u32 = 3;
    const ON_HOST: u32 = 4;

    /// The pool of the same kind in another part.
    pub fn within(self, part: PoolPart) -> Self {
        Self(8 * part.0 + self.0 % 8)
    }

    pub fn is_fixed(self) -> bool {
        self.on_device() == self.part().fixed()
    }

    pub fn on_host(self) -> Self {
        Self(self.0 | Self::ON_HOST)
    }

    #[inline]
    pub fn on_device(self) -> Self {
        Self(self.0 & !Self::ON_HOST)
    }

    pub fn is_on_host(self) -> bool {
        self != self.on_device()
    }

    /// Whether it is one of the two that most programs use alone.
    #[inline]
    pub fn is_plain(self) -> bool {
        self <= Self::GENERAL_LARGE
    }

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub fn part(self) -> PoolPart {
        PoolPart(self.0 / 8)
    }

    #[inline]
    pub fn id(self) -> PoolId {
        self.part().id()
    }

    #[inline]
    pub fn is_named(self) -> bool {
        self.part() != PoolPart::GENERAL
    }

    #[inline]
    pub fn class(self) -> SizeClass {
        if self.0.is_multiple_of(2) { SizeClass::Small } else { SizeClass::Large }
    }
}

/// How much a pool needs its memory to be RDMA-capable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rdma {
    /// Where the driver won't have it, the pool goes on without.
    Preferred,
    /// Where the driver won't have it, that is an error.
    Required,
}

/// What the maker of a named pool asks for.
#[derive(Clone, Debug, Default)]
pub(crate) struct PoolOptions {
    pub name: String,
    pub is_exportable: bool,
    pub rdma: Option<Rdma>,
    pub is_kept: bool,
    pub limit: Option<usize>,
}

/// A request whose figures have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// What the caller asked for: not zero, and within the device's size and the overflow.
    pub bytes: usize,
    /// The block's size, once placement has rounded it.
    pub len: usize,
    /// A power of two, from [`BLOCK_ALIGN`] to the device's size.
    pub align: usize,
    pub stream: StreamId,
    pub pool: SizePool,
    pub fixed: Option<Fixed>,
}

/// The place of a request that is a step of a growable.
#[derive(Clone, Copy)]
pub(crate) struct Fixed {
    /// Any block of its reservation.
    pub near: BlockId,
    pub start: Address,
    /// What this step and the rest of the growth come to.
    pub lacking: usize,
}

impl Request {
    #[inline]
    pub fn new(bytes: usize, align: usize, stream: StreamId) -> Self {
        let pool = SizePool::GENERAL_LARGE;
        Self { bytes, len: bytes, align, stream, pool, fixed: None }.for_part(PoolPart::GENERAL)
    }

    /// For the pool of `part` that its size belongs in.
    #[inline]
    pub fn for_part(self, part: PoolPart) -> Self {
        let class = if self.bytes <= SMALL_REQUEST { SizeClass::Small } else { SizeClass::Large };
        Self { pool: if self.fixed.is_some() { part.fixed() } else { part.sized(class) }, ..self }
    }

    /// What the caller needs in all, which a refusal must speak of.
    pub fn whole_bytes(self) -> usize {
        self.fixed.map_or(self.bytes, |it| it.lacking)
    }

    /// A free block of this size has room for the request wherever it starts.
    #[inline]
    pub fn padded_len(self) -> usize {
        self.len + self.align - BLOCK_ALIGN
    }
}

/// A live block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    pub id: BlockId,
    pub address: Address,
}

/// What is counted of an active block: one that is live, or freed and still held.
#[derive(Clone, Copy)]
pub(crate) struct BlockRecord {
    pub id: BlockId,
    pub span: Span,
    pub pool: SizePool,
    pub requested: usize,
}

/// What one active block adds to the free ranges that share a chunk with an active block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct InactiveSplit {
    pub bytes: isize,
    pub ranges: isize,
}

/// Where a chunk lies in its reservation, for the addresses just below and above it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Surroundings {
    pub is_reserved: [bool; 2],
    pub is_mapped: [bool; 2],
}

/// What a chunk's bytes count towards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChunkKind {
    pub class: SizeClass,
    pub on_host: bool,
}

impl ChunkKind {
    pub fn on_device(class: SizeClass) -> Self {
        Self { class, on_host: false }
    }
}

/// A driver call that changed what the allocator holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DriverEvent {
    Reserved(usize),
    Unreserved(usize),
    Created(ChunkKind, usize),
    Released(ChunkKind, usize),
    /// Memory that went with its context.
    Lost(ChunkKind, usize),
    Mapped,
    Unmapped,
}
