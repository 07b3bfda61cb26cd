//! The statistics' forms and meanings. The model checks their values after every kind of step.

use cuvmm::{Allocator, Backend, Gauge};

use crate::moves::fragment;
use crate::rig::*;

fn figures(gauge: Gauge) -> [usize; 4] {
    [gauge.current, gauge.peak, gauge.allocated, gauge.freed]
}

/// Makes every statistic rise, and every gauge fall again.
fn exercise(rig: &Rig) {
    let (lane, user) = (rig.lane(), rig.lane());
    let mut blocks = Vec::from(fragment(rig, &lane));
    blocks.extend([GIB, 8, 3 * MIB].map(|bytes| rig.take(bytes, &lane)));
    rig.share(&blocks[0], &lane, &user);
    rig.refused(900 * MIB, &lane);
    blocks.into_iter().for_each(|block| rig.give(block, &lane));
    rig.graph_of(&lane, || {
        (rig.cycle(MIB, &lane), rig.cublas_workspace(HANDLE, &lane.stream).unwrap())
    });
    rig.release_cublas_workspaces(HANDLE);
    let pool = rig.pool("a").build().unwrap();
    let sleeper = rig.take_in(&pool, MIB, &lane);
    sleep(&pool, cuvmm::Contents::Discard).and_then(|()| rig.free(sleeper)).unwrap();
    rig.cycle(GIB, &user);
    rig.cycle(2 * GIB, &lane);
    rig.configure("overflow:1GiB").unwrap();
    rig.cycle(2 * GIB + MIB, &lane);
    rig.trim().unwrap();
}

#[test]
fn each_reset_covers_every_statistic_and_leaves_the_other_kind_alone() {
    let rig = Rig::with(Allocator::builder().limit(2 * GIB));
    exercise(&rig);
    let _survivor = rig.take(100, &rig.lane());
    let before = rig.stats().flat();
    let current = |key: &str| before[&key.replace(".peak", ".current")];
    for (key, &value) in before.iter().filter(|(key, _)| !key.ends_with(".current")) {
        assert!(
            value > if key.ends_with(".peak") && !key.contains("small") { current(key) } else { 0 },
            "{key}"
        );
    }

    rig.reset_peak_stats();
    let after = rig.stats().flat();
    assert!(before.iter().all(|(key, _)| after[key] == current(key)));
    rig.reset_accumulated_stats();
    for (key, value) in rig.stats().flat() {
        let is_kept = key.ends_with(".current") || key.ends_with(".peak");
        assert_eq!(value, if is_kept { after[&key] } else { 0 }, "{key}");
    }
}

#[test]
fn the_flat_form_has_pytorchs_keys() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let _blocks = [100, 3 * MIB].map(|bytes| rig.take(bytes, &lane));
    let flat = rig.stats().flat();
    let names = "allocation segment active inactive_split allocated_bytes reserved_bytes \
                 active_bytes inactive_split_bytes requested_bytes";
    let expected = [
        [1, 1],
        [1, 1],
        [1, 1],
        [1, 1],
        [512, 3 * MIB],
        [2 * MIB, 4 * MIB],
        [512, 3 * MIB],
        [2 * MIB - 512, MIB],
        [100, 3 * MIB],
    ];
    for (name, [small, large]) in names.split(' ').zip(expected) {
        for (pool, value) in [("all", small + large), ("small_pool", small), ("large_pool", large)]
        {
            let found = ["current", "peak", "allocated", "freed"]
                .map(|it| flat[&format!("{name}.{pool}.{it}")] as usize);
            assert_eq!(found, [value, value, value, 0], "{name}.{pool}");
        }
    }
    let counts = ["num_alloc_retries", "num_ooms", "num_device_alloc", "num_device_free"];
    assert_eq!(counts.map(|key| flat[key]), [0, 0, 3, 0]);
}

#[test]
fn allocated_bytes_fall_at_the_free_and_requested_bytes_when_it_completes() {
    let rig = Rig::on(Backend::Vmm);
    let (home, user, bytes) = (rig.lane(), rig.lane(), GIB - 1);
    let block = rig.take(bytes, &home);
    rig.share(&block, &home, &user);
    rig.give(block, &home);
    let gauges = || {
        let stats = rig.stats();
        [stats.allocated_bytes.all, stats.requested_bytes.all, stats.pending_bytes].map(figures)
    };
    assert_eq!(gauges(), [[0, GIB, GIB, GIB], [bytes, bytes, bytes, 0], [GIB, GIB, GIB, 0]]);
    rig.trim().unwrap();
    assert_eq!(gauges(), [[0, GIB, GIB, GIB], [0, bytes, bytes, bytes], [0, GIB, GIB, GIB]]);
}

#[test]
fn a_request_counts_as_retried_once_however_often_it_waits() {
    let rig = Rig::with(Allocator::builder().limit(3 * GIB));
    let lanes = [0; 4].map(|_| rig.lane());
    lanes[1..].iter().for_each(|lane| _ = rig.cycle(GIB, lane));
    rig.cycle(3 * GIB, &lanes[0]);
    rig.refused(usize::MAX, &lanes[0]);
    let stats = rig.stats();
    assert_eq!((rig.sim.ledger().waits, stats.num_alloc_retries, stats.num_ooms), (3, 1, 1));
}

#[test]
fn the_table_accounts_for_every_physical_byte() {
    let rig = Rig::with(Allocator::builder().roundup_power2_divisions(4).chunk_size(32 * MIB));
    let (lane, user) = (rig.lane(), rig.lane());
    let _graph = rig.graph_of(&lane, || rig.cycle(64 * MIB, &lane));
    let [_live, pending, cached, _edge] = [1200, 128, 256, 8].map(|mib| rig.take(mib * MIB, &lane));
    rig.share(&pending, &lane, &user);
    [pending, cached].into_iter().for_each(|block| rig.give(block, &lane));
    let table = "  requested by live blocks           1.18 GiB   68.6%
+ rounding                          80.00 MiB    4.5%
+ pending frees                    128.00 MiB    7.3%
+ free in partly used chunks        24.00 MiB    1.4%
+ free, and kept in place           64.00 MiB    3.6%
+ cache, which a trim gives back   256.00 MiB   14.5%
= physical                           1.72 GiB  100.0%";
    assert_eq!(rig.stats().breakdown.to_string(), table);
    assert_eq!(rig.held(), 1760 * MIB);
}

#[test]
fn reading_calls_no_driver_with_ten_blocks_or_a_hundred_thousand() {
    for count in [10, 100_000] {
        let rig = Rig::on(Backend::Vmm);
        let stream = rig.default_stream();
        let blocks = Vec::from_iter((0..count).map(|_| rig.allocate(8, &stream).unwrap()));
        let before = rig.all_calls();
        assert_eq!(rig.stats().allocation.all.current, count);
        assert_eq!(rig.snapshot().segments[0].blocks.len(), count + 1);
        assert_eq!(rig.all_calls(), before);
        blocks.into_iter().for_each(|block| rig.free(block).unwrap());
    }
}

#[test]
fn looking_and_resetting_change_no_address() {
    let addresses = |seed, looks: bool| {
        let (rig, mut random) = (Rig::on(Backend::Vmm), fastrand::Rng::with_seed(seed));
        let (lanes, mut live) = ([rig.lane(), rig.lane()], Vec::new());
        let step = |step: usize| {
            if looks && step.is_multiple_of(50) {
                rig.reset_accumulated_stats();
                rig.reset_peak_stats();
                drop((rig.stats(), rig.snapshot(), rig.settings()));
            }
            if live.len() > 8 {
                rig.free(live.swap_remove(random.usize(..live.len()))).unwrap();
            }
            let stream = &lanes[step / 20 % 2].stream;
            live.push(rig.allocate(random.usize(MIB..200 * MIB), stream).unwrap());
            live[live.len() - 1].address()
        };
        Vec::from_iter((0..1000).map(step))
    };
    (0..4).for_each(|seed| assert!(addresses(seed, true) == addresses(seed, false), "{seed}"));
}

#[test]
fn one_statistic_can_be_read_by_each_flat_name_and_by_no_other() {
    let rig = Rig::with(Allocator::builder().limit(2 * GIB));
    exercise(&rig);
    let stats = rig.stats();
    stats.flat().into_iter().for_each(|(name, value)| assert_eq!(stats.get(&name), Some(value)));
    for name in ["", ".", "active", "active.all", "active.peak", "kept_bytes.all.peak", "chunks"] {
        assert_eq!(stats.get(name), None, "{name}");
    }
}
