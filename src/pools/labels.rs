//! What an interval is labelled with: its pool and its state.

use super::pins::ChainId;
use crate::stats::SizeClass;
use crate::streams::StreamId;
use crate::units::MIB;

/// The largest request that the small pool serves.
pub(super) const SMALL_REQUEST: usize = MIB;

/// Whose blocks they are: everyone's, or those of one of the two parts of a private pool. What its
/// graphs have allocated from is apart from the rest, because each launch writes there again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PoolId(u32);

/// Names a private pool while it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PoolNumber(pub u32);

impl PoolId {
    pub const GENERAL: Self = Self(0);

    pub fn ordinary(PoolNumber(number): PoolNumber) -> Self {
        Self(2 * number)
    }

    pub fn captured(PoolNumber(number): PoolNumber) -> Self {
        Self(2 * number + 1)
    }

    /// It is 0 for the general pools.
    #[inline]
    pub fn number(self) -> PoolNumber {
        PoolNumber(self.0 / 2)
    }

    #[inline]
    pub fn small(self) -> Pool {
        Pool(2 * self.0)
    }

    #[inline]
    pub fn large(self) -> Pool {
        Pool(2 * self.0 + 1)
    }

    pub fn both(self) -> [Pool; 2] {
        [self.small(), self.large()]
    }
}

/// Each owner's small blocks are kept apart, so that one that survives doesn't pin a large chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Pool(pub u32);

impl Pool {
    pub const LARGE: Self = Self(1);

    #[inline]
    pub fn id(self) -> PoolId {
        PoolId(self.0 / 2)
    }

    #[inline]
    pub fn is_private(self) -> bool {
        self.id() != PoolId::GENERAL
    }

    #[inline]
    pub fn is_captured(self) -> bool {
        self.id().0 % 2 == 1
    }

    #[inline]
    pub fn class(self) -> SizeClass {
        if self.0.is_multiple_of(2) { SizeClass::Small } else { SizeClass::Large }
    }

    /// The pool of the same class in another pair.
    pub fn counterpart(self, id: PoolId) -> Self {
        Self(2 * id.0 + self.0 % 2)
    }
}

/// Counts the times that a stream's frees have been put behind a fence. Only compared for equality.
pub(super) type Epoch = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A block that its owner has not freed.
    Live(StreamId),
    /// The same, with [ties](super::ties) to other streams or to graphs.
    Tied(StreamId),
    /// Freed, and out of use until all its ties have ended.
    Pending,
    /// Addresses with no memory behind them.
    Hole,
    /// Freed on this stream, whose queued work may still use it. Only that stream may reuse it.
    /// In the memory of graphs that is the work of the open capture.
    Cached(StreamId, Epoch),
    /// Free, and no work uses it.
    Idle,
    /// The old addresses of moved chunks, mapped until the work that uses them has run.
    Vacated,
    /// Part of a [claim](super::blocks::Claim).
    Claimed,
}

impl State {
    #[inline]
    pub fn is_indexed(self) -> bool {
        matches!(self, Self::Hole | Self::Cached(..) | Self::Idle)
    }

    /// With no stream, only idle blocks are free.
    pub fn is_free_for(self, stream: Option<StreamId>) -> bool {
        self == Self::Idle || matches!(self, Self::Cached(owner, _) if Some(owner) == stream)
    }

    /// Whether it is a block that nobody else can be given.
    #[inline]
    pub fn is_taken(self) -> bool {
        matches!(self, Self::Live(_) | Self::Tied(_) | Self::Pending)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub pool: Pool,
    pub state: State,
    pub chain: ChainId,
}
