//! The free memory of one pool as one stream sees it, and the chunks in that.

use std::iter::successors;

use super::plan::{FreeChunk, Target};
use super::view::View;
use crate::tables::{BlockTag, Run, State};
use crate::types::{SizePool, StreamId};
use crate::units::{Address, Span};

/// Runs are sought around the largest free blocks of each index: this many, and one more for each
/// granule that is wanted. A bound keeps the search from growing with the heap, and a shortage
/// releases the rest once they are idle.
const MOST_BLOCKS: usize = 256;

/// Each is free blocks side by side, all of which one stream may use. Lowest first.
pub(super) struct FreeRuns(pub Vec<Run>);

/// The free end of a chunk that is partly used.
#[derive(Clone, Copy)]
pub(super) struct Edge {
    pub chunk: FreeChunk,
    pub len: usize,
}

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

        let mut runs: Vec<Run> = Vec::with_capacity(largest.len());
        for block in largest {
            if runs.last().is_none_or(|last| last.span.end <= block.start) {
                let joins = |it: BlockTag| it.pool == pool && it.state.is_free_for(stream);
                runs.push(blocks.run_around(block.id, usize::MAX, joins));
            }
        }
        Self(runs)
    }

    /// `others` are of another pool.
    pub fn add(&mut self, others: Self) {
        self.0.extend(others.0);
        self.0.sort_unstable_by_key(|run| run.span);
    }

    pub fn at(&self, address: Address) -> Option<Run> {
        let run = self.0.get(self.0.partition_point(|run| run.span.end <= address))?;
        Some(*run).filter(|run| run.span.start <= address)
    }

    /// `None` unless all of it is free.
    pub fn piece(&self, span: Span) -> Option<Target> {
        let run = self.at(span.start).filter(|run| span.end <= run.span.end)?;
        Some(Target { near: run.lowest, span, missing: 0 })
    }
}

/// The chunks that lie wholly inside a run, lowest first.
pub(super) fn chunks_in(view: View<'_>, run: Run) -> impl Iterator<Item = FreeChunk> {
    let next = move |it: &FreeChunk| {
        (it.span.end < run.span.end).then(|| chunk_at(view, run, it.span.end))
    };
    successors(Some(chunk_at(view, run, run.span.start)), next)
        .filter(move |chunk| run.span.contains(chunk.span))
}

/// In the chunk that the run starts inside and leaves.
pub(super) fn tail(view: View<'_>, run @ Run { span, .. }: Run) -> Option<Edge> {
    let chunk = chunk_at(view, run, span.start);
    (chunk.span.start < span.start && chunk.span.end <= span.end)
        .then(|| Edge { chunk, len: chunk.span.end - span.start })
}

/// In the chunk that the run enters and ends inside.
pub(super) fn head(view: View<'_>, run @ Run { span, .. }: Run) -> Option<Edge> {
    let chunk = chunk_at(view, run, span.end - 1);
    (span.start <= chunk.span.start && span.end < chunk.span.end)
        .then(|| Edge { chunk, len: span.end - chunk.span.start })
}

/// Whether no work at all may use the chunk.
pub(super) fn is_idle(View { blocks, .. }: View<'_>, chunk: FreeChunk) -> bool {
    blocks.covering(chunk.near, chunk.span).all(|id| blocks.state(id) == State::Idle)
}

fn chunk_at(View { blocks, chunks, .. }: View<'_>, run: Run, address: Address) -> FreeChunk {
    let id = chunks.at(blocks.tag(run.lowest).reservation, address);
    FreeChunk { id, span: chunks[id].span, near: run.lowest }
}
