//! Deciding where a request goes, and which chunks are moved, created and released for it.
//!
//! Each function here takes a read-only [`View`] and changes nothing. None calls the driver, takes a
//! lock or reads a statistic. `usage` is what the heap tells placement of the job so far.

mod plan;
mod usage;

mod policy;

mod view;

mod fill;
mod free_blocks;
mod mid_size;
mod movable;
mod stream_budget;
mod target;

mod growth;
mod trim;

pub(crate) use self::free_blocks::{in_free_blocks, in_pool, is_plain};
pub(crate) use self::growth::{can_ever_fit, plan_growth, plan_in_new_segment};
pub(crate) use self::mid_size::sized;
pub(crate) use self::plan::{Conditions, FreeChunk, MapPlan, Plan, SearchMode, Target};
pub(crate) use self::policy::Policy;
pub(crate) use self::stream_budget::{has_unmovable_cache, must_use_cache, other_streams_blocks};
pub(crate) use self::trim::{in_unused_chunks, plan_trim, split_by_use};
pub(crate) use self::usage::Usage;
pub(crate) use self::view::View;
