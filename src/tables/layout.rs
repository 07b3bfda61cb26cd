//! The state of every reserved address, for reading. It is a part of the block map.

use std::iter::successors;

use super::free_index::Row;
use crate::interval_map::IntervalMap;
use crate::types::{BlockId, BlockRecord, Epoch, ReservationId, SizePool, StreamId};
use crate::units::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A block that its owner has not freed.
    Live(StreamId),
    /// The same, when other streams, a graph or an export use it too.
    LiveWithHolds(StreamId),
    /// Freed, and out of use until its last hold has gone.
    Pending,
    /// Addresses with no memory behind them.
    Hole,
    /// Freed on this stream, whose queued work may still use it. Only that stream may reuse it.
    /// In the memory of graphs that is the work of the open capture.
    Cached(StreamId, Epoch),
    /// Free, and no work uses it.
    Idle,
    /// The old addresses of moved chunks, mapped until the work that uses them has run.
    Stale,
    /// Part of an active block that is reached through an alias.
    Lent,
    /// The addresses of an alias, but for those of its block.
    Aliased,
    /// Addresses with no memory, which stand for a whole growable. It is open until that is freed.
    Anchor { is_open: bool },
    /// Part of a claim.
    Claimed { has_memory: bool },
}

impl State {
    /// With no stream, only idle blocks are free.
    pub fn is_free_for(self, stream: Option<StreamId>) -> bool {
        self == Self::Idle || matches!(self, Self::Cached(owner, _) if Some(owner) == stream)
    }

    pub fn is_free(self) -> bool {
        matches!(self, Self::Idle | Self::Cached(..))
    }

    /// Whether it is a block that is live or pending, or part of one.
    #[inline]
    pub fn is_active(self) -> bool {
        matches!(self, Self::Live(_) | Self::LiveWithHolds(_) | Self::Pending | Self::Lent)
    }

    /// Whether blocks could lie there as it is.
    pub fn has_memory(self) -> bool {
        !matches!(
            self,
            Self::Hole
                | Self::Stale
                | Self::Aliased
                | Self::Anchor { .. }
                | Self::Claimed { has_memory: false }
        )
    }

    /// The stream of a live block.
    pub fn owner(self) -> Option<StreamId> {
        if let Self::Live(owner) | Self::LiveWithHolds(owner) = self { Some(owner) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockTag {
    /// Only a free block's says that it is on the host.
    pub pool: SizePool,
    pub state: State,
    pub reservation: ReservationId,
    /// Whether the reservation is for aliases, and so has no chunks of its own.
    pub is_alias: bool,
}

impl BlockTag {
    #[inline(always)]
    pub(super) fn row(self) -> Option<Row> {
        match self.state {
            State::Hole => Some(if self.is_alias { Row::ALIAS_HOLES } else { Row::HOLES }),
            State::Idle => Some(Row::IDLE),
            State::Cached(stream, _) => Some(Row::cache(stream)),
            _ => None,
        }
    }
}

/// An active block as it is now.
#[derive(Clone, Copy)]
pub(crate) struct BlockInfo {
    pub id: BlockId,
    pub span: Span,
    pub tag: BlockTag,
    pub requested: usize,
    /// For the addresses just below and above it.
    pub is_free_beside: [bool; 2],
}

impl BlockInfo {
    #[inline(always)]
    pub fn record(self) -> BlockRecord {
        BlockRecord { id: self.id, span: self.span, pool: self.tag.pool, requested: self.requested }
    }
}

/// Neighbouring blocks.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub lowest: BlockId,
    pub highest: BlockId,
    pub span: Span,
}

/// The blocks without their indexes. It is two flat arrays, and so quick to copy.
#[derive(Clone, Default)]
pub(crate) struct Layout {
    pub(super) map: IntervalMap<BlockTag>,
    /// By id, for the active blocks.
    pub(super) requested: Vec<usize>,
}

impl Layout {
    #[inline]
    pub fn span(&self, id: BlockId) -> Span {
        self.map.span(id)
    }

    #[inline]
    pub fn tag(&self, id: BlockId) -> BlockTag {
        self.map.value(id)
    }

    #[inline]
    pub fn state(&self, id: BlockId) -> State {
        self.tag(id).state
    }

    #[inline]
    pub fn pool(&self, id: BlockId) -> SizePool {
        self.tag(id).pool
    }

    /// What was asked for an active block.
    #[inline]
    pub fn requested(&self, id: BlockId) -> usize {
        self.requested[id.0 as usize]
    }

    pub fn below(&self, id: BlockId) -> Option<BlockId> {
        self.map.below(id)
    }

    pub fn above(&self, id: BlockId) -> Option<BlockId> {
        self.map.above(id)
    }

    pub fn fills_reservation(&self, id: BlockId) -> bool {
        self.map.is_whole_chain(id)
    }

    #[inline(always)]
    pub fn info(&self, id: BlockId) -> BlockInfo {
        let (span, tag, requested) = (self.span(id), self.tag(id), self.requested(id));
        BlockInfo { id, span, tag, requested, is_free_beside: self.is_free_beside(id) }
    }

    /// The blocks of a reservation, from `lowest` up.
    pub fn from(&self, lowest: BlockId) -> impl Iterator<Item = BlockId> {
        successors(Some(lowest), |&id| self.above(id))
    }

    /// The blocks that overlap `span`, lowest first.
    pub fn covering(&self, mut near: BlockId, span: Span) -> impl Iterator<Item = BlockId> {
        while let Some(below) = self.below(near)
            && span.start < self.span(near).start
        {
            near = below;
        }
        self.from(near)
            .skip_while(move |&id| self.span(id).end <= span.start)
            .take_while(move |&id| self.span(id).start < span.end)
    }

    /// The block with the neighbours whose tag `joins`, until `reach` bytes lie on each side.
    pub fn run_around(&self, id: BlockId, reach: usize, joins: impl Fn(BlockTag) -> bool) -> Run {
        let joined = |id: Option<BlockId>| id.filter(|&id| joins(self.tag(id)));
        let (middle, mut lowest, mut highest) = (self.span(id), id, id);
        while middle.start - self.span(lowest).start < reach
            && let Some(below) = joined(self.below(lowest))
        {
            lowest = below;
        }
        while self.span(highest).end - middle.end < reach
            && let Some(above) = joined(self.above(highest))
        {
            highest = above;
        }
        Run { lowest, highest, span: Span { end: self.span(highest).end, ..self.span(lowest) } }
    }

    #[inline(always)]
    pub fn is_free_beside(&self, id: BlockId) -> [bool; 2] {
        let is_free = |it: Option<(_, &BlockTag)>| it.is_some_and(|(_, it)| !it.state.is_active());
        let [below, above] = self.map.beside(id);
        [is_free(below), is_free(above)]
    }
}
