//! The statistics and the observers, against the real driver.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use cudarc::driver::result;
use cuvmm::{Backend, MappedRange, Observer, ObserverResult};

use crate::card::*;

on_both_backends!(
    reserved_bytes_agree_with_the_driver,
    an_observer_can_read_each_range_when_it_hears_that_it_is_going,
);

/// Grows in both pools, moves chunks under queued work, and trims. Calls `look` after each step.
fn grow_move_and_trim(lane: &Lane, allocator: &cuvmm::Allocator, look: impl Fn()) {
    let fill = |bytes| {
        let filled = lane.fill(bytes).unwrap();
        look();
        filled
    };
    let pairs = [0; 4].map(|_| (fill(256 * MIB), [fill(33 * MIB + 8), fill(MIB)]));
    let walls = pairs.map(|(gap, walls)| {
        lane.check_and_free(gap);
        walls
    });
    lane.stall(200);
    let large = fill(GIB);
    assert_eq!(allocator.stats().chunks.moved > 0, allocator.backend() == Backend::Vmm);
    for filled in walls.into_iter().flatten().chain([large]) {
        allocator.trim().unwrap();
        look();
        lane.check_and_free(filled);
    }
    allocator.trim().unwrap();
    look();
}

fn reserved_bytes_agree_with_the_driver(backend: Backend) {
    let card = Card::take();
    let allocator = allocator(backend);
    let lane = card.lane(&allocator);
    let at_start = card.free_bytes();
    grow_move_and_trim(&lane, &allocator, || {
        assert_eq!(allocator.stats().reserved_bytes.all.current, at_start - card.free_bytes());
    });
    assert_eq!((card.wrong_words(), card.free_bytes()), (0, at_start));
}

/// Reads both ends of each granule that it hears of, and keeps their addresses.
#[derive(Clone, Default)]
struct Reader(Arc<Mutex<BTreeSet<u64>>>);

impl Reader {
    fn read(
        &self,
        range: &MappedRange,
        note: fn(&mut BTreeSet<u64>, u64) -> bool,
    ) -> ObserverResult {
        for granule in range.granules() {
            for address in [granule.start, granule.end - 1] {
                // SAFETY: one byte goes to a local. An address that is not mapped gives an error.
                unsafe { result::memcpy_dtoh_sync(&mut [0u8], address) }?;
            }
            assert!(note(&mut self.0.lock().unwrap(), granule.start));
        }
        Ok(())
    }
}

impl Observer for Reader {
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
        self.read(range, BTreeSet::insert)
    }

    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
        self.read(range, |known, address| known.remove(&address))
    }
}

fn an_observer_can_read_each_range_when_it_hears_that_it_is_going(backend: Backend) {
    let card = Card::take();
    let (allocator, reader) = (allocator(backend), Reader::default());
    let (lane, registration) = (card.lane(&allocator), allocator.observe(reader.clone()));
    grow_move_and_trim(&lane, &allocator, || registration.check().unwrap());
    let address = lane.fill(GIB).unwrap().block.address();
    assert!(reader.0.lock().unwrap().contains(&address));
    drop(lane);
    drop(allocator);
    registration.check().unwrap();
    assert!(reader.0.lock().unwrap().is_empty());
    // SAFETY: as above. This shows that a read which came too late would have been noticed.
    unsafe { result::memcpy_dtoh_sync(&mut [0u8], address) }.unwrap_err();
    assert_eq!(card.wrong_words(), 0);
}
