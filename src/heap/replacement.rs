//! The tables' side of giving a chunk's active blocks other chunks, at the same addresses.

use std::collections::BTreeSet;

use super::aliases;
use super::memory::Memory;
use super::state::Heap;
use crate::backing::{MappedChunk, OwnedChunk};
use crate::placement::{self, UsedChunk};
use crate::tables::{Claim, Physical, Slot, State};
use crate::types::{BlockId, ChunkId, InactiveSplit, PoolId};
use crate::units::Span;

/// Says whether a live block belongs on the host.
pub(crate) fn mark_cold(heap: &mut Heap, id: BlockId, is_cold: bool) {
    let cold = &mut heap.memory.cold;
    _ = if is_cold { cold.insert(id) } else { cold.remove(&id) };
}

/// The chunks with active blocks that may be replaced.
pub(super) fn replaceable(heap: &Heap, is_observed: impl Fn(PoolId) -> bool) -> Vec<UsedChunk> {
    let memory @ Memory { blocks, aliases, .. } = &heap.memory;
    let Some(granule) = memory.policy.granule() else { return Vec::new() };
    let at_home = |&id: &BlockId| match blocks.tag(id).is_alias {
        true => aliases[aliases.at(blocks.span(id).start)].pieces.clone(),
        false => vec![id],
    };
    let cold = memory.cold.iter().filter(|_| memory.policy.overflow() > 0);
    let (cold, exported) = (cold.flat_map(at_home).collect(), exported(heap));
    let chosen = blocks.reservations().filter(|&it| {
        let part = memory.pool_of(it).part();
        placement::may_replace(memory.view(), part) && !is_observed(part.id())
    });
    let used = chosen.flat_map(|it| placement::used_chunks(memory.view(), it, granule, &cold));
    used.filter(|chunk| !exported.contains(&chunk.id)).collect()
}

/// The chunks that another process may have mapped.
fn exported(Heap { memory, holds, .. }: &Heap) -> BTreeSet<ChunkId> {
    let under = |(id, _)| aliases::chunks_under(memory, id, memory.blocks.span(id));
    holds.exported().flat_map(under).map(|slot| slot.chunk).collect()
}

/// A chunk whose unused granules are out of everyone else's reach, until it is committed or undone.
#[must_use]
pub(super) struct Replacement {
    id: ChunkId,
    pub old: MappedChunk,
    unused: Vec<(Span, Claim)>,
    exports_so_far: u64,
}

impl Replacement {
    /// `None` if other threads have since freed the whole chunk, taken more of it, or exported it.
    pub fn claim(
        heap: &mut Heap,
        &UsedChunk { id, span, pool, ref parts, .. }: &UsedChunk,
    ) -> Option<Self> {
        if heap.memory.chunks.within(span).next() != Some(id) || exported(heap).contains(&id) {
            return None;
        }
        let (near, memory) = (heap.memory.near(id), &mut heap.memory);
        let Physical::Chunk(handle, flags) = memory.chunks[id].physical else { return None };
        let starts = [span.start].into_iter().chain(parts.iter().map(|it| it.span.end));
        let gaps = starts.zip(parts.iter().map(|it| it.span.start).chain([span.end]));
        let gaps =
            Vec::from_iter(gaps.filter_map(|(start, end)| Span { start, end }.overlap(span)));
        let mut in_gaps = gaps.iter().flat_map(|&gap| memory.blocks.covering(near, gap));
        if !in_gaps.all(|it| memory.blocks.state(it).is_free()) {
            return None;
        }
        drop(in_gaps);
        let unused = gaps.into_iter().map(|gap| (gap, memory.blocks.claim(near, gap))).collect();
        let old = mapped(memory, id, OwnedChunk { handle, span, flags, class: pool.class() });
        heap.are_fences_paused = true;
        Some(Self { id, old, unused, exports_so_far: heap.holds.exports_so_far() })
    }

    pub fn undo(self, heap: &mut Heap) -> MappedChunk {
        heap.are_fences_paused = false;
        self.unused.into_iter().for_each(|(_, claim)| heap.memory.blocks.undo(claim));
        self.old
    }

    /// The old chunk is mapped nowhere. Gives the chunks to release, those to map, and whether the second
    /// are the new ones. They are not if an export has begun since the claim: it may have the old chunk.
    pub fn commit_unless_exported(
        self,
        heap: &mut Heap,
        new: Vec<OwnedChunk>,
    ) -> (Vec<OwnedChunk>, Vec<MappedChunk>, bool) {
        if heap.holds.exports_so_far() != self.exports_so_far {
            return (new, vec![self.undo(heap)], false);
        }
        heap.are_fences_paused = false;
        (vec![self.old.chunk], self.commit(&mut heap.memory, &new), true)
    }

    fn commit(self, memory: &mut Memory, new: &[OwnedChunk]) -> Vec<MappedChunk> {
        let (old, near) = (memory.chunks[self.id], memory.near(self.id));
        let pool = memory.pool_of(old.reservation);
        let mut in_use = Vec::from_iter(memory.aliases.of_chunk(self.id));
        in_use.retain(|&(alias, _)| !memory.aliases[alias].pieces.is_empty());
        let mut emptied = memory.aliases.remove_chunk(self.id);
        emptied.retain(|&alias| memory.aliases[alias].pieces.is_empty());
        emptied.into_iter().for_each(|alias| memory.remove_alias(alias));
        memory.count_split(pool, census(memory, near, old.span).1, -1);
        memory.chunks.set_active(self.id, 0);
        memory.chunks.remove(self.id);

        let add = |chunk @ OwnedChunk { handle, span, flags, .. }| {
            let id = memory.chunks.insert(old.reservation, span, Physical::Chunk(handle, flags));
            let (active, split) = census(memory, near, span);
            memory.chunks.set_active(id, active);
            memory.count_split(pool, split, 1);
            for &(alias, slot) in &in_use {
                let span = Span::at(slot.start + (span.start - old.span.start), span.len());
                memory.aliases.add_slot(alias, Slot { span, chunk: id });
            }
            mapped(memory, id, chunk)
        };
        let new = Vec::from_iter(new.iter().copied().map(add));

        // To the statistics and the history, the unused granules are chunks that are released.
        let insert = |&(span, _): &_| memory.chunks.insert(old.reservation, span, old.physical);
        let unused = Vec::from_iter(self.unused.iter().map(insert));
        for (id, (_, claim)) in unused.into_iter().zip(self.unused) {
            memory.count_chunk(id, false);
            memory.chunks.remove(id);
            memory.blocks.commit(claim, State::Hole);
        }
        memory.refile(near, old.span);
        new
    }
}

fn mapped(memory: &Memory, id: ChunkId, chunk: OwnedChunk) -> MappedChunk {
    let in_aliases = memory.aliases.of_chunk(id).map(|(_, span)| span);
    MappedChunk { chunk, places: in_aliases.chain([chunk.span]).collect() }
}

/// For a chunk at `span`: the bytes of the active blocks that start or end in it, and what they split off.
fn census(Memory { blocks, .. }: &Memory, near: BlockId, span: Span) -> (usize, InactiveSplit) {
    let all = Vec::from_iter(blocks.covering(near, span));
    let is_active = |id: &BlockId| blocks.state(*id).is_active();
    let counted = all.iter().filter(|id| is_active(id)).map(|&id| blocks.span(id));
    let counted = counted.filter(|it| span.start <= it.start || it.end <= span.end);
    let active = counted.filter_map(|it| it.overlap(span)).map(Span::len).sum();
    if active == 0 {
        return (0, InactiveSplit::default());
    }
    let runs = all.chunk_by(|low, high| is_active(low) == is_active(high));
    let ranges = runs.filter(|run| !is_active(&run[0])).count() as isize;
    (active, InactiveSplit { bytes: (span.len() - active) as isize, ranges })
}
