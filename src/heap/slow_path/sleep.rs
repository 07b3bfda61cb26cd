//! A named pool that keeps its addresses and blocks, and gives up its memory.
//!
//! Its blocks keep their states, so frees, fences and holds go on as ever. A chunk is evicted only
//! once its contents are safe, so a sleep that fails halfway has lost nothing.

use std::collections::BTreeSet;

use super::executor::Executor;
use super::retry::{Progress, unless_short};
use super::{overflow, pools, trim};
use crate::backing::{HostStore, MapStep, Source};
use crate::driver::{ChunkFlags, Direction, Outcome};
use crate::error::{Error, Result};
use crate::heap::memory::Memory;
use crate::heap::state::Heap;
use crate::heap::{aliases, stream_life, waits};
use crate::placement::{self, SearchMode};
use crate::snapshot::Action;
use crate::tables::{BlockInfo, Physical, State};
use crate::types::{BlockId, ChunkId, PoolId, ReservationId};
use crate::units::{MIB, Span};

/// The driver works on one batch's chunks while another's are copied. One takes some 5 ms to copy.
const BATCH_BYTES: usize = 256 * MIB;

/// Chunks of one reservation, lowest first.
pub(crate) struct Batch {
    reservation: ReservationId,
    ids: Vec<ChunkId>,
    pub spans: Vec<Span>,
}

/// From here on the pool serves nothing, and none of its chunks moves or goes by itself.
pub(crate) fn begin(executor: &mut Executor<'_>, pool: PoolId) -> Result<()> {
    executor.backing().kind.require_vmm("putting a pool to sleep")?;
    if executor.pools().is_asleep(pool) {
        return Ok(());
    }
    if !executor.captures.open().is_empty() {
        return Err(Error::sleep_in_capture());
    }
    if executor.holds.exported().any(|(block, _)| executor.blocks().pool(block).id() == pool) {
        let problem = "can't sleep while one of its blocks is exported";
        return Err(Error::pool(&executor.pools()[pool].options.name, problem));
    }
    // The wait that follows then ends the old mappings of its chunks too.
    waits::all_fences(executor, None)?;
    set_asleep(executor, pool, true);
    Ok(())
}

/// A sleeping pool's resident chunks whose contents matter, and its others. Its work has run.
pub(crate) fn chunks_to_evict(heap: &mut Heap, pool: PoolId) -> Outcome<[Vec<Batch>; 2]> {
    stream_life::collect_all(heap, None)?;
    let (memory, mut both) = (&heap.memory, [Vec::new(), Vec::new()]);
    for reservation in reservations_of(memory, pool) {
        for (all, here) in both.iter_mut().zip(placement::split_by_use(memory.view(), reservation))
        {
            let resident =
                here.iter().map(|it| it.id).filter(|&id| memory.chunks[id].is_resident());
            all.extend(batches(memory, reservation, resident));
        }
    }
    Ok(both)
}

/// Gives up chunks of a sleeping pool. What the driver refuses stays queued.
pub(crate) fn evict(executor: &mut Executor<'_>, batch: &Batch) -> Outcome {
    for &id in &batch.ids {
        let (old, memory) = (executor.memory.chunks[id], &mut executor.memory);
        memory.evict(id);
        if old.is_on_host() {
            memory.refile(memory.near(id), old.span);
        }
    }
    let outcome = executor.flush();
    let (in_use, held) = (executor.memory.view().in_use(), executor.held());
    executor.memory.usage.reset_peaks(in_use, held);
    outcome
}

/// Puts memory behind all that a sleeping pool needs, or behind none of it, and queues the copies of
/// its contents.
pub(crate) fn restore(
    executor: &mut Executor<'_>,
    pool: PoolId,
    store: Option<&HostStore>,
) -> Result<Progress<Vec<Batch>>> {
    executor.collect_all(None)?;
    let memory = &mut executor.memory;
    if !memory.pools.is_kept(pool.ordinary()) {
        trim::forget_evicted(memory, pool);
    }
    let batches = Vec::from_iter(
        reservations_of(memory, pool).flat_map(|it| batches(memory, it, evicted_in(memory, it))),
    );
    let needed: usize = batches.iter().flat_map(|it| &it.spans).map(|it| it.len()).sum();
    let in_use = memory.view().in_use() + needed;
    let may_overflow = placement::may_overflow(memory.view(), pool);
    if in_use > memory.policy.capacity() + memory.chunks.host_bytes() && needed > 0 && !may_overflow
    {
        return Err(executor.refusal(needed, None, pool));
    }

    let attempt = |executor: &mut Executor<'_>, most: usize, uses_host: bool| {
        trim::release_idle(executor, None, most.saturating_sub(needed))?;
        unless_short(pools::with_flags_that_work(executor, pool, |executor, flags| {
            let mut room =
                executor.ceiling(SearchMode::LastResort)?.saturating_sub(executor.held());
            if uses_host && executor.on_device == Some(executor.held() + room) {
                room = room.saturating_sub(executor.memory.policy.left_to_driver());
            }
            let mut fits =
                |span: &Span| room.checked_sub(span.len()).map(|left| room = left).is_some();
            let on_host = batches.iter().flat_map(|it| &it.spans).filter(|it| !fits(it));
            let on_host = BTreeSet::from_iter(on_host.copied());
            let bytes = on_host.iter().map(|span| span.len()).sum();
            let fits = bytes == 0 || uses_host && overflow::make_room_on_host(executor, bytes)?;
            let flags = |span| if on_host.contains(&span) { ChunkFlags::HOST } else { flags };
            fits.then(|| map_again(executor, &batches, flags, store)).transpose()
        }))
    };
    executor.leaves_room = may_overflow;
    let ceiling = executor.ceiling(SearchMode::Usual)?;
    let budget = executor.memory.view().budget(in_use, ceiling);
    if attempt(executor, budget, false)?.is_none() {
        executor.was_short = true;
        if executor.may_wait
            && let Some(fence) = waits::all_fences(executor, None)?.into_iter().next()
        {
            return Ok(Progress::Blocked(fence));
        }
        if may_overflow && !executor.may_overflow {
            return Ok(Progress::Overflows);
        }
        if attempt(executor, 0, may_overflow)?.is_none() {
            let has_headroom_left = std::mem::take(&mut executor.leaves_room);
            if !has_headroom_left || attempt(executor, 0, true)?.is_none() {
                return Err(executor.refusal(needed, None, pool));
            }
        }
        overflow::warn_once(executor);
    }
    Ok(Progress::Done(batches))
}

/// Undoes [`restore`], whose copies may still be running.
pub(crate) fn evict_again(
    executor: &mut Executor<'_>,
    batches: &[Batch],
    store: Option<&HostStore>,
) {
    if let Some(store) = store {
        executor.unlocked(|backing| backing.wait_for_copies(store.stream.clone()));
    }
    batches.iter().for_each(|batch| _ = evict(executor, batch));
}

/// Makes the pool awake, unless it lacks a chunk. Says whether it is.
pub(crate) fn end(heap: &mut Heap, pool: PoolId) -> bool {
    let memory = &heap.memory;
    let is_whole =
        || reservations_of(memory, pool).all(|it| evicted_in(memory, it).next().is_none());
    if memory.pools.is_asleep(pool) && is_whole() {
        set_asleep(heap, pool, false);
        let in_use = heap.memory.view().in_use();
        heap.memory.usage.note_in_use(in_use);
    }
    !heap.pools().is_asleep(pool)
}

fn map_again(
    executor: &mut Executor<'_>,
    batches: &[Batch],
    flags: impl Fn(Span) -> ChunkFlags,
    store: Option<&HostStore>,
) -> Outcome {
    let mut mapped = 0;
    let outcome = batches.iter().try_for_each(|Batch { reservation, ids, spans }| {
        let (memory, class) = (&executor.memory, executor.memory.pool_of(*reservation).class());
        let own = |&id| {
            let mapping = memory.mapping(id);
            MapStep { mapping, source: Source::New(class, flags(mapping.span)) }
        };
        let mut steps = Vec::from_iter(ids.iter().map(own));
        for (index, &id) in ids.iter().enumerate() {
            let again = |mapping| MapStep { mapping, source: Source::Step(index) };
            steps.extend(memory.alias_mappings(id).into_iter().map(again));
        }
        // A fence that passed now could remove an alias that is being mapped.
        executor.are_fences_paused = true;
        let handles = executor.unlocked(|backing| backing.map(&steps));
        executor.are_fences_paused = false;
        let handles = handles?;
        mapped += 1;
        executor.recorder().count_aliased(steps.len() - ids.len());
        for (&id, handle) in ids.iter().zip(handles) {
            let (span, memory) = (executor.memory.chunks[id].span, &mut executor.memory);
            memory.chunks.set_physical(id, Physical::Chunk(handle, flags(span)));
            memory.count_chunk(id, true);
            if flags(span).on_host {
                memory.refile(memory.near(id), span);
            }
        }
        store.map_or(Ok(()), |store| executor.unlocked(|_| store.copy(Direction::ToDevice, spans)))
    });
    outcome.inspect_err(|_| evict_again(executor, &batches[..mapped], store))
}

/// To the statistics and the history, each active block is freed at the sleep and allocated at the
/// waking.
fn set_asleep(heap: &mut Heap, pool: PoolId, is_asleep: bool) {
    let active = reservations_of(&heap.memory, pool).flat_map(|it| heap.memory.active_in(it));
    Vec::from_iter(active).into_iter().for_each(|id| count_sleeper(heap, id, !is_asleep));
    heap.memory.pools.set_asleep(pool, is_asleep);
}

/// The blocks of a reservation must come from the lowest up.
fn count_sleeper(Heap { memory, streams, holds, .. }: &mut Heap, id: BlockId, wakes: bool) {
    // The neighbour that has fallen asleep already, or has yet to wake, is not counted.
    let mut is_free_beside = memory.blocks.is_free_beside(id);
    is_free_beside[usize::from(wakes)] = true;
    if memory.blocks.state(id) == State::Lent {
        let (span, tag) = (memory.blocks.span(id), memory.blocks.tag(id));
        return memory.count_in_chunks(span, tag, is_free_beside, wakes);
    }
    let block = BlockInfo { is_free_beside, ..memory.blocks.info(id) };
    let (len, owner) =
        (block.span.len() as isize * if wakes { 1 } else { -1 }, block.tag.state.owner());
    if block.tag.is_alias && wakes {
        aliases::note_lending(memory, block.span, true);
    }
    memory.count_active(block, wakes);
    memory.recorder.count_sleeping(block.tag.pool.id(), -len);
    match owner {
        Some(owner) => memory.count_live(block, owner, wakes),
        None => memory.recorder.count_pending(len),
    }
    let handle = owner.map_or_else(|| holds.handle(id), |owner| streams.table.handle(owner));
    let actions = [
        (Action::Alloc, wakes),
        (Action::FreeRequested, wakes != owner.is_some()),
        (Action::FreeCompleted, !wakes),
    ];
    for (action, _) in actions.into_iter().filter(|&(_, happens)| happens) {
        memory.recorder.history.note_sleeper(action, block.record(), handle);
    }
    if block.tag.is_alias && !wakes {
        aliases::note_lending(memory, block.span, false);
    }
}

fn reservations_of(memory: &Memory, pool: PoolId) -> impl Iterator<Item = ReservationId> {
    [pool.ordinary(), pool.captured()]
        .into_iter()
        .flat_map(|part| memory.blocks.reservations_in(part))
}

fn evicted_in(memory: &Memory, reservation: ReservationId) -> impl Iterator<Item = ChunkId> {
    memory.chunks_in(reservation).filter(|&id| !memory.chunks[id].is_resident())
}

fn batches(
    memory: &Memory,
    reservation: ReservationId,
    chunks: impl Iterator<Item = ChunkId>,
) -> Vec<Batch> {
    let (chunks, span) = (Vec::from_iter(chunks), |&id: &ChunkId| memory.chunks[id].span);
    let window = |id: &ChunkId| span(id).start.align_down(BATCH_BYTES);
    let runs = chunks.chunk_by(|low, high| window(low) == window(high));
    runs.map(|ids| Batch { reservation, ids: ids.into(), spans: ids.iter().map(span).collect() })
        .collect()
}
