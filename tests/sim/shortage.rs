//! What the out-of-memory error says. Each piece of advice is followed, and must work.

use cuvmm::sim::SimConfig;
use cuvmm::{Allocator, Backend, Builder, Error};

use crate::rebalance::strand;
use crate::rig::*;

fn on_device(mib: usize, settings: Builder) -> Rig {
    Rig::new(SimConfig::default().device_bytes(mib * MIB), settings)
}

fn advice(text: &str) -> &str {
    text.lines().last().unwrap()
}

#[test]
fn it_accounts_for_each_byte_of_the_device() {
    let rig = on_device(1024, Allocator::builder().chunk_size(8 * MIB).history(9));
    let outsider = Allocator::builder().simulated(&rig.sim).chunk_size(8 * MIB).build().unwrap();
    let _theirs = outsider.allocate(96 * MIB, &outsider.default_stream()).unwrap();
    let (lane, busy) = (rig.lane(), rig.lane());
    let weights = rig.pool("weights\n").keep_in_place(true).build().unwrap();
    let _live = [
        rig.labelled("layers", || rig.take_in(&weights, 504 * MIB, &lane)),
        rig.take(10 * MIB, &lane),
    ];
    rig.give(rig.take_in(&weights, 16 * MIB, &lane), &lane);
    let _graph = rig.graph_of(&lane, || rig.cycle(32 * MIB, &lane));
    let shared = rig.take(38 * MIB, &lane);
    rig.share(&shared, &lane, &busy);
    rig.free(shared).unwrap();
    lane.queue.finish();
    let _last = rig.take(2 * MIB, &lane);

    let text = rig.refused(2 * GIB, &lane).to_string();
    let expected = format!(
        r#"out of memory on device 0: asked for 2.00 GiB. The device's 1.00 GiB are:
   12.00 MiB  live
  504.00 MiB  live in the pool "weights\n"
    6.00 MiB  stranded in partly used chunks
   38.00 MiB  freed, and waiting for the stream {:#x}
   32.00 MiB  kept for the graphs of the pool "graph"
   16.00 MiB  free, and kept in place by the pool "weights\n"
   96.00 MiB  outside cuvmm: the driver, libraries and other processes
  320.00 MiB  free
The largest groups of live blocks are:
  504.00 MiB  1 block from "layers" at tests/sim/shortage.rs:"#,
        busy.queue.handle()
    );
    assert!(text.starts_with(&expected), "{text}");
    assert!(text.contains("12.00 MiB  2 blocks from an unknown place"), "{text}");
    drop(outsider);
}

#[test]
fn a_setting_that_it_names_makes_the_request_fit() {
    let builder = Allocator::builder;
    for (device, settings, bytes, named) in [
        (1024, builder().limit(200 * MIB), 150 * MIB, "limit:250MiB"),
        (
            1024,
            builder().per_process_memory_fraction(0.2),
            150 * MIB,
            "per_process_memory_fraction:0.245",
        ),
        (1024, builder().limit(200 * MIB).backend(Backend::Fallback), 150 * MIB, "limit:263MiB"),
        (1024, builder().limit(200 * MIB), GIB, "overflow:924MiB"),
        (1024, builder().overflow(64 * MIB), GIB, "overflow:116MiB"),
        (
            512,
            builder().roundup_power2_divisions(2),
            260 * MIB + MIB * 125,
            "roundup_power2_divisions:1",
        ),
    ] {
        let rig = on_device(device, settings);
        let lane = rig.lane();
        let _kept = [rig.take(96 * MIB, &lane), rig.take(4 * MIB, &lane)];
        let text = rig.refused(bytes, &lane).to_string();
        let setting = advice(&text).split('`').nth(1).unwrap_or(&text);
        assert!(setting.starts_with(named), "{text}");
        rig.configure(setting).unwrap();
        rig.cycle(bytes, &lane);
    }
}

#[test]
fn it_says_when_rounding_to_granules_is_the_cause() {
    let rig = on_device(1024, Allocator::builder().per_process_memory_fraction(0.1));
    let text = rig.refused(GIB / 10, &rig.lane()).to_string();
    assert!(text.contains("granules of 2.00 MiB, so the request needs 104.00 MiB"), "{text}");
    assert!(advice(&text).contains("`per_process_memory_fraction:0.102`"), "{text}");
}

#[test]
fn a_rebalance_is_advised_only_where_it_frees_enough() {
    let rig = on_device(256, Allocator::builder().chunk_size(8 * MIB));
    let lane = rig.lane();
    let _kept = strand(&rig, &lane);
    assert!(!rig.refused(193 * MIB, &lane).to_string().contains("rebalance"));
    assert!(advice(&rig.refused(192 * MIB, &lane).to_string()).contains("`rebalance()`"));
    rebalance(&rig).unwrap();
    rig.cycle(192 * MIB, &lane);
}

#[test]
fn a_pool_is_named_where_its_terms_are_in_the_way() {
    let (rig, limit) = (on_device(256, Allocator::builder()), 20 * MIB);
    let (lane, pool) = (rig.lane(), rig.pool("a").limit(limit).build().unwrap());
    let text = pool.allocate(29 * MIB, &lane.stream).unwrap_err().to_string();
    assert_eq!(advice(&text), r#"It would fit if the pool "a" had a limit of 30 MiB."#);

    let kept = rig.pool("b").keep_in_place(true).build().unwrap();
    rig.give(rig.take_in(&kept, 200 * MIB, &lane), &lane);
    let text = rig.refused(100 * MIB, &lane).to_string();
    assert_eq!(advice(&text), r#"It would fit after a trim of the pool "b"."#);
    kept.trim().unwrap();
    rig.cycle(100 * MIB, &lane);
}

#[test]
fn overflow_is_not_advised_where_the_driver_or_the_host_has_none() {
    let device = SimConfig::default().device_bytes(GIB);
    for device in [device.driver_version(12000), device.host_bytes(MIB)] {
        let rig = Rig::new(device, Allocator::builder());
        let lane = rig.lane();
        assert_eq!(
            advice(&rig.refused(2 * GIB, &lane).to_string()),
            "A request for 1008 MiB would fit."
        );
        let _kept = rig.take(1008 * MIB, &lane);
        assert!(advice(&rig.refused(GIB, &lane).to_string()).starts_with("No setting would"));
    }
}

#[test]
fn a_snapshot_is_written_under_the_processs_own_name() {
    let folder = tempfile::Builder::new().prefix("My Runs").tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    let rig = on_device(
        256,
        Allocator::builder().config(&format!("SNAPSHOT_ON_OOM={} # why", path("OOM.pickle"))),
    );
    rig.configure(&rig.settings()).unwrap();
    let (text, own) = (
        rig.refused(GIB, &rig.lane()).to_string(),
        path(&format!("OOM.{}.pickle", std::process::id())),
    );
    assert!(text.contains(&format!("A snapshot is in {own:?}.")), "{text}");
    assert_eq!(std::fs::read(own).unwrap()[0], 0x80);

    for (value, cause) in [
        (path("absent/a.pickle"), "no such folder"),
        (path(""), "it is a folder"),
        (path("run#1.pickle"), "`#`"),
        ("~/a.pickle".into(), "home folder"),
        ("a.pickle limit:1GiB".into(), "put a comma"),
        ("true".into(), "expected a file"),
    ] {
        let refusal = rig.configure(&format!("snapshot_on_oom:{value}")).unwrap_err();
        assert!(
            matches!(refusal, Error::InvalidSetting { .. }) && refusal.to_string().contains(cause),
            "{refusal}"
        );
    }
    drop(folder);
    assert!(rig.refused(GIB, &rig.lane()).to_string().contains("can't be written"));
}
