//! The heap's side of a plan that maps chunks: before the driver's calls, and after them.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::memory::Memory;
use super::state::{Deferred, Heap};
use super::{aliases, fast_path, fences};
use crate::backing::{MapStep, Source};
use crate::driver::{ChunkFlags, RawChunk};
use crate::placement::{AliasPlan, FillPlan, MapPlan, Target};
use crate::tables::{Claim, Edit, Physical, Slot, State};
use crate::types::{AliasId, Allocation, BlockId, ChunkId, Request, ReservationId};
use crate::units::Span;

/// A plan whose addresses and chunks are out of everyone else's reach, until it is committed or undone.
#[must_use]
pub(super) struct Growth {
    fill: Option<Filling>,
    alias: Option<(AliasPlan, Claim)>,
    /// The block's bytes, in order.
    pieces: Vec<Claim>,
    /// The fill's, and then the alias's.
    pub steps: Vec<MapStep>,
}

struct Filling {
    plan: FillPlan,
    reservation: ReservationId,
    flags: ChunkFlags,
    moving: Vec<Claim>,
}

impl Growth {
    /// The chunks that the plan releases go now, and stay gone if it is undone.
    pub fn claim(heap: &mut Heap, plan: MapPlan, flags: ChunkFlags) -> Self {
        let (memory, MapPlan { fill, alias, pieces }) = (&mut heap.memory, plan);
        let mut steps = fill.as_ref().map_or_else(Vec::new, |it| fill_steps(memory, it, flags));
        alias.iter().for_each(|alias| add_alias_steps(memory, alias, &mut steps));

        let mut claim = |it: Target| memory.blocks.claim(it.near, it.span);
        let pieces = pieces.into_iter().map(&mut claim).collect();
        let alias = alias.map(|alias| (claim(alias.place), alias)).map(|(claim, it)| (it, claim));
        let fill = fill.map(|plan| {
            let reservation = memory.blocks.tag(plan.target.near).reservation;
            let moving = memory.runs(plan.maps.iter().filter_map(|&(_, moved)| moved));
            let moving = moving.map(|(near, span)| memory.blocks.claim(near, span)).collect();
            memory.release(&plan.released);
            Filling { plan, reservation, flags, moving }
        });
        heap.are_fences_paused = true;
        Self { fill, alias, pieces, steps }
    }

    /// The driver has refused, and has nothing more mapped than before.
    pub fn undo(self, heap: &mut Heap) {
        heap.are_fences_paused = false;
        let moving = self.fill.into_iter().flat_map(|fill| fill.moving);
        let claims = moving.chain(self.pieces).chain(self.alias.map(|(_, place)| place));
        claims.for_each(|claim| heap.memory.blocks.undo(claim));
    }

    /// The driver has mapped these chunks, one for each step, and now holds `held` bytes for us.
    pub fn commit(
        self,
        heap: &mut Heap,
        handles: &[RawChunk],
        request: Request,
        held: usize,
    ) -> Allocation {
        heap.are_fences_paused = false;
        let (memory, Self { fill, alias, mut pieces, .. }) = (&mut heap.memory, self);
        fill.iter().for_each(|fill| fill.update_chunks(memory, handles));
        let (block, homes) = match alias {
            Some((plan, place)) => {
                let id = add_alias(memory, &plan, place);
                let block = aliases::occupy(memory, id, plan.block, pieces, request);
                (block.id, memory.aliases[id].pieces.clone())
            }
            None => {
                let block = memory.blocks.allocate(pieces.remove(0), request);
                (block, vec![block])
            }
        };
        fill.into_iter().for_each(|fill| fill.finish(heap, &homes, request));
        heap.memory.usage.note_growth(held);
        fast_path::count_allocation(heap, heap.blocks().info(block), request.stream)
    }
}

impl Filling {
    fn update_chunks(&self, memory: &mut Memory, handles: &[RawChunk]) {
        // As a last resort the pool is the other one of the request's pair.
        let class = memory.pool_of(self.reservation).class();
        // The old addresses go first, so that the history never counts a chunk twice.
        for moved in self.plan.maps.iter().filter_map(|&(_, moved)| moved) {
            let from = memory.pool_of(memory.chunks[moved.id].reservation);
            memory.recorder.count_move(from.class(), class, moved.span.len());
            memory.count_chunk(moved.id, false);
            memory.chunks.begin_move(moved.id);
            memory.aliases.break_all_of(moved.id);
        }
        for (&(span, moved), &handle) in self.plan.maps.iter().zip(handles) {
            if let Some(moved) = moved {
                memory.chunks.finish_move(moved.id, self.reservation, span);
                memory.count_chunk(moved.id, true);
            } else {
                memory.add_chunk(
                    self.reservation,
                    span,
                    Physical::Chunk(handle, self.plan.flags_at(span, self.flags)),
                );
            }
        }
    }

    /// One of `blocks` is in the reservation.
    fn finish(self, heap: &mut Heap, blocks: &[BlockId], request: Request) {
        let near = blocks.iter().find(|&&id| heap.blocks().tag(id).reservation == self.reservation);
        if let Some(&near) = near {
            let state = fences::spare_state(heap, request);
            heap.memory.apply_free(self.plan.spare.iter().map(|&span| Edit { near, span, state }));
        }

        // `cuMemUnmap` doesn't wait for the work that still uses the old addresses.
        let stale = self.moving.into_iter().map(|it| heap.memory.blocks.commit(it, State::Stale));
        let stale = SmallVec::from_iter(stale);
        if self.plan.moves_busy_chunks {
            heap.streams.defer(request.stream, Deferred::Stale(stale));
        } else {
            stale.into_iter().for_each(|id| heap.memory.release_stale(id));
        }
    }
}

fn fill_steps(memory: &Memory, plan: &FillPlan, flags: ChunkFlags) -> Vec<MapStep> {
    let tag = memory.blocks.tag(plan.target.near);
    let steps = plan.maps.iter().map(|&(span, moved)| MapStep {
        mapping: memory.mapping_at(tag.reservation, span),
        source: moved.map_or(Source::New(tag.pool.class(), plan.flags_at(span, flags)), |it| {
            existing(memory, it.id)
        }),
    });
    steps.collect()
}

/// `steps` has those of the fill.
fn add_alias_steps(memory: &Memory, plan: &AliasPlan, steps: &mut Vec<MapStep>) {
    let reservation = memory.blocks.tag(plan.place.near).reservation;
    let filled =
        BTreeMap::from_iter(steps.iter().enumerate().map(|(index, it)| (it.mapping.span, index)));
    for (span, home) in plan.slots() {
        let source = match filled.get(&home) {
            Some(&index) => Source::Step(index),
            None => existing(memory, chunk_at(memory, home)),
        };
        steps.push(MapStep { mapping: memory.mapping_at(reservation, span), source });
    }
}

fn add_alias(memory: &mut Memory, plan: &AliasPlan, place: Claim) -> AliasId {
    let slots = plan.slots().map(|(span, home)| Slot { span, chunk: chunk_at(memory, home) });
    let slots = Vec::from_iter(slots);
    memory.recorder.count_aliased(slots.len());
    let lowest = memory.blocks.commit(place, State::Aliased);
    memory.aliases.insert(plan.place.span, lowest, slots)
}

fn chunk_at(memory: &Memory, home: Span) -> ChunkId {
    memory.chunks.within(home).next().expect("the plan names a chunk")
}

fn existing(memory: &Memory, id: ChunkId) -> Source {
    let Physical::Chunk(handle, _) = memory.chunks[id].physical else {
        unreachable!("a pool that is awake has all its chunks")
    };
    Source::Existing(handle)
}
