//! The plan for a request that the device can't hold: all that the device has, and the host for the rest.

use super::aliases::{self, Gathered, has_aliases};
use super::growth::{in_place, with_alias};
use super::limits::limits;
use super::plan::{Conditions, MapPlan, Plan, SearchMode};
use super::stream_budget::has_unmovable_cache;
use super::view::View;
use super::{free_blocks, movable, target};
use crate::driver::ChunkFlags;
use crate::types::{PoolId, Request};

/// Other processes and network cards rely on what an isolated pool's chunks can do.
pub(crate) fn may_overflow(view: View<'_>, pool: PoolId) -> bool {
    view.policy.overflow() > 0 && !view.pools.is_isolated(pool)
}

/// Whether a plan can use all the free chunks in the stream's cache while the stream is busy.
pub(crate) fn can_use_whole_cache(view: View<'_>, request: Request) -> bool {
    view.policy.may_move()
        && !request.pool.part().is_captured()
        && !has_unmovable_cache(view, request)
}

/// `None` if the host's share is past the cap.
pub(crate) fn plan_overflow(
    view: View<'_>,
    request: Request,
    conditions: Conditions,
) -> Option<Plan> {
    let granule = view.policy.granule()?;
    let limits = limits(view, request, conditions, granule);
    let room = conditions.ceiling.saturating_sub(conditions.held) / granule * granule;
    let elsewhere = room + movable::bytes(view, request, conditions);
    let mut gathered =
        has_aliases(view, request.pool).then(|| Gathered::find(view, request, conditions));
    let lacking = gathered.as_ref().map_or(request.len, Gathered::shortfall);

    if lacking > elsewhere {
        let on_host = Request { pool: request.pool.on_host(), ..request };
        let own = gathered.as_ref().map_or(0, |it| request.len - it.left());
        let has_only_scraps = own + elsewhere < granule;
        if has_only_scraps
            && let Some(target) =
                free_blocks::in_pool(view, on_host.pool, request, SearchMode::Usual)
        {
            return Some(Plan::Map(MapPlan { fill: None, alias: None, pieces: vec![target] }));
        }
        if let Some(gathered) = &mut gathered {
            let most = (request.len - own - elsewhere).next_multiple_of(granule);
            if let Some(fit) = aliases::in_alias_with_host(view, request, most) {
                return Some(Plan::InAlias(fit));
            }
            if has_only_scraps {
                let conditions = Conditions { flags: ChunkFlags::HOST, ..conditions };
                *gathered = Gathered::find(view, on_host, conditions);
            } else {
                gathered.add_from_host(view, on_host, elsewhere, granule);
            }
        }
    }
    let through_alias = gathered.and_then(|gathered| {
        let created = gathered.shortfall().next_multiple_of(granule);
        with_alias(view, request, conditions, limits, gathered, created)
    });
    let target = || target::find(view.blocks, request, conditions.mode);
    through_alias.or_else(|| in_place(view, request, conditions, limits, target()))
}
