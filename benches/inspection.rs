//! What it costs to look at the allocator. None of it calls a driver, so the simulated one will do.
//!
//! `cargo bench --features sim,backtrace --bench inspection`

use std::hint::black_box;
use std::time::Instant;

use cuvmm::sim::SimDriver;
use cuvmm::{Allocator, Result};

/// The median over several batches.
fn nanoseconds(batch: u32, mut work: impl FnMut() -> Result<()>) -> Result<u128> {
    let mut times = Vec::new();
    for _ in 0..15 {
        let start = Instant::now();
        (0..batch).try_for_each(|_| work())?;
        times.push(start.elapsed().as_nanos() / u128::from(batch));
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let build = |text| Allocator::builder().config(text).simulated(&SimDriver::default()).build();
    println!("| what | ns |\n|---|--:|");
    for count in [10, 100_000] {
        let allocator = build("")?;
        let stream = allocator.default_stream();
        let _blocks: Vec<_> = (0..count).map(|_| allocator.allocate(512, &stream)).collect();
        let read = || {
            black_box(allocator.stats());
            Ok(())
        };
        println!("| `stats()` with {count} blocks | {} |", nanoseconds(100_000, read)?);
        let read_one = || {
            black_box(allocator.stats().get(black_box("reserved_bytes.all.current")));
            Ok(())
        };
        println!("| one by its name, as in `cuvmm_stat` | {} |", nanoseconds(100_000, read_one)?);
    }
    for text in ["history:0", "history:100000", "history:100000,backtraces:true"] {
        let allocator = build(text)?;
        let stream = allocator.default_stream();
        let pair = || allocator.free(allocator.allocate(512, &stream)?);
        println!("| an allocation and its free, `{text}` | {} |", nanoseconds(20_000, pair)?);
    }
    Ok(())
}
