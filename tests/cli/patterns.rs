//! What the policy must reach on made-up jobs that are hard for it.

use std::io::Write;

use serde_json::Value;

use crate::command::*;
use crate::shapes::{Pattern, SHAPES};

/// The most waste, in MiB, and driver's time, in ms, on a roomy card.
const BOUNDS: [(&str, u64, u64); 14] = [
    ("serving", 2000, 1450),
    ("serving_streams", 2000, 1500),
    ("serving_full_card", 2600, 5500),
    ("random_sizes", 1050, 1450),
    ("training", 64, 80),
    ("training_keeps", 450, 120),
    ("sharded", 450, 290),
    ("comb", 0, 250),
    ("decoding", 64, 100),
    ("growing_buffers", 128, 2500),
    ("large_growing_buffers", 128, 1800),
    ("survivors_of_temporaries", 96, 400),
    ("survivors_between", 450, 100),
    ("phases", 160, 250),
];

struct Saved(tempfile::NamedTempFile, u64);

impl Saved {
    fn new(pattern: &Pattern) -> Self {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(pattern.log.as_bytes()).unwrap();
        Self(file, pattern.peak)
    }

    fn report(&self, flags: &str) -> Value {
        replay(self.0.path(), &format!("--json --no-search {flags}")).json()
    }
}

fn saved(name: &str) -> Saved {
    Saved::new(&Pattern::of(SHAPES.iter().find(|it| it.0 == name).unwrap().1, 1))
}

#[test]
fn each_keeps_to_its_waste_and_driver_time_on_a_roomy_card() {
    for (name, _) in SHAPES {
        let &(_, mebibytes, milliseconds) = BOUNDS.iter().find(|it| it.0 == name).unwrap();
        let report = saved(name).report("--sim-memory 288GiB");
        assert!(waste(&report) <= mebibytes * MIB, "{name}: {report}");
        assert!(driver_milliseconds(&report) <= milliseconds, "{name}: {report}");
    }
}

#[test]
fn each_fits_a_card_with_two_per_cent_to_spare() {
    // Those survivors strand 3% in the granules that they share.
    for (name, _) in SHAPES.into_iter().filter(|it| it.0 != "survivors_between") {
        let pattern @ Saved(_, peak) = &saved(name);
        let report = pattern.report(&format!("--sim-memory {}", peak + peak / 50 + 64 * MIB));
        assert_eq!(report["peak_requested_bytes"], *peak, "{name}");
    }
}

#[test]
fn random_frees_fit_with_one_per_cent_to_spare_in_chunks_of_one_granule() {
    let pattern @ Saved(_, peak) = &saved("random_sizes");
    let flags = format!("--config chunk_size:2MiB --sim-memory {}", peak + peak / 100);
    assert_eq!(pattern.report(&flags)["peak_requested_bytes"], *peak);
}

#[test]
fn a_sharded_model_has_settled_by_its_fifth_pass() {
    assert!(has_settled(&saved("sharded").report("--passes 5")));
}

#[test]
fn lagging_streams_waste_no_more_under_the_rule_of_c() {
    let pattern = saved("serving_streams");
    let share = |rule: &str| {
        waste(&pattern.report(&format!("--lag 30 --stream-rule {rule}"))) as f64 / pattern.1 as f64
    };
    let [rust, c] = ["rust", "c"].map(share);
    assert!(c <= rust + 0.03, "{c} against {rust}");
}
