//! Placement on random layouts, against what any policy must keep to.

use super::choices::Choices;
use crate::driver::{ChunkFlags, RawChunk};
use crate::placement::{
    self, AliasPlan, Conditions, FillPlan, FreeChunk, MapPlan, Plan, Policy, SearchMode, Target,
    Usage, View,
};
use crate::settings::Settings;
use crate::tables::{AliasTable, BlockMap, ChunkTable, Edit, Physical, PoolTable, State};
use crate::types::{Request, SizePool, StreamId};
use crate::units::{Address, MIB, Span};

const GRANULE: usize = 2 * MIB;
const WHOLE: Span = Span { start: Address(1 << 40), end: Address((1 << 40) + 64 * GRANULE as u64) };
const POOL: SizePool = SizePool::GENERAL_LARGE;
const OWN: StreamId = StreamId(0);
const OTHER: StreamId = StreamId(1);
const AT_HAND: [State; 2] = [State::Idle, State::Cached(OWN, 0)];
const STATES: [State; 5] =
    [State::Idle, State::Idle, State::Cached(OWN, 0), State::Cached(OTHER, 0), State::Live(OTHER)];

pub(super) fn run(choices: &mut Choices<'_>) {
    let (blocks, chunks, usage) = layout(choices);
    let (pools, policy) =
        (PoolTable::default(), Policy::new(Settings::default(), 80 << 30, Some(GRANULE)));
    let aliases = &AliasTable::default();
    let view = View {
        blocks: &blocks,
        chunks: &chunks,
        aliases,
        pools: &pools,
        policy: &policy,
        usage: &usage,
    };
    let held = chunks.within(WHOLE).map(|id| chunks[id].span.len()).sum();
    let modes = [SearchMode::Usual, SearchMode::CacheFirst, SearchMode::LastResort];

    while let Some(mode) = choices.operation(modes.len()).map(|at| modes[at]) {
        let (bytes, align) = (MIB + 1 + choices.below(256) * MIB / 8, 512 << choices.below(16));
        let request = placement::sized(view, Request::new(bytes, align, OWN));
        let conditions = Conditions {
            mode,
            held,
            ceiling: held + choices.below(40) * GRANULE,
            host_room: 0,
            reserved: WHOLE.len(),
            flags: ChunkFlags::default(),
            is_stream_idle: false,
            has_fences: choices.flag(),
            is_second_try: false,
        };
        if let Some(target) = placement::in_free_blocks(view, request, mode) {
            check_target(view, target, request);
            assert_eq!(target.missing, 0);
        } else if let Some(Plan::Map(plan)) = placement::plan_growth(view, request, conditions) {
            plan.fill.iter().for_each(|fill| check_fill(view, fill, conditions));
            match &plan.alias {
                Some(alias) => check_alias(view, &plan, alias, request),
                None => check_target(view, plan.pieces[0], request),
            }
            check_new_bytes(&plan);
        }
        let released = placement::plan_trim(view, &[POOL], bytes);
        assert!(released.iter().all(|it| states(view, it.span).all(|state| state == State::Idle)));
    }
}

/// Chunks of several sizes with holes between them, and blocks of every state in those.
fn layout(choices: &mut Choices<'_>) -> (BlockMap, ChunkTable, Usage) {
    let (mut blocks, mut chunks, mut usage) = <(BlockMap, ChunkTable, Usage)>::default();
    let near = blocks.add_reservation(WHOLE, POOL, State::Hole, false);
    blocks.add_reservation(Span::at(WHOLE.end, WHOLE.len()), POOL, State::Hole, true);
    let (reservation, mut start) = (blocks.tag(near).reservation, WHOLE.start);
    chunks.add_reservation(reservation, WHOLE, Some(GRANULE));
    usage.reset_stream(OTHER);
    for _ in 0..choices.below(14) {
        let chunk = Span::at(start, GRANULE << choices.below(3));
        start = chunk.end;
        if choices.below(4) == 0 {
            continue;
        }
        chunks.insert(reservation, chunk, Physical::Chunk(RawChunk(1), ChunkFlags::default()));
        let len = if choices.flag() { chunk.len() } else { chunk.len() / 2 };
        for span in (0..chunk.len()).step_by(len).map(|offset| Span::at(chunk.start + offset, len))
        {
            let state = STATES[choices.below(STATES.len())];
            blocks.apply([Edit { near, span, state }]);
            if state.is_active() {
                chunks.count_block(reservation, span, true, [false; 2]);
                usage.count_live(OTHER, len, true);
            }
        }
    }
    (blocks, chunks, usage)
}

fn check_target(view: View<'_>, Target { span, missing, .. }: Target, request: Request) {
    assert_eq!((span.len(), span.start.align_down(request.align)), (request.len, span.start));
    assert!(states(view, span).all(|it| it == State::Hole || AT_HAND.contains(&it)));
    assert_eq!(missing, hole_bytes(view, span));
}

/// The block's addresses lead to just its pieces, and those are free.
fn check_alias(view: View<'_>, plan: &MapPlan, alias: &AliasPlan, request: Request) {
    let AliasPlan { place, block, chunks } = alias;
    assert_eq!((block.len(), block.start.align_down(request.align)), (request.len, block.start));
    assert!(place.span.contains(*block) && place.span.len() == bytes(chunks.iter().copied()));
    let first = Span::at(place.span.start, chunks[0].len());
    assert!(
        block.start < first.end && first.end <= block.end,
        "it lacks the first chunk's last byte"
    );

    let behind = alias.slots().filter_map(|(slot, home)| {
        slot.overlap(*block)
            .map(|part| Span::at(home.start + (part.start - slot.start), part.len()))
    });
    let mut all = joined(behind);
    assert_eq!(joined(plan.pieces.iter().map(|it| it.span)), all);
    all.sort_unstable();
    assert!(all.is_sorted_by(|low, high| low.end <= high.start), "a byte is used twice");
    plan.pieces
        .iter()
        .for_each(|&it| check_target(view, it, Request::new(it.span.len(), 512, OWN)));
}

/// Each new byte is in the block or spare, and the block lacks none.
fn check_new_bytes(MapPlan { fill, pieces, .. }: &MapPlan) {
    let mapped = || fill.iter().flat_map(|it| &it.maps).map(|&(span, _)| span);
    let inside = |piece: &Target| bytes(mapped().filter_map(|it| it.overlap(piece.span)));
    assert!(pieces.iter().all(|piece| inside(piece) == piece.missing));
    let spare = bytes(fill.iter().flat_map(|it| it.spare.iter().copied()));
    assert_eq!(pieces.iter().map(inside).sum::<usize>() + spare, bytes(mapped()));
}

fn check_fill(view: View<'_>, plan: &FillPlan, Conditions { held, ceiling, .. }: Conditions) {
    let mut mapped = Vec::from_iter(plan.maps.iter().map(|&(span, _)| span));
    mapped.sort_unstable();
    assert!(mapped.is_sorted_by(|low, high| low.end <= high.start));
    assert!(
        mapped.iter().all(|&it| it.rounded_out(GRANULE) == it && hole_bytes(view, it) == it.len())
    );

    let moved = plan
        .maps
        .iter()
        .filter_map(|&(span, moved)| moved.inspect(|it| assert_eq!(it.span.len(), span.len())));
    let is_busy = |chunk: &FreeChunk| states(view, chunk.span).any(|it| it != State::Idle);
    assert!(plan.moves_busy_chunks || !moved.clone().any(|it| is_busy(&it)));
    assert!(!plan.released.iter().any(is_busy));
    let mut taken = Vec::from_iter(moved.chain(plan.released.iter().copied()).map(|it| it.span));
    taken.sort_unstable();
    assert!(taken.is_sorted_by(|low, high| low < high), "a chunk is taken twice");
    for span in taken {
        assert!(
            span.overlap(plan.target.span).is_none()
                && states(view, span).all(|it| AT_HAND.contains(&it))
        );
    }

    let created = bytes(plan.maps.iter().filter(|it| it.1.is_none()).map(|it| it.0));
    assert!(held + created - bytes(plan.released.iter().map(|it| it.span)) <= ceiling);
}

fn states(view: View<'_>, span: Span) -> impl Iterator<Item = State> {
    let any = view.blocks.ids().take(1);
    any.flat_map(move |near| view.blocks.covering(near, span)).map(move |id| view.blocks.state(id))
}

fn hole_bytes(view: View<'_>, span: Span) -> usize {
    let holes = view.blocks.ids().filter(|&id| view.blocks.state(id) == State::Hole);
    bytes(holes.filter_map(|id| view.blocks.span(id).overlap(span)))
}

/// In their order, with each that continues the last made one with it.
fn joined(spans: impl Iterator<Item = Span>) -> Vec<Span> {
    let spans = Vec::from_iter(spans);
    let runs = spans.chunk_by(|last, next| last.end == next.start);
    runs.map(|run| Span { end: run[run.len() - 1].end, ..run[0] }).collect()
}

fn bytes(spans: impl IntoIterator<Item = Span>) -> usize {
    spans.into_iter().map(Span::len).sum()
}
