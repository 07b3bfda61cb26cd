//! Choosing the chunks to give back, for a trim, a sleep or a shortage.

use super::free_runs::is_idle;
use super::plan::FreeChunk;
use super::view::View;
use crate::types::{BlockId, Fixed, PoolId, Request, ReservationId, SizePool, StreamId};
use crate::units::Span;

/// Idle chunks of `pools` that come to `excess` bytes, or all of them.
pub(crate) fn plan_trim(
    View { blocks, chunks, .. }: View<'_>,
    pools: &[SizePool],
    mut excess: usize,
) -> Vec<FreeChunk> {
    let idle = pools.iter().flat_map(|&pool| blocks.free().idle(pool).at_least(chunks.smallest()));
    let mut idle = Vec::from_iter(idle);
    // The largest free blocks are the most useful to keep.
    idle.sort_unstable();
    let free = idle.into_iter().flat_map(|block| {
        chunks.within(block.span()).map(move |id| FreeChunk {
            id,
            span: chunks[id].span,
            near: block.id,
        })
    });
    let is_needed = |chunk: &FreeChunk| {
        let was_over = excess > 0;
        excess = excess.saturating_sub(chunk.span.len());
        was_over
    };
    free.take_while(is_needed).collect()
}

/// The pools whose idle memory a growth gives back, above the threshold for that.
///
/// Chunks that are given back change the layout, which can strand more than they held. So the pool that
/// is growing keeps its own, as does one with no more free than the slack, and the general large pool
/// until nearly all has been freed.
pub(crate) fn pools_with_garbage(view: View<'_>, request: Request) -> Vec<SizePool> {
    let has_garbage = |&pool: &SizePool| {
        let bytes = view.free_bytes(pool, request.stream);
        let is_in_use =
            pool == request.pool || pool == SizePool::GENERAL_LARGE && !view.usage.has_shrunk();
        view.policy.granule().is_none() || !is_in_use && bytes > view.slack()
    };
    view.pools.releasable().filter(has_garbage).collect()
}

/// Of a reservation's chunks, lowest first: those whose contents matter, and the rest.
pub(crate) fn split_by_use(
    View { blocks, chunks, .. }: View<'_>,
    reservation: ReservationId,
) -> [Vec<FreeChunk>; 2] {
    let (whole, [mut used, mut unused]) =
        (blocks.reservation(reservation), [Vec::new(), Vec::new()]);
    let mut near = whole.lowest;
    for id in chunks.within(whole.span) {
        let span = chunks[id].span;
        let has_block = blocks
            .covering(near, span)
            .inspect(|&it| near = it)
            .any(|it| blocks.state(it).is_active());
        let list = if has_block || chunks[id].has_graph_output { &mut used } else { &mut unused };
        list.push(FreeChunk { id, span, near });
    }
    [used, unused]
}

/// The parts of the idle blocks, and of these streams' caches, that lie in chunks with no active
/// block. Each comes with its block.
pub(crate) fn in_unused_chunks(
    View { blocks, chunks, pools, .. }: View<'_>,
    streams: &[StreamId],
) -> Vec<(BlockId, Span)> {
    let free = blocks.free();
    let indexes =
        |pool| streams.iter().map(move |&it| free.cached(pool, it)).chain([free.idle(pool)]);
    let awake = pools.stream_ordered().filter(|pool| !pools.is_asleep(pool.id()));
    let parts = awake.flat_map(indexes).flat_map(|index| index.at_least(0)).filter_map(|block| {
        let unused = chunks.under(block.span()).map(|id| chunks[id]);
        let mut spans = unused.filter(|it| it.inactive_split_bytes() == 0).map(|it| it.span);
        let first = spans.next()?;
        let all = Span { end: spans.last().unwrap_or(first).end, ..first };
        Some((block.id, all.overlap(block.span())?))
    });
    parts.collect()
}

/// Whether a chunk that could be released waits for one of these streams.
pub(crate) fn has_cached_chunks(view: View<'_>, streams: &[StreamId]) -> bool {
    in_unused_chunks(view, streams)
        .iter()
        .any(|&(id, _)| view.pools.can_release(view.blocks.pool(id).part()))
}

/// A pool that is kept in place, and whose own trim would give back this many bytes of the device.
pub(crate) fn kept_pool_with(view: View<'_>, bytes: usize) -> Option<PoolId> {
    let pools = view.pools.stream_ordered().map(SizePool::id);
    let mut kept =
        pools.filter(|&it| view.pools.is_kept(it.ordinary()) && !view.pools.is_asleep(it));
    kept.find(|pool| {
        let idle = plan_trim(view, &pool.ordinary().device_pools(), bytes);
        idle.iter().map(|chunk| chunk.span.len()).sum::<usize>() >= bytes
    })
}

/// The idle chunks of the host at a step's addresses.
pub(crate) fn idle_on_host_at(view: View<'_>, request: Request) -> Vec<FreeChunk> {
    let Some(Fixed { near, start, .. }) = request.fixed else { return Vec::new() };
    let on_host =
        view.chunks.within(Span::at(start, request.len)).filter(|&id| view.chunks[id].is_on_host());
    let chunks = on_host.map(|id| FreeChunk { id, span: view.chunks[id].span, near });
    chunks.filter(|&chunk| is_idle(view, chunk)).collect()
}
