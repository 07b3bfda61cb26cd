//! Placing, merging and counting blocks.

use cuvmm::{Allocator, Backend, Error};

use crate::rig::*;

#[test]
fn neighbours_from_chunks_mapped_at_different_times_serve_one_request() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let low = rig.take(100 * MIB, &lane);
    let created = rig.stats().chunks.created;
    let high = rig.take(60 * MIB, &lane);
    assert!(rig.stats().chunks.created > created);
    let (_wall, address) = (rig.take(8 * MIB, &lane), low.address());

    let joint = rig.without_driver_calls(|| {
        rig.give(high, &lane);
        rig.give(low, &lane);
        rig.take(160 * MIB, &lane)
    });
    assert_eq!(joint.address(), address);
}

#[test]
fn the_smallest_gap_that_fits_is_taken_and_then_the_lowest() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        let gaps = [90, 30, 20, 30].map(|kib| (rig.take(kib * KIB, &lane), rig.take(1, &lane)).0);
        let addresses = gaps.each_ref().map(|gap| gap.address());
        gaps.into_iter().rev().for_each(|gap| rig.give(gap, &lane));

        let taken = [25, 25, 25, 20].map(|kib| rig.take(kib * KIB, &lane).address());
        assert_eq!(taken, [1, 3, 0, 2].map(|gap| addresses[gap]));
    }
}

#[test]
fn blocks_are_aligned_to_512_bytes_or_as_asked() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        for align in (0..=30).map(|power| 1 << power) {
            for bytes in [1, 3 * MIB + 1] {
                let block = rig.allocate_aligned(bytes, align, &lane.stream).unwrap();
                assert_eq!(block.address() % align.max(512) as u64, 0);
                lane.queue.write(block.address(), bytes, 1);
            }
        }
    }
}

#[test]
fn a_large_alignment_costs_addresses_and_not_memory() {
    let rig = Rig::with(Allocator::builder().limit(16 * MIB));
    let lane = rig.lane();
    let _blocks = [0; 4].map(|_| rig.allocate_aligned(4 * MIB, GIB, &lane.stream).unwrap());
    assert_eq!(rig.held(), 16 * MIB);
}

#[test]
fn a_bad_alignment_is_refused() {
    let rig = Rig::on(Backend::Vmm);
    for align in [0, 3, 768, 1 << 63, usize::MAX] {
        let refusal = rig.allocate_aligned(8, align, &rig.default_stream());
        assert!(matches!(refusal, Err(Error::InvalidAlignment(it)) if it == align));
    }
}

#[test]
fn bytes_are_counted_as_requested_as_rounded_and_as_held() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let (first, _second) = (rig.take(1000, &lane), rig.take(1, &lane));
    rig.give(first, &lane);
    let stats = rig.without_driver_calls(|| rig.stats());
    let gauges = [stats.requested_bytes.all, stats.allocated_bytes.all, stats.reserved_bytes.all];
    assert_eq!(
        gauges.map(|it| (it.current, it.peak)),
        [(1, 1001), (512, 1536), (2 * MIB, 2 * MIB)]
    );
}

#[test]
fn impossible_and_empty_requests_leave_the_allocator_working() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let lane = rig.lane();
        rig.cycle(GIB, &lane);
        assert_eq!(rig.refused(80 * GIB + 1, &lane).requested, 80 * GIB + 1);
        assert_eq!(rig.refused(usize::MAX, &lane).requested, usize::MAX);
        rig.without_driver_calls(|| {
            let empty = rig.allocate(0, &lane.stream).unwrap();
            assert_eq!((empty.address(), empty.len(), empty.is_empty()), (0, 0, true));
            rig.free(empty).unwrap();
            rig.cycle(GIB, &lane);
        });
    }
}

#[test]
fn another_allocators_block_is_handed_back() {
    let (rig, other) = (Rig::on(Backend::Vmm), Rig::on(Backend::Vmm));
    let (lane, other_lane) = (rig.lane(), other.lane());
    let _own = rig.take(512, &lane);
    let Err(Error::ForeignBlock(block)) = rig.free(other.take(512, &other_lane)) else { panic!() };
    other.give(block, &other_lane);
    assert_eq!(
        (rig.stats().allocated_bytes.all.current, other.stats().allocated_bytes.all.current),
        (512, 0)
    );
}

#[test]
fn the_fallback_never_merges_two_segments() {
    let rig = Rig::on(Backend::Fallback);
    let lane = rig.lane();
    let (low, high) = (rig.take(64 * MIB, &lane), rig.take(64 * MIB, &lane));
    assert_eq!(high.address(), low.address() + low.len() as u64);
    rig.give(low, &lane);
    rig.give(high, &lane);
    rig.cycle(128 * MIB, &lane);
    assert_eq!(rig.held(), 256 * MIB);
}
