//! Describing every segment and block.

use super::Pools;
use super::labels::{Label, State};
use crate::interval_map::IntervalId;
use crate::snapshot::{BlockState, Segment, SegmentBlock, Snapshot};
use crate::stats::SizeClass;
use crate::units::Span;

impl Pools {
    pub fn snapshot(&self) -> Snapshot {
        let mut segments = Vec::new();
        for chain in self.blocks.chains() {
            let Label { pool, .. } = self.blocks.map().value(chain.lowest);
            let blocks: Vec<_> = if self.private.is_asleep(pool) {
                self.backing.units_in(chain.span).map(not_yet_put_away).collect()
            } else {
                self.blocks.chain(chain.lowest).filter_map(|id| self.describe(id)).collect()
            };
            let runs = blocks.chunk_by(|low, high| low.address + low.size as u64 == high.address);
            segments.extend(runs.map(|run| Segment {
                address: run[0].address,
                size: run.iter().map(|block| block.size).sum(),
                pool: pool.id().number().0,
                pool_name: self.private.of(pool.id()).map(|it| it.terms.name.clone()),
                is_kept: self.private.is_kept(pool),
                is_small: pool.class() == SizeClass::Small,
                blocks: run.to_vec(),
            }));
        }
        segments.sort_unstable_by_key(|segment| segment.address);
        Snapshot {
            device: self.backing.device.ordinal,
            backend: self.backing.kind.backend(),
            settings: self.settings_in_force(),
            segments,
            history: self.backing.history.entries(),
        }
    }

    /// `None` for addresses that have no memory of their own.
    fn describe(&self, id: IntervalId) -> Option<SegmentBlock> {
        let (span, state) = (self.blocks.map().span(id), self.blocks.map().value(id).state);
        let handle = |stream| self.streams.key(stream).map(|key| key.handle());
        let (shown, stream) = match state {
            State::Live(stream) | State::Tied(stream) => (BlockState::Allocated, handle(stream)),
            State::Pending => (BlockState::PendingFree, self.ties.get(&id).map(|ties| ties.home)),
            State::Cached(stream, _) => (BlockState::Free, handle(stream)),
            State::Idle => (BlockState::Free, None),
            State::Hole | State::Vacated | State::Claimed => return None,
        };
        Some(SegmentBlock {
            address: span.start.0,
            size: span.len(),
            requested_size: if state.is_taken() { self.books.requested(id) } else { 0 },
            state: shown,
            stream,
            origin: self.backing.history.origin_of(span.start.0),
        })
    }
}

fn not_yet_put_away(chunk: Span) -> SegmentBlock {
    let (address, size, state, origin) =
        (chunk.start.0, chunk.len(), BlockState::Free, Default::default());
    SegmentBlock { address, size, requested_size: 0, state, stream: None, origin }
}
