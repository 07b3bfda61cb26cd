//! The backing against the simulated driver's own count, while calls fail.

use std::sync::Arc;

use super::choices::Choices;
use crate::backing::{Backing, Kind, MapStep, Mapping, Release, Source};
use crate::driver::sim::{Calls, Fault, SimDriver};
use crate::driver::{ChunkFlags, Device, RawChunk};
use crate::types::{ChunkKind, SizePool};
use crate::units::{MIB, Span};

const GRANULE: usize = 2 * MIB;
const SLOTS: usize = 8;
const POOL: SizePool = SizePool::GENERAL_LARGE;
const UNKNOWN: u32 = 999;

pub(super) fn run(choices: &mut Choices<'_>) {
    let sim = SimDriver::default();
    let device = Device::open(Arc::new(sim.clone()), 0).unwrap();
    let mut backing = Backing::new(device, Kind::Vmm { granule: GRANULE });
    let whole = backing.reserve(SLOTS * GRANULE, SLOTS * GRANULE, GRANULE).unwrap();
    let span = |slot| Span::at(whole.start + slot * GRANULE, GRANULE);
    let mapping = |slot| Mapping { span: span(slot), pool: POOL.id(), reservation: whole.start };
    let new = Source::New(POOL.class(), ChunkFlags::default());

    let mut slots = [None::<RawChunk>; SLOTS];
    while let Some(operation) = choices.operation(7) {
        let full = choices.pick((0..SLOTS).filter_map(|slot| Some((slot, slots[slot]?))));
        match (operation, full) {
            (0..=2, _) => {
                let empty = Vec::from_iter(
                    (0..SLOTS).filter(|&slot| slots[slot].is_none() && choices.flag()),
                );
                let moved = full.filter(|_| operation == 0 && !empty.is_empty());
                let sources =
                    moved.map(|(_, it)| Source::Existing(it)).into_iter().chain([new; SLOTS]);
                let steps = empty
                    .iter()
                    .zip(sources)
                    .map(|(&slot, source)| MapStep { mapping: mapping(slot), source });
                if let Ok(chunks) = backing.map(&Vec::from_iter(steps)) {
                    empty
                        .into_iter()
                        .zip(chunks)
                        .for_each(|(slot, chunk)| slots[slot] = Some(chunk));
                    if let Some((old, _)) = moved {
                        backing.release(Release::Mapping(mapping(old)));
                        slots[old] = None;
                    }
                }
            }
            (3 | 4, Some((slot, chunk))) => {
                backing.release(Release::Chunk(
                    mapping(slot),
                    chunk,
                    ChunkKind::on_device(POOL.class()),
                ));
                slots[slot] = None;
            }
            (5, _) => sim.inject(
                Fault::new(Calls::all() - Calls::CONTEXT, UNKNOWN)
                    .after(choices.below(8) as u64)
                    .once(),
            ),
            _ if backing.flush().is_ok() => {
                assert_eq!(sim.mappings().len(), slots.iter().flatten().count())
            }
            _ => {}
        }
        let (mappings, kept) = (sim.mappings(), (0..SLOTS).filter(|&slot| slots[slot].is_some()));
        assert!(
            kept.clone().all(|slot| mappings.contains(&(span(slot).start.0..span(slot).end.0)))
        );
        assert_eq!(backing.ledger.held(), kept.count() * GRANULE + backing.queued_bytes());
        assert_eq!(backing.ledger.held(), sim.ledger().physical.current);
    }

    sim.clear_faults();
    for (slot, chunk) in (0..SLOTS).filter_map(|slot| Some((slot, slots[slot]?))) {
        backing.release(Release::Chunk(mapping(slot), chunk, ChunkKind::on_device(POOL.class())));
    }
    backing.release(Release::Reservation(whole));
    drop(backing);
    assert!(sim.ledger().is_empty() && sim.violations().is_empty());
}
