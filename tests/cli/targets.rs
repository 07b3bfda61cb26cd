//! What the policy must reach on the traces of real jobs.

use std::path::Path;

use serde_json::Value;

use crate::command::*;

/// Each with its allocations, its peak of requested bytes and the peak that PyTorch reserved.
const JOBS: [(&str, [u64; 3]); 7] = [
    ("gpt2_train", [33_870, 27_362_081_360, 28_810_674_176]),
    ("lora_varlen", [53_017, 15_246_743_240, 28_244_443_136]),
    ("llm_generate", [80_909, 11_995_346_461, 17_328_766_976]),
    ("resnet_multires", [19_226, 12_019_767_320, 17_809_014_784]),
    ("moe_train", [49_975, 34_750_314_784, 39_267_074_048]),
    ("serve_streams", [27_112, 3_239_350_536, 28_145_876_992]),
    ("prefetch_streams", [2_089, 3_712_379_348, 5_737_807_872]),
];

fn report(job: &str, flags: &str) -> Value {
    let traces = Path::new(env!("CARGO_MANIFEST_DIR")).join("benches/traces");
    replay(&traces.join(format!("{job}.pickle.gz")), &format!("--json --no-search {flags}")).json()
}

#[test]
fn every_job_wastes_little_for_few_driver_calls() {
    let mut milliseconds = 0;
    for (job, figures @ [_, requested, _]) in JOBS {
        let report = report(job, "");
        let keys = ["allocations", "peak_requested_bytes", "recorded_peak_reserved_bytes"];
        assert_eq!(keys.map(|key| report[key].as_u64().unwrap()), figures, "{job}");
        assert!(waste(&report) <= requested * 3 / 400 + 64 * MIB, "{job}: {report}");
        milliseconds += driver_milliseconds(&report);
    }
    assert!(milliseconds <= 380, "{milliseconds}");
}

/// A pass with no call for memory leaves the next one the same memory, and so the same waste.
#[test]
fn every_job_has_settled_by_its_fifth_pass_within_the_bound() {
    for (job, [_, requested, _]) in JOBS {
        for flags in [
            "--passes 5".into(),
            "--passes 6".into(),
            format!("--passes 5 --limit {}", requested * 21 / 20),
        ] {
            let report = report(job, &flags);
            assert!(has_settled(&report), "{job} {flags}: {report}");
            assert!(waste(&report) <= requested / 100 + 96 * MIB, "{job} {flags}: {report}");
        }
    }
}

#[test]
fn collecting_garbage_raises_no_jobs_peak() {
    for (job, [_, requested, _]) in JOBS {
        let without = waste(&report(job, ""));
        for share in [0.5, 0.95] {
            let threshold = share * requested as f64 / (80u64 << 30) as f64;
            let report = report(job, &format!("--config garbage_collection_threshold:{threshold}"));
            assert!(waste(&report) <= without, "{job} at {share}: {report}");
        }
    }
}

#[test]
fn every_job_completes_with_one_per_cent_to_spare() {
    for (job, [_, requested, _]) in JOBS {
        let limit = requested + requested / 100;
        let held = report(job, &format!("--limit {limit}"))["peak_physical_bytes"].as_u64();
        assert!((requested..=limit).contains(&held.unwrap()), "{job}");
    }
}

#[test]
fn every_job_completes_on_the_fallback() {
    for (job, [_, requested, _]) in JOBS {
        let report = report(job, "--driver sim-legacy");
        assert_eq!(report["backend"], "fallback");
        assert_eq!(report["peak_requested_bytes"], requested);
    }
}
