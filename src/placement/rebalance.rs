//! Choosing what is to be behind the addresses of active blocks, granule by granule.

use std::collections::BTreeSet;

use super::view::View;
use crate::driver::ChunkFlags;
use crate::types::{BlockId, ChunkId, PoolPart, ReservationId, SizePool};
use crate::units::Span;

/// Whole granules of one chunk that have active blocks, and belong on the same side.
#[derive(Clone, Copy)]
pub(crate) struct UsedPart {
    pub span: Span,
    /// Whether all its active blocks are cold.
    pub is_cold: bool,
}

pub(crate) struct UsedChunk {
    pub id: ChunkId,
    pub span: Span,
    pub pool: SizePool,
    /// Those that it has on the device.
    pub flags: Option<ChunkFlags>,
    /// Lowest first. There is at least one.
    pub parts: Vec<UsedPart>,
}

impl UsedChunk {
    pub fn used_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.span.len()).sum()
    }

    pub fn cold_bytes(&self) -> usize {
        self.parts.iter().filter(|part| part.is_cold).map(|part| part.span.len()).sum()
    }
}

/// Whether its chunks may be replaced, as far as the pools' terms go.
pub(crate) fn may_replace(View { pools, .. }: View<'_>, part: PoolPart) -> bool {
    pools.can_release(part) && !pools.is_isolated(part.id())
}

/// The chunks of a reservation that have active blocks, lowest first. `cold` has blocks at their chunks'
/// own addresses.
pub(crate) fn used_chunks(
    View { blocks, chunks, .. }: View<'_>,
    reservation: ReservationId,
    granule: usize,
    cold: &BTreeSet<BlockId>,
) -> Vec<UsedChunk> {
    let mut parts: Vec<UsedPart> = Vec::new();
    let lowest = blocks.reservation(reservation).lowest;
    let (all, pool) = (blocks.from(lowest), blocks.pool(lowest).on_device());
    for id in all.filter(|&id| blocks.state(id).is_active() && !blocks.tag(id).is_alias) {
        let mut new =
            UsedPart { span: blocks.span(id).rounded_out(granule), is_cold: cold.contains(&id) };
        // A granule that two blocks share is cold only if both are.
        if let Some(last) = parts.last_mut().filter(|last| new.span.start < last.span.end) {
            if new.is_cold {
                new.span.start = last.span.end;
            } else {
                last.span.end = new.span.start;
            }
        }
        parts.pop_if(|last| last.span.len() == 0);
        match parts.last_mut() {
            Some(last) if (last.span.end, last.is_cold) == (new.span.start, new.is_cold) => {
                last.span.end = new.span.end;
            }
            _ if new.span.len() > 0 => parts.push(new),
            _ => {}
        }
    }

    let mut used: Vec<UsedChunk> = Vec::new();
    for part in parts {
        for id in chunks.under(part.span) {
            let inside = chunks[id].span.overlap(part.span).map(|span| UsedPart { span, ..part });
            match used.last_mut() {
                Some(last) if last.id == id => last.parts.extend(inside),
                _ => used.push(UsedChunk {
                    id,
                    span: chunks[id].span,
                    pool,
                    flags: chunks[id].flags_on_device(),
                    parts: Vec::from_iter(inside),
                }),
            }
        }
    }
    used
}
