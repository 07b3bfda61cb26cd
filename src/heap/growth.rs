//! The heap's side of a plan that maps chunks: before the driver's calls, and after them.

use smallvec::SmallVec;

use super::state::{Deferred, Heap};
use super::{fast_path, fences};
use crate::backing::{ChunkOwner, MapStep};
use crate::driver::{ChunkFlags, RawChunk};
use crate::placement::MapPlan;
use crate::tables::{Claim, Edit, Physical, State};
use crate::types::{Allocation, Request, ReservationId};

/// A plan whose addresses and chunks are out of everyone else's reach, until it is committed or undone.
#[must_use]
pub(super) struct Growth {
    plan: MapPlan,
    reservation: ReservationId,
    target: Claim,
    moving: Vec<Claim>,
    pub steps: Vec<MapStep>,
    pub owner: ChunkOwner,
}

impl Growth {
    /// The chunks that the plan releases go now, and stay gone if it is undone.
    pub fn claim(heap: &mut Heap, plan: MapPlan, flags: ChunkFlags) -> Self {
        let memory = &mut heap.memory;
        let tag = memory.blocks.tag(plan.target.near);
        let target = memory.blocks.claim(plan.target.near, plan.target.span);
        let moving = memory.runs(plan.maps.iter().filter_map(|&(_, moved)| moved));
        let moving = moving.map(|(near, span)| memory.blocks.claim(near, span)).collect();
        memory.release(&plan.released);
        heap.are_fences_paused = true;

        let handle = |id| match memory.chunks[id].physical {
            Physical::Chunk(handle, _) => Some(handle),
            Physical::Segment(_) | Physical::Evicted => None,
        };
        let steps = plan
            .maps
            .iter()
            .map(|&(span, moved)| MapStep { span, chunk: moved.and_then(|it| handle(it.id)) });
        let start = memory.blocks.reservation(tag.reservation).span.start;
        // As a last resort the pool is the other one of the request's pair.
        let owner = ChunkOwner { pool: tag.pool, reservation: start, flags };
        Self { steps: steps.collect(), plan, reservation: tag.reservation, target, moving, owner }
    }

    /// The driver has refused, and has nothing more mapped than before.
    pub fn undo(self, heap: &mut Heap) {
        heap.are_fences_paused = false;
        self.moving.into_iter().chain([self.target]).for_each(|it| heap.memory.blocks.undo(it));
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
        self.update_chunks(heap, handles);
        let Self { plan, target, moving, owner, .. } = self;

        let near = heap.memory.blocks.allocate(target, request);
        let state = fences::spare_state(heap, request);
        heap.memory.blocks.apply(plan.spare.iter().map(|&span| Edit { near, span, state }));

        // `cuMemUnmap` doesn't wait for the work that still uses the old addresses.
        let stale = SmallVec::from_iter(
            moving.into_iter().map(|it| heap.memory.blocks.commit(it, State::Stale)),
        );
        if plan.moves_busy_chunks {
            heap.streams.defer(request.stream, Deferred::Stale(stale));
        } else {
            stale.into_iter().for_each(|id| heap.memory.release_stale(id));
        }

        // A graph's moves don't repeat, so they earn no slack.
        let taken = plan.maps.iter().filter_map(|(_, moved)| moved.as_ref()).chain(&plan.released);
        let taken = taken.filter(|_| !owner.pool.part().is_captured());
        heap.memory.usage.note_growth(held, taken.map(|it| it.span.len()).sum());
        fast_path::count_allocation(heap, heap.blocks().info(near), request.stream)
    }

    fn update_chunks(&self, Heap { memory, .. }: &mut Heap, handles: &[RawChunk]) {
        // The old addresses go first, so that the history never counts a chunk twice.
        for moved in self.plan.maps.iter().filter_map(|&(_, moved)| moved) {
            let from = memory.pool_of(memory.chunks[moved.id].reservation);
            memory.recorder.count_move(from.class(), self.owner.pool.class(), moved.span.len());
            memory.count_chunk(moved.id, false);
            memory.chunks.begin_move(moved.id);
        }
        for (&(span, moved), &handle) in self.plan.maps.iter().zip(handles) {
            if let Some(moved) = moved {
                memory.chunks.finish_move(moved.id, self.reservation, span);
                memory.count_chunk(moved.id, true);
            } else {
                memory.add_chunk(self.reservation, span, Physical::Chunk(handle, self.owner.flags));
            }
        }
    }
}
