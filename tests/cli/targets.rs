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
    replay(&traces.join(format!("{job}.pickle.gz")), &format!("--json {flags}")).json()
}

#[test]
fn every_job_wastes_little_for_few_driver_calls() {
    let mut modelled_microseconds = 0;
    for (job, figures @ [_, requested, _]) in JOBS {
        let report = report(job, "");
        let number = |key: &str| report[key].as_u64().unwrap();
        let keys = ["allocations", "peak_requested_bytes", "recorded_peak_reserved_bytes"];
        assert_eq!(keys.map(number), figures, "{job}");
        let waste = number("peak_physical_bytes") - requested;
        assert!(waste <= requested / 100 + 96 * MIB, "{job} wastes {waste}");
        if job == "gpt2_train" {
            assert!(number("settled_after") <= number("operations") * 3 / 4, "{report}");
        }
        for (call, cost) in [("created", 12), ("mapped", 30), ("unmapped", 19), ("released", 20)] {
            modelled_microseconds += cost * report["chunks"][call].as_u64().unwrap();
        }
    }
    assert!(modelled_microseconds <= 400_000, "{modelled_microseconds}");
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
