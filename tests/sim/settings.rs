//! Settings: what each does, and how they are typed.

use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Builder, Error, Slack};

use crate::rig::*;

const DEFAULTS: &str = "backend:vmm,limit:none,slack:0.005,chunk_size:auto,\
    history:0,backtraces:false,exportable:false,roundup_power2_divisions:1,\
    per_process_memory_fraction:1,garbage_collection_threshold:none,max_split_size_mb:none,\
    overflow:none,snapshot_on_oom:none";

fn rig(text: &str) -> Rig {
    Rig::with(Allocator::builder().config(text))
}

/// The settings in force that are not the default.
fn changed(builder: Builder) -> String {
    let settings = Rig::with(builder).settings();
    assert_eq!(rig(&settings).settings(), settings, "it doesn't parse back");
    let is_default = |item: &&str| DEFAULTS.split(',').any(|default| default == *item);
    Vec::from_iter(settings.split(',').filter(|item| !is_default(item))).join(",")
}

fn allocated(rig: &Rig, bytes: usize) -> usize {
    let block = rig.allocate(bytes, &rig.default_stream()).unwrap();
    let allocated = rig.stats().allocated_bytes.all.current;
    rig.free(block).unwrap();
    allocated
}

#[test]
fn each_setting_is_the_same_by_builder_and_by_text() {
    assert_eq!(rig("").settings(), DEFAULTS);
    let new = Allocator::builder;
    for (builder, text) in [
        (new().backend(Backend::Fallback), "backend:fallback"),
        (new().expandable_segments(false), "backend:fallback"),
        (new().limit(8 * GIB), "limit:8GiB"),
        (new().overflow(8 * GIB), "overflow:8GiB"),
        (new().snapshot_on_oom("Full.pickle"), "snapshot_on_oom:Full.pickle"),
        (new().limit(1025), "limit:1025B"),
        (new().slack(Slack::Fraction(0.25)), "slack:0.25"),
        (new().config("slack:off"), "slack:0"),
        (new().config("slack:0").config("slack:auto"), ""),
        (new().slack(Slack::Unlimited), "slack:unlimited"),
        (new().chunk_size(32 * MIB), "chunk_size:32MiB"),
        (new().exportable(true), "exportable:true"),
        (new().history(1000), "history:1000"),
        (new().config("history:unlimited"), "history:18446744073709551615"),
        (
            new().roundup_power2_divisions_by_size(&[(32768, 2)], 8),
            "roundup_power2_divisions:[32768:2,>:8]",
        ),
        (new().roundup_power2_divisions(4), "roundup_power2_divisions:4"),
        (
            new().roundup_power2_divisions_by_size(&[(64, 8), (256, 2)], 4),
            "roundup_power2_divisions:[64:8,128:1,256:2,>:4]",
        ),
        (new().per_process_memory_fraction(0.5), "per_process_memory_fraction:0.5"),
        (new().garbage_collection_threshold(0.8), "garbage_collection_threshold:0.8"),
        (new().max_split_size_mb(128), "max_split_size_mb:128"),
        (new().config("limit:1G,slack:0").limit(2 * GIB).config("slack:0.5%"), "limit:2GiB"),
    ] {
        assert_eq!([changed(builder), changed(new().config(text))], [text; 2]);
    }
}

#[test]
fn a_text_is_taken_as_people_type_it() {
    for text in [
        "limit:512MiB,slack:0.05,max_split_size_mb:1024",
        " LIMIT : 512 mib , Slack: 5% ,Max_Split_Size_MB:1G, ",
        "\u{feff}limit=0.5G;slack=5e-2\r\nmax-split-size-mb=1_024\r\n",
        "'limit:536870912,,slack:.05,limit:512M,max_split_size_mb:1024.0,expandable_segments:True'",
        "limit:512M\r# CUVMM_CONF=limit:2GiB\rslack:5%,PYTORCH_ALLOC_CONF=max_split_size_mb:1024",
        "limit:512M # my cap\nslack:5%,max_split_size_mb:1024  # was slack:0",
        "limit:512M,expandable_segments_reserve_by_class:[a:0.25,b:8G],slack:5%,\
         throw_on_cudamalloc_oom:True,pinned_max_round_threshold_mb:1,max_split_size_mb:1024",
        "export PYTORCH_CUDA_ALLOC_CONF=\"limit:512Mi,slack:0.05,max_split_size_mb:1024\"",
    ] {
        let expected = "limit:512MiB,slack:0.05,max_split_size_mb:1024";
        assert_eq!(changed(Allocator::builder().config(text)), expected, "{text}");
    }
}

#[test]
fn what_cannot_apply_is_refused_by_name() {
    let long = "a".repeat(1 << 20);
    for (text, words) in [
        ("limt:8G", "`limt` is not known; the nearest is `limit`"),
        ("expandable_segment:True", "the nearest is `expandable_segments`"),
        ("max_split:64", "the nearest is `max_split_size_mb`"),
        ("pinned_use_cuda_host_registr:True", "the nearest is `pinned_use_cuda_host_register`"),
        ("\u{1b}[2J:1", "`\\u{1b}[2j` is not known"),
        ("limit", "`limit` has no value"),
        ("limit:8 gigs", "`limit` can't be `8 gigs`: `gigs` is not a unit"),
        ("limit:8G slack:0", "`limit` runs into the next"),
        ("roundup_power2_divisions:[256:2] limit:1G", "runs into the next"),
        ("expandable_segments_reserve_by_class:[a:0.5,limit:1G", "no `]`"),
        ("limit 8G", "lacks its colon: write `limit:8g`"),
        ("limit:20", "give it a unit"),
        ("chunk_size:16", "give it a unit"),
        ("history:true", "or `unlimited`"),
        ("pinned_use_cuda_host_register:True limit:1G", "runs into the next"),
        ("slack:0,05", "`05` is a number: a comma ends a setting"),
        ("limit:1G,limit:2G", "`limit` is given twice"),
        ("backend:vmm,expandable_segments:false", "`expandable_segments` contradicts `backend`"),
        (
            "expandable_segments:true,backend:fallback",
            "`backend` contradicts `expandable_segments`",
        ),
        ("expandable_segments:maybe", "`expandable_segments` can't be `maybe`"),
        ("backend:best", "expected auto, vmm or fallback"),
        ("chunk_size:0", "`chunk_size` must be more than 0"),
        ("chunk_size:1T", "`chunk_size` must be at most"),
        ("max_split_size_mb:0", "`max_split_size_mb` must be at least 20"),
        ("garbage_collection_threshold:0", "`garbage_collection_threshold` must be above 0"),
        ("garbage_collection_threshold:nan", "`garbage_collection_threshold` must be above 0"),
        ("per_process_memory_fraction:80", "`per_process_memory_fraction` must be a fraction"),
        ("history:-1", "`history` can't be `-1`"),
        ("roundup_power2_divisions:3", "a power of two, not by 3"),
        ("roundup_power2_divisions:[100:2]", "powers of two, not 100"),
        ("roundup_power2_divisions:[512:2,256:4]", "rising sizes"),
        ("roundup_power2_divisions:[>:2,256:4]", "expected a list"),
        ("roundup_power2_divisions:[256:2,limit:1G", "expected `]`"),
        (&long, "over 4096 bytes"),
    ] {
        let built = Allocator::builder().config(text).simulated(&SimDriver::default()).build();
        let late = rig("").configure(text);
        for error in [built.unwrap_err(), late.unwrap_err()] {
            assert!(matches!(error, Error::InvalidSetting { .. }));
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn what_has_no_meaning_here_is_reported_as_ignored() {
    let pasted = "backend:cudaMallocAsync,pinned_num_register_threads:8,max_split_size_mb:128";
    assert_eq!(
        rig(pasted).ignored_settings(),
        [
            "`backend:cudaMallocAsync` is ignored: it is for PyTorch's own allocator",
            "`pinned_num_register_threads` is ignored: it is for PyTorch's own allocator",
            "`max_split_size_mb` is ignored: it is for the fallback",
        ]
    );
    let fallback = rig("expandable_segments:False,max_split_size_mb:128,chunk_size:8M");
    assert_eq!(
        fallback.ignored_settings(),
        ["`chunk_size` is ignored: the fallback has no chunks"]
    );
}

#[test]
fn a_late_text_applies_whole_or_not_at_all() {
    let rig = rig("");
    let lane = rig.lane();
    let early = rig.take(1200 * MIB, &lane);
    rig.cycle(4 * GIB, &lane);
    for text in ["limit:1G,backend:fallback", "limit:1G,expandable_segments:false"] {
        assert!(rig.configure(text).unwrap_err().to_string().contains("comes too late"));
    }
    assert_eq!(rig.settings(), DEFAULTS);

    rig.configure("limit:1G,roundup_power2_divisions:4,expandable_segments:true").unwrap();
    assert_eq!((rig.held(), rig.refused(8, &lane).limit), (1200 * MIB, Some(GIB)));
    rig.give(early, &lane);
    rig.configure("limit:none").unwrap();
    assert_eq!(allocated(&rig, 1200 * MIB), 1280 * MIB);
}

#[test]
fn a_rounded_request_shows_both_sizes() {
    for backend in BACKENDS {
        let rig =
            Rig::with(Allocator::builder().backend(backend).config("roundup_power2_divisions:4"));
        let _block = rig.take(1200 * MIB, &rig.lane());
        let (stats, block) = (rig.stats(), &rig.snapshot().segments[0].blocks[0]);
        let counted = (stats.requested_bytes.all.current, stats.allocated_bytes.all.current);
        assert_eq!([counted, (block.requested_size, block.size)], [(1200 * MIB, 1280 * MIB); 2]);
    }
}

#[test]
fn rounding_is_pytorchs() {
    let sizes = [1, 513, 5000, MIB + 1, 84 * MIB, 130 * MIB, 256 * MIB, 300 * MIB, 600 * MIB];
    for (divisions, expected) in [
        ("1", [512, 1024, 5120, MIB + 512, 84 * MIB, 130 * MIB, 256 * MIB, 300 * MIB, 600 * MIB]),
        ("2", [512, 1024, 6144, 3 * MIB / 2, 96 * MIB, 192 * MIB, 256 * MIB, 384 * MIB, 768 * MIB]),
        (
            "[64:8,256:2,>:4]",
            [512, 1024, 5120, 9 * MIB / 8, 88 * MIB, 130 * MIB, 256 * MIB, 384 * MIB, 640 * MIB],
        ),
    ] {
        let rig = rig(&format!("roundup_power2_divisions:{divisions}"));
        assert_eq!(sizes.map(|bytes| allocated(&rig, bytes)), expected, "{divisions}");
    }
}

#[test]
fn the_lower_of_the_limit_and_the_fraction_holds() {
    for (text, limit) in [("limit:6G", 4 * GIB), ("limit:3G", 3 * GIB)] {
        let settings = Allocator::builder().per_process_memory_fraction(0.25).config(text);
        let rig = Rig::new(SimConfig::default().device_bytes(16 * GIB), settings);
        let lane = rig.lane();
        rig.cycle(limit, &lane);
        assert_eq!(rig.refused(limit + 1, &lane).limit, Some(limit));
    }
}

#[test]
fn above_the_threshold_growth_gives_idle_memory_back() {
    for backend in BACKENDS {
        let held = ["none", "0.5"].map(|threshold| {
            let text = format!("limit:8G,garbage_collection_threshold:{threshold}");
            let rig = Rig::with(Allocator::builder().backend(backend).config(&text));
            let lane = rig.lane();
            let blocks = [GIB; 6].map(|bytes| rig.take(bytes, &lane));
            blocks.into_iter().for_each(|block| rig.give(block, &lane));
            lane.queue.finish();
            let _small = rig.take(8, &lane);
            rig.held()
        });
        assert!(held[0] > 5 * GIB && (3 * GIB..=4 * GIB).contains(&held[1]), "{held:?}");
    }
}

#[test]
fn an_oversize_segment_is_never_split() {
    let rig = rig("expandable_segments:false,max_split_size_mb:100");
    let lane = rig.lane();
    let address = rig.cycle(200 * MIB, &lane);
    let others = [30, 150].map(|mib| rig.take(mib * MIB, &lane));
    assert!(others.iter().all(|block| block.address() != address));
    let before = rig.stats().allocated_bytes.all.current;
    assert_eq!(rig.take(190 * MIB, &lane).address(), address);
    assert_eq!(rig.stats().allocated_bytes.all.current - before, 200 * MIB);

    // Its segment is 100 MiB, and must serve it again.
    assert_eq!(rig.cycle(99 * MIB, &lane), rig.cycle(99 * MIB, &lane));
}

#[test]
fn a_segment_that_is_already_split_stays_of_use() {
    let rig = rig("backend:fallback,limit:1G");
    let lane = rig.lane();
    rig.cycle(GIB, &lane);
    let _survivor = rig.take(4 * MIB, &lane);
    rig.configure("max_split_size_mb:64").unwrap();
    [512, 10 * MIB, 500 * MIB].into_iter().for_each(|bytes| _ = rig.cycle(bytes, &lane));
}

#[test]
fn a_request_that_fails_for_its_rounding_says_so() {
    let rig = rig("roundup_power2_divisions:2");
    let message = rig.refused(65 * GIB, &rig.lane()).to_string();
    assert!(message.contains("asked for 65.00 GiB, rounded up to 96.00 GiB."), "{message}");
}
