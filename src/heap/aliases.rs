//! Blocks that are reached through an alias.
//!
//! Such a block lies in pieces at its chunks' own addresses, and those are lent to it while it is
//! active. To the history and to snapshots, the bytes have moved to the alias for that time.

use super::memory::Memory;
use crate::snapshot::Action;
use crate::tables::{BlockInfo, Claim, Slot, State};
use crate::types::{AliasId, BlockId, Request};
use crate::units::Span;

/// Makes a live block of `span`, whose bytes are the claimed pieces. The caller counts it.
pub(super) fn occupy(
    memory: &mut Memory,
    alias: AliasId,
    span: Span,
    pieces: Vec<Claim>,
    request: Request,
) -> BlockInfo {
    let lend = |claim| {
        let piece = memory.blocks.commit(claim, State::Lent);
        count_piece(memory, piece, true);
        piece
    };
    let pieces = pieces.into_iter().map(lend).collect();
    memory.aliases.occupy(alias, pieces);
    let id = memory.blocks.allocate_in_alias(memory.aliases[alias].lowest, span, request);
    note_lending(memory, span, true);
    memory.blocks.info(id)
}

/// The block has become reusable, and its pieces get this state.
pub(super) fn vacate(memory: &mut Memory, block: BlockInfo, state: State) {
    let id = memory.aliases.at(block.span.start);
    let is_awake = !memory.pools.is_asleep(block.tag.pool.id());
    if is_awake {
        note_lending(memory, block.span, false);
    }
    memory.blocks.free_in_alias(memory.aliases[id].lowest, memory.aliases[id].span);
    // Every block of an alias has the last byte of its first chunk. So whoever uses it next comes
    // after the work of this stream, and no earlier stream need be remembered.
    let stream = if let State::Cached(stream, _) = state { Some(stream) } else { None };
    for piece in memory.aliases.vacate(id, stream).into_iter().rev() {
        if is_awake {
            count_piece(memory, piece, false);
        }
        memory.make_free(piece, state);
    }
}

/// Tells the history that a block's bytes go to its alias, or come back.
pub(super) fn note_lending(memory: &mut Memory, block: Span, is_lent: bool) {
    let Memory { blocks, aliases, recorder, .. } = memory;
    if recorder.history.is_on() {
        let pieces = aliases[aliases.at(block.start)].pieces.iter().map(|&id| blocks.span(id));
        let (pieces, block) = (&Vec::from_iter(pieces)[..], &[block][..]);
        let (from, to) = if is_lent { (pieces, block) } else { (block, pieces) };
        from.iter().for_each(|&span| recorder.history.note_range(Action::Unmap, span, [false; 2]));
        to.iter().for_each(|&span| recorder.history.note_range(Action::Map, span, [false; 2]));
    }
}

/// The chunks behind `span`, which is part of the block, at the addresses that it has them.
pub(super) fn chunks_under(memory: &Memory, block: BlockId, span: Span) -> Vec<Slot> {
    let Memory { blocks, chunks, aliases, .. } = memory;
    if blocks.tag(block).is_alias {
        let slots = aliases[aliases.at(span.start)].slots.iter().copied();
        slots.filter(|slot| slot.span.overlap(span).is_some()).collect()
    } else {
        chunks.under(span).map(|chunk| Slot { span: chunks[chunk].span, chunk }).collect()
    }
}

fn count_piece(memory: &mut Memory, id: BlockId, is_active: bool) {
    let (span, tag) = (memory.blocks.span(id), memory.blocks.tag(id));
    memory.count_in_chunks(span, tag, memory.blocks.is_free_beside(id), is_active);
}
