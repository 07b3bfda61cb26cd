//! Reporting on the heap: its statistics, and a snapshot.

use std::collections::HashMap;

use super::state::Heap;
use crate::backend::Backend;
use crate::settings::Settings;
use crate::snapshot::{BlockState, History, Segment, SegmentBlock, Snapshot};
use crate::stats::{SizeClass, Stats};
use crate::tables::{Layout, State};
use crate::types::{BlockId, StreamId};
use crate::units::Span;

pub(crate) fn stats(Heap { memory, .. }: &Heap) -> Stats {
    let kept = memory.pools.kept();
    memory.recorder.stats(kept.free(), kept.inactive_split as usize)
}

/// They name the backend that was chosen.
pub(crate) fn settings_in_force(heap: &Heap) -> Settings {
    let mut settings = heap.settings().clone();
    settings.backend = Some(backend(heap));
    settings
}

/// What a snapshot is built from. Taking it copies flat arrays, so the lock is soon free again.
pub(crate) struct HeapCopy {
    device: usize,
    backend: Backend,
    settings: Settings,
    layout: Layout,
    reservations: Vec<ReservationCopy>,
    /// By stream, and `None` for one that is closed.
    stream_handles: Vec<Option<u64>>,
    /// Those of the pending blocks' streams.
    pending_handles: Vec<(BlockId, u64)>,
    history: History,
    /// The addresses, in aliases too, that have the host's memory behind them. Lowest first.
    on_host: Vec<Span>,
}

struct ReservationCopy {
    lowest: BlockId,
    pool_name: Option<String>,
    is_kept: bool,
    /// If its pool is asleep, the chunks that have not been evicted.
    resident: Option<Vec<Span>>,
}

impl HeapCopy {
    pub fn of(heap @ Heap { memory, streams, .. }: &Heap) -> Self {
        let copy = |id| {
            let pool = memory.pool_of(id);
            let resident = || memory.resident_in(id).map(|it| memory.chunks[it].span).collect();
            ReservationCopy {
                lowest: memory.blocks.reservation(id).lowest,
                pool_name: memory.pools.get(pool.id()).map(|it| it.options.name.clone()),
                is_kept: memory.pools.is_kept(pool.part()),
                resident: memory.pools.is_asleep(pool.id()).then(resident),
            }
        };
        Self {
            device: heap.device.ordinal,
            backend: backend(heap),
            settings: settings_in_force(heap),
            layout: heap.blocks().clone(),
            reservations: memory.blocks.reservations().map(copy).collect(),
            stream_handles: streams
                .table
                .ids()
                .map(|id| Some(streams.table.key(id)?.handle()))
                .collect(),
            pending_handles: heap.holds.handles(),
            history: memory.recorder.history.clone(),
            on_host: memory.mappings_on_host(),
        }
    }

    pub fn into_snapshot(self) -> Snapshot {
        let (pending, mut segments) =
            (HashMap::from_iter(self.pending_handles.iter().copied()), Vec::new());
        for ReservationCopy { lowest, pool_name, is_kept, resident } in &self.reservations {
            let blocks: Vec<_> = match resident {
                Some(chunks) => chunks.iter().map(|&chunk| self.free_block(chunk)).collect(),
                None => {
                    self.layout.from(*lowest).filter_map(|id| self.describe(id, &pending)).collect()
                }
            };
            let pool = self.layout.pool(*lowest);
            let runs = blocks.chunk_by(|low, high| low.address + low.size as u64 == high.address);
            segments.extend(runs.map(|run| Segment {
                address: run[0].address,
                size: run.iter().map(|block| block.size).sum(),
                pool: pool.id().0,
                pool_name: pool_name.clone(),
                is_kept: *is_kept,
                is_small: pool.class() == SizeClass::Small,
                blocks: run.to_vec(),
            }));
        }
        segments.sort_unstable_by_key(|segment| segment.address);
        let (settings, history) = (self.settings.to_string(), self.history.entries());
        Snapshot { device: self.device, backend: self.backend, settings, segments, history }
    }

    /// `None` for addresses that have no memory of their own.
    fn describe(&self, id: BlockId, pending: &HashMap<BlockId, u64>) -> Option<SegmentBlock> {
        let free = self.free_block(self.layout.span(id));
        let handle = |stream: StreamId| self.stream_handles[stream.0 as usize];
        let (state, stream) = match self.layout.state(id) {
            State::Live(stream) | State::LiveWithHolds(stream) => {
                (BlockState::Allocated, handle(stream))
            }
            State::Pending => (BlockState::PendingFree, pending.get(&id).copied()),
            State::Cached(stream, _) => {
                return Some(SegmentBlock { stream: handle(stream), ..free });
            }
            State::Lent => return None,
            other => return other.has_memory().then_some(free),
        };
        let (requested_size, origin) = (self.layout.requested(id), self.history.origin_of(id));
        Some(SegmentBlock { requested_size, state, stream, origin, ..free })
    }

    fn free_block(&self, span: Span) -> SegmentBlock {
        let from = &self.on_host[self.on_host.partition_point(|it| it.end <= span.start)..];
        let overflow_size = from.iter().map_while(|it| it.overlap(span)).map(Span::len).sum();
        let (address, size, state, origin) =
            (span.start.0, span.len(), BlockState::Free, Default::default());
        SegmentBlock {
            address,
            size,
            requested_size: 0,
            state,
            stream: None,
            origin,
            overflow_size,
        }
    }
}

fn backend(heap: &Heap) -> Backend {
    heap.memory.policy.granule().map_or(Backend::Fallback, |_| Backend::Vmm)
}
