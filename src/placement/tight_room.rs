//! Trading driver calls for memory, once a job's waste has taken a quarter of the room that it had.
//!
//! Each block that ends inside a free chunk can strand the rest of that. So from then on, free chunks
//! that are too large for the room are given up, and smaller ones take their place.

use super::free_runs::{FreeRuns, chunks_in};
use super::plan::{Conditions, FreeChunk};
use super::view::View;
use crate::size_index::Entry;
use crate::types::{Request, SizePool};

/// The size at which one chunk for each free run fits in the room. `None` if there is plenty.
pub(crate) fn tight_chunk_len(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
) -> Option<usize> {
    let peak = view.peak_with(request.len);
    let room = conditions.ceiling.saturating_sub(peak);
    let is_tight =
        view.usage.peaks().held > peak + room / 4 && view.policy.settings().chunk_size.is_none();
    let granule = view.policy.granule().filter(|_| is_tight)?;
    let FreeRuns(runs) = FreeRuns::find(view, SizePool::GENERAL_LARGE, Some(request.stream), room);
    let count = runs.iter().filter(|run| run.span.len() >= granule / 2).count();
    Some((room / count.max(1) / granule).max(1) * granule)
}

/// Whether the request would end inside a chunk that is better given up.
#[inline(always)]
pub(crate) fn splits_oversize_chunk(view: View<'_>, fit: Entry, len: usize) -> bool {
    #[cold]
    fn check(View { blocks, chunks, .. }: View<'_>, fit: Entry, len: usize, most: usize) -> bool {
        let chunk = chunks[chunks.at(blocks.tag(fit.id).reservation, fit.start + (len - 1))].span;
        is_oversize(chunk.len(), most) && fit.span().contains(chunk) && fit.start + len < chunk.end
    }
    view.usage.tight_chunk_len().is_some_and(|most| check(view, fit, len, most))
}

/// The free chunks to give up. Those in the stream's cache are among them if it `is_idle`.
pub(crate) fn oversize_chunks(view: View<'_>, request: Request, is_idle: bool) -> Vec<FreeChunk> {
    let Some(most) = view.usage.tight_chunk_len() else { return Vec::new() };
    let FreeRuns(runs) =
        FreeRuns::find(view, request.pool, is_idle.then_some(request.stream), request.len);
    let chunks = runs.into_iter().flat_map(|run| chunks_in(view, run));
    chunks.filter(|chunk| is_oversize(chunk.span.len(), most)).collect()
}

fn is_oversize(len: usize, most: usize) -> bool {
    len > 2 * most
}
