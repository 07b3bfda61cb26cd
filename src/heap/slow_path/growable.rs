//! The addresses of a growable: reserving them, and clearing them for a step.

use super::executor::Executor;
use crate::error::{Error, Result};
use crate::heap::{fences, growable, waits};
use crate::placement;
use crate::streams::Fence;
use crate::types::{Allocation, PoolId, Request};

/// `len` is whole granules.
pub(crate) fn open(
    executor: &mut Executor<'_>,
    len: usize,
    pool: PoolId,
    granule: usize,
) -> Result<Allocation> {
    let span =
        executor.unlocked(|backing| backing.reserve(len + granule, len + granule, granule))?;
    Ok(Allocation { id: growable::open(executor, span, pool, granule), address: span.start })
}

/// What an earlier step has left at these addresses may still be in use by other streams, be mapped where
/// its chunks have moved from, or be on the host. Gives a fence to wait for if so.
pub(super) fn clear(executor: &mut Executor<'_>, request: Request) -> Result<Option<Fence>> {
    let is_clear = |it: &Executor<'_>| placement::is_clear(it.memory.view(), request);
    if is_clear(executor) {
        return Ok(None);
    }
    executor.spare_barriers(false);
    fences::collect(executor, request.stream)?;
    let on_host = placement::idle_on_host_at(executor.memory.view(), request);
    executor.memory.release(&on_host);
    if is_clear(executor) {
        return Ok(None);
    }
    let in_capture = Error::Capture("memory that was given back waits for a stream in one");
    waits::all_fences(executor, None)?
        .into_iter()
        .next()
        .filter(|_| executor.may_wait)
        .map(Some)
        .ok_or(in_capture)
}
