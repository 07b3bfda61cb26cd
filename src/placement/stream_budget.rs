//! How streams share the free memory.
//!
//! What a busy stream takes from the idle blocks, it frees into a cache that the others can't reach.
//! If it always took the best fit, they would have to grow. So a stream with a competitor is held to
//! the rule that holds the whole allocator: past its own peak, it moves what it has before it takes
//! more.

use super::usage::StreamUsage;
use super::view::View;
use crate::size_index::Entry;
use crate::types::{BlockId, Request, SizePool, StreamId};

/// Whether the request must make do with its stream's cache, as far as that goes.
pub(crate) fn must_use_cache(view: View<'_>, request: Request) -> bool {
    let StreamUsage { live, peak, has_competitor } = view.usage.stream(request.stream);
    let cached = view.blocks.free().cached(request.pool, request.stream).bytes();
    has_competitor
        && request.pool == SizePool::GENERAL_LARGE
        && cached > 0
        && live + cached + request.len > view.policy.stream_budget(peak)
}

/// The blocks of the `others`' caches that the request needs, if its stream may have them.
pub(crate) fn other_streams_blocks(
    view: View<'_>,
    Request { pool, stream, len, .. }: Request,
    others: impl Iterator<Item = StreamId>,
) -> Vec<BlockId> {
    let free = view.blocks.free();
    let mut at_hand = free.cached(pool, stream).bytes() + free.idle(pool).bytes();
    let is_needed = |block: &Entry| {
        at_hand += block.len;
        pool == SizePool::GENERAL_LARGE && at_hand - block.len < len
    };
    let caches = others.flat_map(|other| free.cached(pool, other).at_least(0).rev());
    caches.take_while(is_needed).map(|block| block.id).collect()
}

/// Whether the stream has cached chunks that it can have for this request only once they are idle.
pub(crate) fn has_unmovable_cache(View { blocks, pools, .. }: View<'_>, request: Request) -> bool {
    pools.releasable().any(|pool| {
        !pools.can_exchange_chunks(pool.id(), request.pool.id())
            && !blocks.free().cached(pool, request.stream).is_empty()
    })
}
