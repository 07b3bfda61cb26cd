//! The waste under patterns that are meant to defeat the policy, on the simulated driver.
//!
//! `cargo bench --features sim --bench patterns`

#[path = "../tests/sim/patterns/shapes.rs"]
mod shapes;

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Result};

use self::shapes::{Shape, TAMED, UNTAMED, figures};

const SEEDS: u64 = 5;

/// In MiB, for the seed with the most waste.
fn worst(shape: Shape, settings: &str) -> Result<[usize; 3]> {
    let mut worst = [0; 3];
    for seed in 0..SEEDS {
        let builder = Allocator::builder().config(settings).simulated(&SimDriver::default());
        worst = std::cmp::max_by_key(worst, figures(builder.build()?, shape, seed), |it| it[1]);
    }
    Ok(worst.map(|bytes| bytes >> 20))
}

fn main() -> Result<()> {
    println!("| pattern | requested, MiB | waste | 1% + 96 MiB | waste with `chunk_size:2MiB` |");
    println!("|---|--:|--:|--:|--:|");
    for (name, shape) in TAMED.into_iter().chain(UNTAMED) {
        let [requested, waste, bound] = worst(shape, "")?;
        let [_, least, _] = worst(shape, "chunk_size:2MiB")?;
        println!("| {name} | {requested} | {waste} | {bound} | {least} |");
    }
    Ok(())
}
