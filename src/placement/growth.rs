//! The plan for a request that no free block serves.

use super::fill::{Filler, PlanLimits};
use super::free_blocks::is_oversize;
use super::plan::{Conditions, Plan, SearchMode, Target};
use super::view::View;
use super::{movable, policy, target};
use crate::stats::SizeClass;
use crate::types::{BlockId, PoolPart, Request};
use crate::units::BLOCK_ALIGN;

/// Whether the request fits under the limits beside what is live.
pub(crate) fn can_ever_fit(view: View<'_>, Request { pool, len, .. }: Request) -> bool {
    let named = view.pools.get(pool.id());
    view.usage.live() + len <= view.policy.capacity()
        && named.is_none_or(|it| it.options.limit.is_none_or(|limit| it.live + len <= limit))
}

/// `None` if there is not enough memory.
pub(crate) fn plan_growth(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
) -> Option<Plan> {
    match view.policy.granule() {
        Some(granule) => with_chunks(view, request, conditions, granule),
        None => idle_segment(view, request).or_else(|| new_segment(view, request, conditions)),
    }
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

fn with_chunks(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    granule: usize,
) -> Option<Plan> {
    let Some(target) = target::find(view.blocks, request, conditions.mode) else {
        let least = request.len + request.align.saturating_sub(granule);
        let preferred = view.policy.reservation_len(least, conditions.reserved);
        return Some(Plan::Reserve { preferred, least, granule });
    };
    let limits = limits(view, request, conditions, granule);
    let find_chunks = || movable::find(view, request, target, conditions, granule);
    let holes = target::holes(view.blocks, target.near, target.span);
    Filler::new(target, limits, conditions.held, find_chunks).fill(&holes).map(Plan::Map)
}

fn limits(view: View<'_>, request: Request, conditions: Conditions, granule: usize) -> PlanLimits {
    let (Conditions { mode, held, ceiling, .. }, Request { pool, len, .. }) = (conditions, request);
    let (policy, in_use) = (view.policy, view.in_use() + len);
    // Slack spares a job moves that repeat. Each new graph would need them all the same.
    let has_slack = !pool.part().is_captured() && mode != SearchMode::CacheFirst;
    let usual = match pool.class() {
        SizeClass::Small => 1,
        SizeClass::Large => policy.chunk_len(view.usage.peaks(), len, in_use, ceiling),
    };
    let named = view.pools.get(pool.id());
    let chunk_len = named.map_or(usual, |it| policy::named_chunk_len(usual, len, &it.options));
    PlanLimits {
        granule,
        chunk_len: chunk_len.next_multiple_of(granule),
        tolerance: policy::size_tolerance(pool.class()),
        budget: if has_slack {
            view.budget(in_use, ceiling)
        } else {
            held.min(policy.short_of(ceiling))
        },
        ceiling,
        allowance: view.pools.allowance(pool.id()),
        may_move: policy.may_move(),
        // A chunk that was enlarged for the sake of exports would stick out too far.
        may_overshoot: mode != SearchMode::LastResort && chunk_len <= usual,
    }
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
