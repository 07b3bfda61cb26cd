//! What placement is told, and what it answers.

use std::collections::BTreeSet;

use crate::driver::ChunkFlags;
use crate::types::{AliasId, BlockId, ChunkId};
use crate::units::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SearchMode {
    Usual,
    /// Leaves the idle blocks alone, unless the stream's own cache has too little to move.
    CacheFirst,
    /// Searches everywhere, and asks for as little as will do.
    LastResort,
    /// Takes all that the device has, and the rest from the host.
    Overflow,
}

/// What the driver and the streams say at the moment of a miss.
#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    pub mode: SearchMode,
    /// The physical bytes that are held.
    pub held: usize,
    /// The most that may be held now.
    pub ceiling: usize,
    /// What new chunks may take of the host's memory.
    pub host_room: usize,
    /// The bytes of reserved addresses.
    pub reserved: usize,
    /// Those of new chunks.
    pub flags: ChunkFlags,
    /// Whether the request's stream has finished all its work.
    pub is_stream_idle: bool,
    /// Whether anything waits behind a fence on that stream.
    pub has_fences: bool,
    /// Whether the driver has given addresses for this request already.
    pub is_second_try: bool,
}

/// Addresses for a request, made of holes and of free blocks that its stream may use.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    /// Any block of its reservation.
    pub near: BlockId,
    pub span: Span,
    /// The bytes of holes in it.
    pub missing: usize,
}

/// A chunk with no active block in it.
#[derive(Clone, Copy)]
pub(crate) struct FreeChunk {
    pub id: ChunkId,
    pub span: Span,
    /// Any block of its reservation.
    pub near: BlockId,
}

/// Puts memory behind the holes of a target.
pub(crate) struct FillPlan {
    pub target: Target,
    /// These go first, to make room.
    pub released: Vec<FreeChunk>,
    /// Where each chunk goes, and which one moves there. With `None`, one is created.
    pub maps: Vec<(Span, Option<FreeChunk>)>,
    /// Those of the new chunks that are on the host.
    pub on_host: BTreeSet<Span>,
    /// Whether queued work on the request's stream may still use the chunks that move.
    pub moves_busy_chunks: bool,
    /// What the chunks add beyond the target.
    pub spare: Vec<Span>,
}

impl FillPlan {
    /// Those of the new chunk at `span`, in a pool that has `own`.
    pub fn flags_at(&self, span: Span, own: ChunkFlags) -> ChunkFlags {
        if self.on_host.contains(&span) { ChunkFlags::HOST } else { own }
    }
}

/// A place for a request in an alias that exists.
pub(crate) struct AliasFit {
    pub id: AliasId,
    pub span: Span,
    /// Where its bytes are, in order.
    pub pieces: Vec<Target>,
}

/// A new alias, with a place for the request in it.
pub(crate) struct AliasPlan {
    /// All its addresses, in a hole that is for aliases.
    pub place: Target,
    /// Its chunks, by the addresses of their own.
    pub chunks: Vec<Span>,
    pub block: Span,
}

impl AliasPlan {
    /// Each chunk's addresses in the alias, and its own.
    pub fn slots(&self) -> impl Iterator<Item = (Span, Span)> {
        self.chunks.iter().scan(self.place.span.start, |start, &home| {
            Some((Span::at(std::mem::replace(start, *start + home.len()), home.len()), home))
        })
    }
}

pub(crate) struct MapPlan {
    pub fill: Option<FillPlan>,
    pub alias: Option<AliasPlan>,
    /// Where the block's bytes will be, in order. With no alias, that is the fill's target.
    pub pieces: Vec<Target>,
}

/// What to do for a request that no free block serves.
pub(crate) enum Plan {
    /// Reserve `preferred` bytes of addresses, or as few as `least`, and plan again.
    Reserve {
        preferred: usize,
        least: usize,
        granule: usize,
        is_alias: bool,
    },
    Map(MapPlan),
    InAlias(AliasFit),
    /// On the fallback, allocate a segment of this many bytes.
    AllocateSegment(usize),
    /// On the fallback, hand an idle segment of the general pool to the request's pool.
    TakeSegment(Target),
}

impl Plan {
    pub fn creates_memory(&self) -> bool {
        match self {
            Self::Map(plan) => {
                plan.fill.iter().flat_map(|it| &it.maps).any(|(_, moved)| moved.is_none())
            }
            Self::AllocateSegment(_) => true,
            Self::Reserve { .. } | Self::InAlias(_) | Self::TakeSegment(_) => false,
        }
    }
}
