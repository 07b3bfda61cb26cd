//! The waste and the driver's time under made-up jobs that are hard for the policy.
//!
//! `cargo bench --features cli --bench patterns`

// The tests use the rest.
#[allow(dead_code)]
#[path = "../tests/cli/command.rs"]
mod command;
#[path = "../tests/cli/shapes.rs"]
mod shapes;

use self::command::{MIB, driver_milliseconds, replay_bytes, waste};
use self::shapes::{Pattern, SHAPES};

fn main() {
    println!(
        "| pattern | requested, MiB | waste | driver's time, ms | with 2% + 64 MiB to spare | with 1% |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (name, shape) in SHAPES {
        let Pattern { log, peak, .. } = Pattern::of(shape, 1);
        let on = |card: u64| {
            replay_bytes(log.as_bytes(), &format!("--json --no-search --sim-memory {card}"))
        };
        let [two, one] = [peak / 50 + 64 * MIB, peak / 100].map(|room| {
            let outcome = Some(on(peak + room)).filter(|it| it.status != Some(1));
            outcome.map_or("-".into(), |it| driver_milliseconds(&it.json()).to_string())
        });
        let roomy = on(288 << 30).json();
        let (waste, time) = (waste(&roomy) / MIB, driver_milliseconds(&roomy));
        println!("| {name} | {} | {waste} | {time} | {two} | {one} |", peak / MIB);
    }
}
