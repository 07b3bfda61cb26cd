//! The recorder against sums over a list of blocks.

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::stats::SizeClass;
use crate::tables::Recorder;
use crate::types::{BlockRecord, ChunkKind, DriverEvent, PoolPart};
use crate::units::{Address, Span};

const HELD: usize = 1 << 30;

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut recorder, mut blocks) = (Recorder::default(), Vec::<BlockRecord>::new());
    recorder.count_driver(
        [DriverEvent::Created(ChunkKind::on_device(SizeClass::Large), HELD)],
        Default::default(),
    );
    let (mut live, mut peak, mut allocated, mut freed) = (0, 0, 0, 0);
    let count = |recorder: &mut Recorder, block, is_live| {
        recorder.count_live(block, is_live);
        recorder.count_active(block, is_live);
    };
    while let Some(operation) = choices.operation(8) {
        match operation {
            0 => (peak, ()) = (live, recorder.reset_peaks()),
            1 => (allocated, freed, ()) = (0, 0, recorder.reset_totals()),
            2..=4 => {
                let requested = 1 + 7 * choices.below(256);
                let class = if choices.flag() { SizeClass::Small } else { SizeClass::Large };
                let span = Span::at(Address(512), requested.next_multiple_of(512));
                let block = BlockRecord {
                    id: IntervalId(0),
                    span,
                    pool: PoolPart::GENERAL.sized(class),
                    requested,
                };
                count(&mut recorder, block, true);
                blocks.push(block);
                (live, allocated) = (live + span.len(), allocated + span.len());
            }
            _ => {
                let Some(block) = choices.take(&mut blocks) else { continue };
                count(&mut recorder, block, false);
                (live, freed) = (live - block.span.len(), freed + block.span.len());
            }
        }
        peak = peak.max(live);
        let stats = recorder.stats(0, 0);
        for all in [stats.allocated_bytes.all, stats.active_bytes.all] {
            assert_eq!(
                [all.current, all.peak, all.allocated, all.freed],
                [live, peak, allocated, freed]
            );
        }
        let small = blocks.iter().filter(|it| it.pool.class() == SizeClass::Small).count();
        let requested = blocks.iter().map(|it| it.requested).sum();
        assert_eq!(
            (stats.allocation.small_pool.current, stats.breakdown.requested),
            (small, requested)
        );
        assert_eq!(stats.breakdown.releasable, HELD - live);
    }
}
