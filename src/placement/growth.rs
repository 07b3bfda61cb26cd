//! The plan for a request that no free block serves.

use super::aliases::{Gathered, has_aliases};
use super::fill::{Filler, PlanLimits};
use super::free_blocks::is_oversize;
use super::plan::{AliasPlan, Conditions, FillPlan, MapPlan, Plan, SearchMode, Target};
use super::view::View;
use super::{movable, policy, target};
use crate::stats::SizeClass;
use crate::types::{BlockId, PoolPart, Request, SizePool};
use crate::units::{BLOCK_ALIGN, Span};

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
    let target = find_target(view, request, conditions, granule);
    let limits = limits(view, request, conditions, granule);
    let missing = target.map_or(request.len, |it| it.missing).next_multiple_of(granule);
    let is_affordable = conditions.held + missing <= limits.budget && missing <= limits.allowance;
    if !is_affordable && has_aliases(view, request.pool) {
        let gathered = Gathered::find(view, request, conditions);
        let created = created_for(gathered.shortfall(), request, limits, conditions.held);
        if created < missing
            && let Some(plan) = with_alias(view, request, conditions, limits, gathered, created)
        {
            return Some(plan);
        }
    }
    let Some(target) = target else {
        let least = request.len + request.align.saturating_sub(granule);
        return Some(reserve(view, conditions, least, granule, false));
    };
    let fill = Some(fill(view, request, conditions, limits, target)?);
    Some(Plan::Map(MapPlan { fill, alias: None, pieces: vec![target] }))
}

/// A block of whole granules that starts on one shares none, and needs a chunk less. The gap below it
/// is paid for from the slack.
fn find_target(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    granule: usize,
) -> Option<Target> {
    let best = target::find(view.blocks, request, conditions.mode)?;
    let peak = view.usage.peaks().live.max(view.in_use() + request.len);
    let is_roomy = conditions.held + best.missing <= peak + view.slack() / 2;
    if !is_roomy
        || !request.len.is_multiple_of(granule)
        || best.span.rounded_out(granule) == best.span
    {
        return Some(best);
    }
    let aligned = Request { align: request.align.max(granule), ..request };
    let aligned = target::find(view.blocks, aligned, conditions.mode);
    aligned.filter(|it| it.missing <= best.missing.next_multiple_of(granule)).or(Some(best))
}

/// The bytes of new chunks for an alias that lacks `shortfall`. A job that grows a little at a time
/// would otherwise get only the smallest chunks.
fn created_for(shortfall: usize, request: Request, limits: PlanLimits, held: usize) -> usize {
    let least = shortfall.next_multiple_of(limits.granule);
    let usual = (limits.chunk_len / 2).min(request.len) / limits.granule * limits.granule;
    let room = limits.ceiling.saturating_sub(held).min(limits.allowance);
    if shortfall > 0 && usual <= room / 2 { least.max(usual) } else { least }
}

fn with_alias(
    view @ View { blocks, .. }: View<'_>,
    request: Request,
    conditions: Conditions,
    limits: PlanLimits,
    gathered: Gathered,
    created: usize,
) -> Option<Plan> {
    let (free, granule, offset) = (blocks.free(), limits.granule, gathered.offset);
    let mut filled = None;
    if created > 0 {
        // Room above the target keeps its chunks in order.
        let Some(hole) = free.holes(request.pool).best_fit(created) else {
            return Some(reserve(view, conditions, created, granule, false));
        };
        let target =
            Target { near: hole.id, span: Span::at(hole.start, created), missing: created };
        filled = Some(fill(view, request, conditions, limits, target)?);
    }
    let mut new = Vec::from_iter(filled.iter().flat_map(|it| &it.maps).map(|&(span, _)| span));
    new.sort_unstable();
    let (chunks, pieces) =
        gathered.finish(request.len, filled.as_ref().map(|it| (it.target, &new[..])))?;
    if let Some((fill, last)) = filled.as_mut().zip(new.last()) {
        let used = pieces.iter().filter(|it| it.missing > 0).map(|it| it.span.end).max()?;
        fill.spare =
            Vec::from_iter((used < last.end).then_some(Span { start: used, end: last.end }));
    }

    if let [piece] = pieces[..]
        && piece.span.start.align_up(request.align) == piece.span.start
    {
        return Some(Plan::Map(MapPlan { fill: filled, alias: None, pieces }));
    }
    // Every block of an alias has the last byte of its first chunk.
    if offset + request.len < chunks[0].len() {
        return None;
    }
    let len = chunks.iter().map(|chunk| chunk.len()).sum::<usize>();
    let padded = len + request.align.saturating_sub(granule);
    let Some(hole) = free.alias_holes(request.pool).best_fit(padded) else {
        return Some(reserve(view, conditions, padded, granule, true));
    };
    let span = Span::at(hole.start.align_up(request.align), len);
    let (place, block) =
        (Target { near: hole.id, span, missing: len }, Span::at(span.start + offset, request.len));
    Some(Plan::Map(MapPlan {
        fill: filled,
        alias: Some(AliasPlan { place, chunks, block }),
        pieces,
    }))
}

fn fill(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    limits: PlanLimits,
    target: Target,
) -> Option<FillPlan> {
    let enough =
        2 * (target.missing + if limits.may_overshoot { limits.chunk_len } else { limits.granule });
    let find_chunks = || movable::find(view, request, target, conditions, enough);
    let holes = target::holes(view.blocks, target.near, target.span);
    Filler::new(target, limits, conditions.held, find_chunks).fill(&holes)
}

fn reserve(
    view: View<'_>,
    conditions: Conditions,
    least: usize,
    granule: usize,
    is_alias: bool,
) -> Plan {
    let preferred = view.policy.reservation_len(least, conditions.reserved);
    Plan::Reserve { preferred, least, granule, is_alias }
}

fn limits(view: View<'_>, request: Request, conditions: Conditions, granule: usize) -> PlanLimits {
    let (Conditions { mode, held, ceiling, .. }, Request { pool, len, .. }) = (conditions, request);
    let (policy, in_use) = (view.policy, view.in_use() + len);
    let usual = match pool.class() {
        SizeClass::Small => 1,
        SizeClass::Large => policy.chunk_len(view.usage.peaks().live.max(in_use), ceiling),
    };
    let usual = usual.min(view.usage.tight_chunk_len().unwrap_or(usize::MAX));
    let named = view.pools.get(pool.id());
    let chunk_len = named.map_or(usual, |it| policy::named_chunk_len(usual, len, &it.options));
    let budget = match mode {
        SearchMode::LastResort => ceiling,
        // Slack spares a job calls that repeat. Each new graph would need them all the same.
        _ if pool.part().is_captured() || mode == SearchMode::CacheFirst => held,
        // Taking a large chunk for a few small blocks would break that chunk's aliases.
        _ if pool == SizePool::GENERAL_SMALL => {
            view.budget(view.usage.peaks().live.max(in_use) + view.slack() / 2, ceiling)
        }
        _ => view.budget(in_use, ceiling),
    };
    PlanLimits {
        granule,
        chunk_len: chunk_len.next_multiple_of(granule),
        tolerance: policy::size_tolerance(pool.class()),
        budget: budget.min(policy.short_of(ceiling)),
        ceiling,
        allowance: view.pools.allowance(pool.id()),
        may_move: policy.may_move(),
        // A chunk that was enlarged for the sake of exports would stick out too far.
        may_overshoot: policy.settings().chunk_size.is_some()
            && mode != SearchMode::LastResort
            && chunk_len <= usual,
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
