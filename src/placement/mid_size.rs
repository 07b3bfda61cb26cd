//! Keeping mid-size blocks that live long from pinning large chunks.
//!
//! One that is put just above a larger block is left alone in its chunk when that is freed. In the
//! small pool it pins next to nothing, and costs more driver calls. So it goes there only in a job
//! whose mid-size blocks are few and seldom freed.

use super::usage::is_mid_size;
use super::view::View;
use crate::stats::SizeClass;
use crate::tables::State;
use crate::types::{PoolPart, Request, SizePool};

/// Gives a request its rounded size, and its pool.
#[inline(always)]
pub(crate) fn sized(view: View<'_>, request: Request) -> Request {
    let request = Request { len: view.policy.rounded(request.bytes), ..request };
    if view.usage.has_mid_size_survivors() && is_mid_size(request.len) && is_exposed(view, request)
    {
        return Request { pool: PoolPart::GENERAL.sized(SizeClass::Small), ..request };
    }
    request
}

/// Whether the request would go on top of a much larger block, with no memory above it.
#[cold]
fn is_exposed(View { blocks, policy, .. }: View<'_>, request: Request) -> bool {
    let Request { pool, stream, len, .. } = request;
    let is_on_top = |id| {
        blocks
            .above(id)
            .is_none_or(|above| matches!(blocks.state(above), State::Hole | State::Stale))
            && blocks.below(id).is_some_and(|below| blocks.span(below).len() >= 2 * len)
    };
    policy.granule().is_some()
        && pool == SizePool::GENERAL_LARGE
        && blocks.free().best_fit(pool, stream, len).is_none_or(|fit| is_on_top(fit.entry.id))
}
