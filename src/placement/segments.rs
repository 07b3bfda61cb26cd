//! Growth on the fallback, which is by whole segments.

use super::free_blocks::is_oversize;
use super::plan::{Conditions, Plan, SearchMode, Target};
use super::view::View;
use super::{policy, target};
use crate::types::{BlockId, PoolPart, Request};
use crate::units::BLOCK_ALIGN;

/// `None` if there is not enough memory.
pub(super) fn plan(view: View<'_>, request: Request, conditions: Conditions) -> Option<Plan> {
    idle_segment(view, request).or_else(|| new_segment(view, request, conditions))
}

/// The request's place in a fallback segment that is new to its pool. `None` if the segment's start
/// is so far from aligned that it doesn't fit.
pub(crate) fn plan_in_new_segment(
    view: View<'_>,
    segment: BlockId,
    request: Request,
) -> Option<Target> {
    let mut target = target::within(view.blocks, segment, request)?;
    if is_oversize(view, segment) {
        target.span.end = view.blocks.span(segment).end;
    }
    Some(target)
}

/// A named pool keeps all of a segment that it takes, so that must not be far too large.
fn idle_segment(View { blocks, pools, .. }: View<'_>, request: Request) -> Option<Plan> {
    let pool = Some(request.pool).filter(|pool| pool.is_named())?;
    let most = pools.allowance(pool.id()).min(2 * policy::segment_len(request.padded_len()));
    let idle = blocks.free().idle(PoolPart::GENERAL.sized(pool.class())).at_least(request.len);
    let mut segments =
        idle.take_while(|it| it.len <= most).filter(|it| blocks.fills_reservation(it.id));
    segments.find_map(|it| target::within(blocks, it.id, request)).map(Plan::TakeSegment)
}

fn new_segment(view: View<'_>, request: Request, conditions: Conditions) -> Option<Plan> {
    // The second try is for a segment whose start is not aligned.
    let padding = if conditions.is_second_try { BLOCK_ALIGN } else { 0 };
    let least = (request.padded_len() + padding).max(2 * BLOCK_ALIGN);
    let room = conditions.ceiling.saturating_sub(conditions.held);
    let room = room.min(view.pools.allowance(request.pool.id()));
    let usual = (conditions.mode == SearchMode::Usual).then(|| policy::segment_len(least));
    usual.into_iter().chain([least]).find(|&len| len <= room).map(Plan::AllocateSegment)
}
