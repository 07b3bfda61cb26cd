//! How streams share the free memory.
//!
//! What a busy stream takes from the idle blocks, it frees into a cache that the others can't reach.
//! If it always took the best fit, they would have to grow. So a stream with a competitor is held to
//! the rule that holds the whole allocator: past its own peak, it gathers what it has before it takes
//! more.

use super::movable::MOST_POOLS;
use super::usage::{Peaks, StreamUsage};
use super::view::View;
use crate::size_index::Entry;
use crate::stats::SizeClass;
use crate::types::{BlockId, Request, SizePool, StreamId};
use crate::units::Span;

/// Whether the request must make do with its stream's cache, as far as that goes.
pub(crate) fn must_use_cache(view: View<'_>, request: Request) -> bool {
    let StreamUsage { live, peak, has_competitor } = view.usage.stream(request.stream);
    let cached = view.blocks.free().cached(request.pool, request.stream).bytes();
    has_competitor
        && request.pool == SizePool::GENERAL_LARGE
        && cached > 0
        && live + cached + request.len > view.policy.stream_budget(peak)
}

/// What the request needs of the `others`' caches, if its stream may have them. Each part comes with
/// its block.
pub(crate) fn in_other_caches(
    view: View<'_>,
    Request { pool, len, .. }: Request,
    others: &[StreamId],
) -> Vec<(BlockId, Span)> {
    let free = view.blocks.free();
    let mut at_hand = 0;
    if pool != SizePool::GENERAL_LARGE {
        return Vec::new();
    }
    if let Some(fit) = others.iter().filter_map(|&it| free.cached(pool, it).best_fit(len)).min() {
        return vec![(fit.id, Span::at(fit.start, len))];
    }
    let is_needed = |block: &Entry| {
        at_hand += block.len;
        at_hand - block.len < len
    };
    let caches = others.iter().flat_map(|&other| free.cached(pool, other).at_least(0).rev());
    caches.take_while(is_needed).map(|block| (block.id, block.span())).collect()
}

/// Whether the job holds over 5% more than its budget, so that caches are better passed on early than
/// kept whole.
pub(crate) fn is_wasting(view: View<'_>) -> bool {
    let Peaks { live, held } = view.usage.peaks();
    held > live + live / 20 + view.slack()
}

/// Whether the stream has cached chunks that it can have for this request only once they are idle.
pub(crate) fn has_unmovable_cache(View { blocks, pools, .. }: View<'_>, request: Request) -> bool {
    pools.releasable().take(MOST_POOLS).any(|pool| {
        // A step takes no chunk that is larger than itself.
        let may_be_too_large =
            request.fixed.is_some() && pool == pool.part().sized(SizeClass::Large);
        (may_be_too_large || !pools.can_exchange_chunks(pool.id(), request.pool.id()))
            && !blocks.free().cached(pool, request.stream).is_empty()
    })
}
