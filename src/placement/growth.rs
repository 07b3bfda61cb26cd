//! The plan for a request that no free block serves.

use super::aliases::{Gathered, has_aliases};
use super::fill::{Filler, PlanLimits};
use super::limits::limits;
use super::plan::{AliasPlan, Conditions, FillPlan, MapPlan, Plan, SearchMode, Target};
use super::view::View;
use super::{movable, segments, target};
use crate::types::Request;
use crate::units::Span;

/// Whether the request fits under the limits beside what is live.
pub(crate) fn can_ever_fit(view: View<'_>, request: Request) -> bool {
    let (pool, len) = (request.pool, request.len.max(request.whole_bytes()));
    let named = view.pools.get(pool.id());
    let overflow = if view.pools.is_isolated(pool.id()) { 0 } else { view.policy.overflow() };
    // The live bytes may be on the host, whatever the cap is now.
    let live = view.usage.live().saturating_sub(view.chunks.host_bytes());
    live + len <= view.policy.capacity() + overflow
        && named.is_none_or(|it| it.options.limit.is_none_or(|limit| it.live + len <= limit))
}

/// Whether a step's addresses have nothing that keeps it out.
pub(crate) fn is_clear(view: View<'_>, request: Request) -> bool {
    target::find(view.blocks, request, SearchMode::Usual).is_some()
}

/// `None` if there is not enough memory.
pub(crate) fn plan_growth(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
) -> Option<Plan> {
    match view.policy.granule() {
        Some(granule) => with_chunks(view, request, conditions, granule),
        None => segments::plan(view, request, conditions),
    }
}

fn with_chunks(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    granule: usize,
) -> Option<Plan> {
    let target = find_target(view, request, conditions, granule);
    // No reservation is made for what only the host could hold.
    if request.len > view.policy.capacity() {
        return None;
    }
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
    in_place(view, request, conditions, limits, target)
}

/// With no `target`, addresses come first.
pub(super) fn in_place(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    limits @ PlanLimits { granule, .. }: PlanLimits,
    target: Option<Target>,
) -> Option<Plan> {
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
    let peak = view.peak_with(request.len);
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

pub(super) fn with_alias(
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
    let find_chunks =
        || movable::find(view, request, Some(target.span), target.missing, conditions, enough);
    let mut holes = target::holes(view.blocks, target.near, target.span);
    if request.fixed.is_some() {
        // No chunk may stick out of a step.
        holes = holes.into_iter().filter_map(|hole| hole.overlap(target.span)).collect();
    }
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
