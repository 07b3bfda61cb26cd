//! The waste under patterns that are hard for the policy.

// The benchmark uses the rest.
#[allow(dead_code)]
mod shapes;

use cuvmm::Allocator;
use cuvmm::sim::SimDriver;

use self::shapes::{TAMED, figures};
use crate::rig::*;

#[test]
fn survivors_phases_and_growing_buffers_stay_within_the_bound() {
    for (name, shape) in TAMED {
        let allocator = Allocator::builder().simulated(&SimDriver::default()).build().unwrap();
        let [_, waste, bound] = figures(allocator, shape, 1);
        assert!(waste <= bound, "{name}: {} MiB against {}", waste / MIB, bound / MIB);
    }
}

#[test]
fn only_a_rare_middling_block_on_top_of_a_larger_one_goes_with_the_small_in_the_small_pool() {
    let goes_with_the_small = |earlier: &[usize], are_freed: bool, below: usize| {
        let rig = Rig::with(Allocator::builder());
        let lane = rig.lane();
        let earlier = Vec::from_iter(earlier.iter().map(|mib| rig.take(mib * MIB, &lane)));
        earlier.into_iter().filter(|_| are_freed).for_each(|block| rig.give(block, &lane));
        let _blocks = [800, 800, below, 15].map(|mib| rig.take(mib * MIB, &lane));
        rig.stats().allocated_bytes.small_pool.current == 15 * MIB
    };
    assert!(goes_with_the_small(&[8, 8], false, 33));
    assert!(!goes_with_the_small(&[8, 7], false, 33), "there has hardly been one");
    assert!(!goes_with_the_small(&[8, 8], true, 33), "they are freed");
    assert!(!goes_with_the_small(&[8; 40], false, 33), "there are many");
    assert!(!goes_with_the_small(&[8, 8], false, 17), "its neighbour is hardly larger");
}
