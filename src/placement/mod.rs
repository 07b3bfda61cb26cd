//! Deciding where a request goes, and which chunks are moved, created and released for it.
//!
//! Each function here takes a read-only [`View`] and changes nothing. None calls the driver, takes a
//! lock or reads a statistic. `usage` is what the heap tells placement of the job so far.

mod plan;
mod usage;

mod policy;

mod view;

mod free_runs;

mod aliases;
mod target;
mod tight_room;

mod free_blocks;
mod movable;

mod fill;
mod segments;
mod stream_budget;

mod limits;

mod growth;
mod rebalance;
mod trim;

mod overflow;

pub(crate) use self::aliases::{in_alias, spare_aliases};
pub(crate) use self::free_blocks::{in_free_blocks, in_pool, is_plain, sized};
pub(crate) use self::growth::{can_ever_fit, is_clear, plan_growth};
pub(crate) use self::overflow::{can_use_whole_cache, may_overflow, plan_overflow};
pub(crate) use self::plan::{
    AliasFit, AliasPlan, Conditions, FillPlan, FreeChunk, MapPlan, Plan, SearchMode, Target,
};
pub(crate) use self::policy::Policy;
pub(crate) use self::rebalance::{UsedChunk, UsedPart, may_replace, used_chunks};
pub(crate) use self::segments::plan_in_new_segment;
pub(crate) use self::stream_budget::{
    has_unmovable_cache, in_other_caches, is_wasting, must_use_cache,
};
pub(crate) use self::tight_room::{oversize_chunks, splits_oversize_chunk, tight_chunk_len};
pub(crate) use self::trim::{
    has_cached_chunks, idle_on_host_at, in_unused_chunks, kept_pool_with, plan_trim,
    pools_with_garbage, split_by_use,
};
pub(crate) use self::usage::Usage;
pub(crate) use self::view::View;
