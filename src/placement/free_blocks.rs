//! Placing a request in memory that is free and mapped already.

use super::plan::{SearchMode, Target};
use super::target;
use super::view::View;
use crate::size_index::Entry;
use crate::stats::SizeClass;
use crate::types::{BlockId, Request, SizePool};
use crate::units::BLOCK_ALIGN;

/// Gives a request its rounded size.
#[inline(always)]
pub(crate) fn sized(view: View<'_>, request: Request) -> Request {
    let len =
        if request.fixed.is_some() { request.bytes } else { view.policy.rounded(request.bytes) };
    Request { len, ..request }
}

/// Whether the request simply takes the start of its best fit.
#[inline(always)]
pub(crate) fn is_plain(view: View<'_>, request: Request) -> bool {
    request.align == BLOCK_ALIGN && !view.policy.limits_splitting()
}

/// A place in one free block of `pool`.
pub(crate) fn in_pool(
    view: View<'_>,
    pool: SizePool,
    request: Request,
    mode: SearchMode,
) -> Option<Target> {
    if request.fixed.is_some() {
        return None;
    }
    let (free, Request { stream, len, align, .. }) = (view.blocks.free(), request);
    let best = match mode {
        SearchMode::CacheFirst => free.best_cached_fit(pool, stream, len),
        _ => free.best_fit(pool, stream, len),
    };
    // The best fit may not meet the alignment, or be one that must not be split.
    let place = |fit: Entry| Some((fit, fit.span().first_aligned(len, align)?));
    let padded = || free.best_fit(pool, stream, request.padded_len());
    let (fit, mut span) = place(best?.entry).or_else(|| place(padded()?.entry))?;
    if is_oversize(view, fit.id) {
        let may_take_whole = view.policy.may_take_whole(request.padded_len(), fit.len);
        span.end = may_take_whole.then_some(fit.span().end)?;
    }
    Some(Target { near: fit.id, span, missing: 0 })
}

/// The same, with the places that the fast path overlooks.
pub(crate) fn in_free_blocks(view: View<'_>, request: Request, mode: SearchMode) -> Option<Target> {
    let small = request.pool.part().sized(SizeClass::Small);
    let in_one_block = in_pool(view, request.pool, request, mode)
        // A large block pins nothing in the small pool, so it may borrow there.
        .or_else(|| in_pool(view, small, request, SearchMode::Usual));
    if in_one_block.is_some() || mode == SearchMode::CacheFirst {
        return in_one_block;
    }
    // Neighbours that differ in their fences have not merged, and may serve together.
    let across_blocks = target::find(view.blocks, request, SearchMode::Usual);
    across_blocks.filter(|it| it.missing == 0 && !is_oversize(view, it.near))
}

/// Whether a free block must not be split, so that its segment can be given back. That is no use
/// once the segment has been split, or in a named pool.
pub(super) fn is_oversize(View { blocks, policy, .. }: View<'_>, id: BlockId) -> bool {
    policy.is_too_large_to_split(blocks.span(id).len())
        && blocks.fills_reservation(id)
        && !blocks.pool(id).is_named()
}
