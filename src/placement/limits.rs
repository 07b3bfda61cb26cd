//! What the policy allows one request: the size of its chunks, and how far it may grow.

use super::fill::PlanLimits;
use super::plan::{Conditions, SearchMode};
use super::policy;
use super::view::View;
use crate::stats::SizeClass;
use crate::types::{Request, SizePool};

pub(super) fn limits(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
    granule: usize,
) -> PlanLimits {
    let (Conditions { mode, held, ceiling, .. }, Request { pool, len, .. }) = (conditions, request);
    let (policy, peak) = (view.policy, view.peak_with(len));
    let usual = match pool.class() {
        SizeClass::Small => 1,
        SizeClass::Large => policy.chunk_len(peak, ceiling),
    };
    let usual = usual.min(view.usage.tight_chunk_len().unwrap_or(usize::MAX));
    let named = view.pools.get(pool.id());
    let chunk_len = named.map_or(usual, |it| policy::named_chunk_len(usual, len, &it.options));
    let chunk_len = if pool.is_fixed() { len } else { chunk_len };
    let budget = match mode {
        SearchMode::LastResort | SearchMode::Overflow => ceiling,
        // Slack spares a job calls that repeat. Each new graph would need them all the same.
        _ if pool.part().is_captured() || mode == SearchMode::CacheFirst => held,
        // Taking a large chunk for a few small blocks would break that chunk's aliases.
        _ if pool == SizePool::GENERAL_SMALL => view.budget(peak + view.slack() / 2, ceiling),
        _ => view.budget(peak, ceiling),
    };
    PlanLimits {
        granule,
        chunk_len: chunk_len.next_multiple_of(granule),
        tolerance: policy::size_tolerance(pool.class()),
        budget: budget.min(policy.short_of(ceiling)),
        ceiling,
        host_room: conditions.host_room,
        allowance: view.pools.allowance(pool.id()),
        may_move: policy.may_move(),
        // A chunk that was enlarged for the sake of exports would stick out too far.
        may_overshoot: policy.settings().chunk_size.is_some()
            && matches!(mode, SearchMode::Usual | SearchMode::CacheFirst)
            && chunk_len <= usual
            && !pool.is_fixed(),
    }
}
