//! The end of a named pool.
//!
//! When its last graph has gone and the launches have run, the reservations of its graphs join its
//! ordinary part. When its owner has gone too, all its reservations join the general pool, live blocks
//! and all. A pool that is asleep or isolated stays until it is empty instead.

use super::memory::Memory;
use crate::placement::FreeChunk;
use crate::tables::State;
use crate::types::{BlockId, PoolId, PoolPart, ReservationId};

/// Its owner has gone.
pub(super) fn close(memory: &mut Memory, pool: PoolId) {
    memory.pools.close(pool);
    memory.recorder.set_kept(memory.pools.kept().held);
    end_if_unused(memory, pool);
}

/// One of the pool's graphs has gone, and its launches have run.
pub(super) fn remove_graph(memory: &mut Memory, pool: PoolId) {
    if !memory.pools.remove_graph(pool) {
        return;
    }
    for reservation in memory.blocks.reservations_in(pool.captured()) {
        for chunk in Vec::from_iter(memory.chunks_in(reservation)) {
            memory.chunks.set_graph_output(chunk, false);
        }
        memory.pools.mark_used(pool);
        memory.transfer(reservation, pool.ordinary());
    }
    // Any thread may get here, and memory can be given up only with the executor.
    if !must_be_emptied(memory, pool) || memory.pools[pool].held() == 0 {
        end_if_unused(memory, pool);
    }
}

/// Ends the pools that have stayed until they were empty. Only the executor may, like [`close`].
pub(super) fn end_emptied(memory: &mut Memory) {
    Vec::from_iter(memory.pools.ending()).into_iter().for_each(|pool| end_if_unused(memory, pool));
}

fn end_if_unused(memory: &mut Memory, id: PoolId) {
    let pool = &memory.pools[id];
    if pool.is_open || pool.graphs > 0 {
        return;
    }
    let reservations = memory.blocks.reservations_in(id.ordinary());
    if must_be_emptied(memory, id) {
        if !reservations.iter().all(|&it| is_out_of_use(memory, it)) {
            return;
        }
        reservations.iter().for_each(|&it| make_empty(memory, it));
    }
    reservations.into_iter().for_each(|it| memory.transfer(it, PoolPart::GENERAL));
    memory.pools.remove(id);
    // Each pool brings its own reservations, which must not pile up.
    memory.remove_empty_reservations();
}

fn must_be_emptied(memory: &Memory, id: PoolId) -> bool {
    memory.pools.is_isolated(id) || memory.pools[id].is_asleep
}

fn is_out_of_use(memory: &Memory, reservation: ReservationId) -> bool {
    let has_memory = || memory.resident_in(reservation).next().is_some();
    let mut blocks = memory.blocks.from(memory.blocks.reservation(reservation).lowest);
    blocks.all(|id| match memory.blocks.state(id) {
        State::Cached(..) => !has_memory(),
        state => matches!(state, State::Hole | State::Idle) || is_unused_alias(memory, id),
    })
}

/// A retired alias has a fence to wait for. Any other goes with its chunks.
fn is_unused_alias(memory: &Memory, id: BlockId) -> bool {
    let is_retired =
        || memory.aliases[memory.aliases.at(memory.blocks.span(id).start)].is_retired();
    memory.blocks.state(id) == State::Aliased && !is_retired()
}

fn make_empty(memory: &mut Memory, id: ReservationId) {
    let near = memory.blocks.reservation(id).lowest;
    let free = |id| FreeChunk { id, span: memory.chunks[id].span, near };
    memory.release(&Vec::from_iter(memory.chunks_in(id).map(free)));
}
