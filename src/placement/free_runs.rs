//! The free memory of one pool as one stream sees it, and the chunks in that.

use std::iter::successors;

use super::plan::{FreeChunk, Target};
use super::view::View;
use crate::tables::State;
use crate::types::{BlockId, SizePool, StreamId};
use crate::units::{Address, Span};

/// Runs are sought around the largest free blocks of each index: this many, and one more for each
/// granule that is wanted. A bound keeps the search from growing with the heap, and a shortage
/// releases the rest once they are idle.
const MOST_BLOCKS: usize = 256;

/// Free blocks side by side, all of which one stream may use.
#[derive(Clone, Copy)]
pub(super) struct FreeRun {
    pub lowest: BlockId,
    pub highest: BlockId,
    pub span: Span,
}

/// Lowest first.
pub(super) struct FreeRuns(pub Vec<FreeRun>);

impl FreeRuns {
    /// With no stream, only idle blocks are free.
    pub fn find(view: View<'_>, pool: SizePool, stream: Option<StreamId>, wanted: usize) -> Self {
        Self::around(view, pool, stream, wanted, [0, 0])
    }

    /// Only those that may hold a whole chunk. `has_fences` is for the stream.
    pub fn with_chunks(
        view: View<'_>,
        pool: SizePool,
        stream: Option<StreamId>,
        wanted: usize,
        has_fences: bool,
    ) -> Self {
        // Blocks that differ in their fences don't merge, so a chunk may be in many small ones. One of
        // those is then a cached one.
        let is_in_pieces = has_fences || !view.blocks.free().idle(pool).is_empty();
        let granule = view.policy.granule().unwrap_or(0);
        Self::around(view, pool, stream, wanted, [if is_in_pieces { 0 } else { granule }, granule])
    }

    /// `least` is for the cached blocks to start from, and for the idle ones.
    fn around(
        view: View<'_>,
        pool: SizePool,
        stream: Option<StreamId>,
        wanted: usize,
        least: [usize; 2],
    ) -> Self {
        let (blocks, granule) = (view.blocks, view.policy.granule().unwrap_or(usize::MAX));
        let cache = stream.map(|stream| blocks.free().cached(pool, stream).at_least(least[0]));
        let both = cache.into_iter().chain([blocks.free().idle(pool).at_least(least[1])]);
        let mut largest =
            Vec::from_iter(both.flat_map(|it| it.rev().take(MOST_BLOCKS + wanted / granule)));
        largest.sort_unstable_by_key(|block| block.start);

        let mut runs: Vec<FreeRun> = Vec::with_capacity(largest.len());
        for block in largest {
            if runs.last().is_none_or(|last| last.span.end <= block.start) {
                let run = blocks.run_around(block.id, usize::MAX, |it| it.is_free_for(stream));
                runs.push(FreeRun { lowest: run.lowest, highest: run.highest, span: run.span });
            }
        }
        Self(runs)
    }

    pub fn at(&self, address: Address) -> Option<FreeRun> {
        let run = self.0.get(self.0.partition_point(|run| run.span.end <= address))?;
        Some(*run).filter(|run| run.span.start <= address)
    }
}

impl FreeRun {
    pub fn piece(self, span: Span) -> Target {
        Target { near: self.lowest, span, missing: 0 }
    }

    /// Those that lie wholly inside it, lowest first.
    pub fn chunks(self, view: View<'_>) -> impl Iterator<Item = FreeChunk> {
        let next = move |it: &FreeChunk| {
            (it.span.end < self.span.end).then(|| self.chunk_at(view, it.span.end))
        };
        successors(Some(self.chunk_at(view, self.span.start)), next)
            .filter(move |chunk| self.span.contains(chunk.span))
    }

    /// The chunk that the run starts inside and leaves, with the bytes that it has there.
    pub fn tail(self, view: View<'_>) -> Option<(Span, usize)> {
        let chunk = self.chunk_at(view, self.span.start).span;
        (chunk.start < self.span.start && chunk.end <= self.span.end)
            .then(|| (chunk, chunk.end - self.span.start))
    }

    /// The chunk that the run enters and ends inside, with the bytes that it has there.
    pub fn head(self, view: View<'_>) -> Option<(Span, usize)> {
        let chunk = self.chunk_at(view, self.span.end - 1).span;
        (self.span.start <= chunk.start && self.span.end < chunk.end)
            .then(|| (chunk, self.span.end - chunk.start))
    }

    fn chunk_at(self, View { blocks, chunks, .. }: View<'_>, address: Address) -> FreeChunk {
        let id = chunks.at(blocks.tag(self.lowest).reservation, address);
        FreeChunk { id, span: chunks[id].span, near: self.lowest }
    }
}

/// Whether no work at all may use the chunk.
pub(super) fn is_idle(View { blocks, .. }: View<'_>, chunk: FreeChunk) -> bool {
    blocks.covering(chunk.near, chunk.span).all(|id| blocks.state(id) == State::Idle)
}
