//! Recounting every invariant from scratch: each table's own, and those between them.

use std::collections::{BTreeSet, HashMap};

use super::memory::Memory;
use super::slow_path::executor::Executor;
use super::state::{Deferred, Heap};
use super::{fences, stream_life};
use crate::backing::Release;
use crate::tables::{BlockTag, PoolBytes, State};
use crate::types::{PoolPart, StreamId};
use crate::units::{BLOCK_ALIGN, Span};

type Finding = Result<(), String>;

pub(crate) fn audit(executor: &Executor<'_>) -> Finding {
    let Memory { blocks, chunks, aliases, pools, .. } = &executor.memory;
    blocks.audit().and(chunks.audit()).and(aliases.audit()).and(pools.audit())?;
    audit_aliases(&executor.memory)?;
    audit_memory(&executor.memory, executor.held_anywhere() - executor.backing().queued_bytes())?;
    audit_pools(executor)?;
    executor.streams.table.ids().try_for_each(|stream| audit_stream(executor, stream))?;
    audit_deferred(executor)
}

/// `held` leaves out what is in the backing's queue.
fn audit_memory(memory @ Memory { blocks, chunks, .. }: &Memory, held: usize) -> Finding {
    for (span, state) in blocks.ids().map(|id| (blocks.span(id), blocks.state(id))) {
        ensure!(span.rounded_out(BLOCK_ALIGN) == span, "{span:?} is not whole blocks");
        ensure!(!matches!(state, State::Claimed { .. }), "{span:?} was left claimed");
    }
    for id in blocks.ids().filter(|&id| blocks.state(id).is_free()) {
        let (span, on_host) = (blocks.span(id), blocks.pool(id).is_on_host());
        let host_bytes = chunks.on_host_in(span).map(Span::len).sum::<usize>();
        let is_right = chunks.under(span).all(|it| chunks[it].is_on_host() == on_host);
        ensure!(is_right && (host_bytes > 0) == on_host, "{span:?} is on the wrong side");
    }
    ensure!(memory.cold.iter().all(|&id| blocks.state(id).is_active()), "a free block is cold");
    let all = Vec::from_iter(chunks.within(Span::EVERYTHING));
    let spans = all.iter().map(|&id| chunks[id].span);
    let backed =
        blocks.ids().filter(|&id| blocks.state(id).has_memory() && !blocks.tag(id).is_alias);
    ensure!(
        joined(backed.map(|id| blocks.span(id))) == joined(spans.clone()),
        "blocks and chunks don't coincide"
    );
    let stale = joined(spans_in(memory, |state| state == State::Stale));
    ensure!(
        stale == joined(chunks.stale_within(Span::EVERYTHING)),
        "stale addresses don't coincide"
    );
    match memory.policy.granule() {
        Some(granule) => ensure!(
            spans.clone().all(|it| it.rounded_out(granule) == it),
            "a chunk is not whole granules"
        ),
        None => ensure!(all.len() == blocks.reservations().count(), "a segment is not one chunk"),
    }

    let is_awake = |&id: &_| !memory.pools.is_asleep(memory.pool_of(chunks[id].reservation).id());
    ensure!(
        all.iter().all(|id| chunks[*id].is_resident() || !is_awake(id)),
        "a pool that is awake lacks a chunk"
    );
    let resident = all.iter().filter(|&&id| chunks[id].is_resident()).map(|&id| memory.mapping(id));
    let leaving = memory.releases.iter().filter_map(|release| match *release {
        Release::Chunk(mapping, ..) | Release::Segment(mapping, _) => Some(mapping),
        _ => None,
    });
    ensure!(
        resident.chain(leaving).map(|it| it.span.len()).sum::<usize>() == held,
        "the held bytes are off"
    );
    ensure!(live_bytes(memory, |_| true) == memory.usage.live(), "the live bytes are off");
    Ok(())
}

/// Each byte of a block in an alias is a lent byte of the chunk that is mapped there.
fn audit_aliases(memory @ Memory { blocks, chunks, aliases, .. }: &Memory) -> Finding {
    let (mut lent, mut covered) = (0, 0);
    for alias in aliases.ids().map(|id| &aliases[id]) {
        let (whole, ranges) =
            (alias.span, Vec::from_iter(blocks.covering(alias.lowest, alias.span)));
        let is_tiled = joined(ranges.iter().map(|&id| blocks.span(id))) == [whole];
        ensure!(is_tiled && ranges[0] == alias.lowest, "{whole:?} is not in the block map");
        let mut active = ranges.iter().filter(|&&id| blocks.state(id) != State::Aliased);
        let block = active.next().map(|&id| blocks.span(id));
        ensure!(active.next().is_none(), "{whole:?} has two blocks");
        let behind = alias.slots.iter().filter_map(|slot| {
            let part = slot.span.overlap(block?)?;
            Some(Span::at(
                chunks[slot.chunk].span.start + (part.start - slot.span.start),
                part.len(),
            ))
        });
        let pieces = || alias.pieces.iter().map(|&id| blocks.span(id));
        let len = pieces().map(Span::len).sum::<usize>();
        ensure!(joined(behind) == joined(pieces()), "{whole:?} maps other bytes than it was lent");
        ensure!(len == block.map_or(0, Span::len), "the block of {whole:?} lacks bytes");
        let is_lent = |&id: &_| {
            blocks.state(id) == State::Lent && blocks.pool(id) == blocks.pool(alias.lowest)
        };
        ensure!(alias.pieces.iter().all(is_lent), "a piece of {whole:?} is not lent");
        (lent, covered) = (lent + len, covered + whole.len());
    }
    ensure!(bytes(memory, |tag| tag.state == State::Lent) == lent, "a piece has no block");
    ensure!(
        bytes(memory, |tag| tag.is_alias && tag.state != State::Hole) == covered,
        "an alias is lost"
    );
    Ok(())
}

fn audit_pools(Heap { memory, captures, .. }: &Heap) -> Finding {
    let Memory { blocks, pools, .. } = memory;
    let is_moved = |tag: BlockTag| tag.state == State::Stale && pools.is_kept(tag.pool.part());
    ensure!(bytes(memory, is_moved) == 0, "a chunk that is kept was moved");
    for pool in blocks.reservations().map(|it| memory.pool_of(it)) {
        let has_graphs = || pools.get(pool.id()).is_some_and(|it| it.graphs > 0);
        let is_owned = pools.stream_ordered().any(|it| it == pool)
            || pool.part().is_captured() && has_graphs();
        ensure!(is_owned, "a reservation has no pool");
    }
    let is_sleeping = |tag: BlockTag| {
        tag.state.is_active() && tag.state != State::Lent && pools.is_asleep(tag.pool.id())
    };
    let stats = memory.recorder.stats(pools.kept().free(), pools.kept().inactive_split as usize);
    ensure!(
        bytes(memory, is_sleeping) == stats.sleeping_bytes.current,
        "the sleeping bytes are off"
    );
    ensure!(pools.kept().held as usize == stats.kept_bytes.current, "the kept bytes are off");

    for id in pools.ids() {
        let recount = |part: PoolPart| {
            blocks
                .reservations_in(part)
                .into_iter()
                .map(|it| memory.bytes_in(it))
                .sum::<PoolBytes>()
        };
        ensure!(
            [id.ordinary(), id.captured()].iter().all(|&it| recount(it) == pools.bytes(it)),
            "the bytes of {id:?} are off"
        );
        let (pool, stats) = (&pools[id], memory.recorder.pool_stats(id));
        let live = live_bytes(memory, |tag| tag.pool.id() == id);
        let sleeping = bytes(memory, |tag| tag.pool.id() == id && is_sleeping(tag));
        let counted = [stats.reserved_bytes, stats.allocated_bytes, stats.sleeping_bytes];
        ensure!(
            counted.map(|it| it.current) == [pool.held(), live, sleeping],
            "the statistics of {id:?} are off"
        );
        ensure!(pool.live == live, "{id:?} has lost count of its blocks");
        ensure!(
            pool.held() <= pool.options.limit.unwrap_or(usize::MAX),
            "{id:?} is past its limit"
        );
        let graphs = captures.graphs().filter(|it| it.pool == id).count();
        ensure!(pool.graphs == graphs, "{id:?} has lost count of its graphs");
    }
    Ok(())
}

fn audit_stream(heap @ Heap { memory, streams, .. }: &Heap, stream: StreamId) -> Finding {
    let epoch =
        |item: &Deferred| if let Deferred::Frees(_, epoch) = *item { Some(epoch) } else { None };
    let mut epochs = Vec::from_iter(streams.queue(stream).items().filter_map(epoch));
    ensure!(epochs.len() == heap.epochs.fenced(stream), "{stream:?} has lost count of its epochs");
    let (is_open, users) = (streams.table.key(stream).is_some(), streams.table.users(stream));
    let is_kept = is_open || users > 0 && streams.is_covered(stream);
    epochs.extend(heap.epochs.unfenced(stream).filter(|_| is_kept));
    let capturing_into = heap.captures.of_stream(stream).map(|it| it.pool.captured());
    let is_stranded = |BlockTag { pool, state, .. }| match state {
        State::Cached(owner, _) if owner != stream => false,
        State::Cached(..) if pool.part().is_captured() => capturing_into != Some(pool.part()),
        State::Cached(_, epoch) => !epochs.contains(&epoch),
        _ => false,
    };
    ensure!(bytes(memory, is_stranded) == 0, "nothing will ever free a cached block of {stream:?}");

    let has_cache = bytes(memory, |tag| {
        !tag.pool.part().is_captured()
            && matches!(tag.state, State::Cached(owner, _) if owner == stream)
    }) > 0;
    ensure!(has_cache == fences::has_cache(heap, stream), "a cache of {stream:?} is not listed");
    let needs_a_look =
        fences::has_unfinished(heap, stream) || stream_life::is_lingering(heap, stream);
    ensure!(
        !needs_a_look || streams.table.watched().contains(&stream),
        "{stream:?} is not watched"
    );

    let live = live_bytes(memory, |tag| tag.state.owner() == Some(stream));
    ensure!(live == memory.usage.stream(stream).live, "{stream:?} has lost count of its bytes");
    let blocks = spans_in(memory, |state| state.owner() == Some(stream)).count();
    let workspaces = heap.workspaces.blocks().filter(|&(its, _)| its == stream).count();
    ensure!(blocks <= users + workspaces, "{stream:?} has lost count of its blocks");
    let is_user = heap.holds.uses().any(|(user, _)| user == stream);
    ensure!(heap.holds.is_user(stream) == is_user, "{stream:?} has lost count of its uses");
    ensure!(is_open || !is_user && workspaces == 0, "{stream:?} was closed while it was needed");
    ensure!(is_kept || users == 0, "{stream:?} was closed too early");
    Ok(())
}

/// Each hold, each stale range and each retired alias waits for something.
fn audit_deferred(Heap { memory, streams, holds, captures, .. }: &Heap) -> Finding {
    let (mut counts, mut stale) =
        (HashMap::<_, usize>::from_iter(holds.exported()), BTreeSet::new());
    let mut retired = Vec::new();
    let mut count = |&id| *counts.entry(id).or_default() += 1;
    for item in
        streams.table.ids().flat_map(|it| streams.queue(it).items()).chain(streams.foreign_items())
    {
        match item {
            Deferred::Holds(ids) => ids.iter().for_each(&mut count),
            Deferred::Alias(id) => retired.push(*id),
            Deferred::Stale(ids) => stale.extend(ids.iter().copied()),
            _ => {}
        }
    }
    captures.graphs().flat_map(|graph| &graph.blocks).for_each(count);
    retired.sort_unstable();
    let waiting =
        BTreeSet::from_iter(memory.aliases.ids().filter(|&id| memory.aliases[id].is_retired()));
    ensure!(waiting.into_iter().eq(retired), "retired aliases and their fences don't coincide");

    let used = BTreeSet::from_iter(holds.uses().map(|(_, block)| block));
    for id in memory.blocks.ids() {
        let (held, state) = (counts.get(&id).copied().unwrap_or(0), memory.blocks.state(id));
        let is_right = match state {
            State::LiveWithHolds(_) => held > 0 || used.contains(&id),
            State::Anchor { is_open } => is_open || held > 0 && !used.contains(&id),
            State::Pending => held > 0 && !used.contains(&id),
            _ => held == 0 && !holds.contains(id),
        };
        let span = memory.blocks.span(id);
        ensure!(is_right && holds.count(id) == held, "the holds on {span:?} are off");
        ensure!(
            (state == State::Stale) == stale.remove(&id),
            "{span:?} and its fence don't coincide"
        );
    }
    ensure!(stale.is_empty(), "a fence waits for addresses that have gone");
    Ok(())
}

fn bytes(Memory { blocks, .. }: &Memory, is_chosen: impl Fn(BlockTag) -> bool) -> usize {
    blocks.ids().filter(|&id| is_chosen(blocks.tag(id))).map(|id| blocks.span(id).len()).sum()
}

/// Of the chosen blocks that are awake.
fn live_bytes(memory: &Memory, is_chosen: impl Fn(BlockTag) -> bool) -> usize {
    bytes(memory, |tag| {
        tag.state.owner().is_some() && !memory.pools.is_asleep(tag.pool.id()) && is_chosen(tag)
    })
}

fn spans_in(
    Memory { blocks, .. }: &Memory,
    is_chosen: impl Fn(State) -> bool,
) -> impl Iterator<Item = Span> {
    blocks.ids().filter(move |&id| is_chosen(blocks.state(id))).map(|id| blocks.span(id))
}

/// The spans in order, with those that touch made one.
fn joined(spans: impl Iterator<Item = Span>) -> Vec<Span> {
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable();
    let runs = spans.chunk_by(|lower, upper| lower.end == upper.start);
    runs.map(|run| Span { start: run[0].start, end: run[run.len() - 1].end }).collect()
}
