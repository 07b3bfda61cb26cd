//! The command line.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

/// Tools for cuvmm, a CUDA memory allocator.
#[derive(Parser)]
#[command(name = "cuvmm", version)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Replays a PyTorch memory snapshot, and shows what its allocator held beside what cuvmm holds
    #[command(
        after_help = "Exit status: 0 done, 1 out of memory, 2 a file or flag that can't be used, \
                      3 any other fault."
    )]
    Replay(ReplayArguments),
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct ReplayArguments {
    /// A snapshot with history, from torch.cuda.memory._dump_snapshot: a pickle, gzipped or not
    pub file: PathBuf,
    /// What to run on
    #[arg(long, value_enum, default_value_t = DriverChoice::Auto, ignore_case = true)]
    pub driver: DriverChoice,
    /// Whose history in the file [default: the first device that has one]
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
    /// The most memory to hold: a number of bytes, or a size such as 512MiB or 1.5G
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    pub limit: Option<usize>,
    /// How often to replay. All blocks are freed between passes, and the later ones are timed
    #[arg(long, value_name = "N", default_value = "1")]
    pub passes: NonZeroU32,
    /// Prints JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum DriverChoice {
    /// The GPU if there is one, else sim
    Auto,
    /// The first GPU that CUDA_VISIBLE_DEVICES leaves
    Cuda,
    /// A simulated device of 80 GiB
    Sim,
    /// The same with driver 10.1, which has no virtual memory management
    SimLegacy,
}

/// Units are as in GNU coreutils: `G` and `GiB` are 1024³, and `GB` is 1000³.
fn parse_size(text: &str) -> Result<usize, String> {
    let text = text.trim().replace('_', "").to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let (number, unit) = (number.trim_end(), &text[number.len()..]);
    let power = unit.chars().next().and_then(|prefix| "kmgt".find(prefix));
    let scale: usize = match (power, unit) {
        (None, "" | "b" | "bytes") => 1,
        (Some(power), _) if matches!(&unit[1..], "" | "i" | "ib") => 1024 << (10 * power),
        (Some(power), _) if &unit[1..] == "b" => 1000usize.pow(power as u32 + 1),
        _ if number.is_empty() => return Err("expected a size such as 8000000000 or 1.5GiB".into()),
        _ => return Err(format!("`{unit}` is not a unit; use B, KiB, MiB, GiB or TiB")),
    };
    let bytes = match (number.parse::<usize>(), number.parse::<f64>()) {
        (Ok(whole), _) => whole.checked_mul(scale),
        (_, Ok(negative)) if negative < 0.0 => return Err("a size can't be negative".into()),
        (_, Ok(real)) => {
            Some(real * scale as f64).filter(|&it| it < usize::MAX as f64).map(|it| it as _)
        }
        _ => return Err("expected a size such as 8000000000 or 1.5GiB, with no commas".into()),
    };
    bytes.ok_or_else(|| "the size doesn't fit in 64 bits".into())
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_taken_as_people_type_them() {
        for (text, bytes) in [
            ("0", 0),
            ("15399210672", 15_399_210_672),
            ("15399210672.4", 15_399_210_672),
            ("1_000 bytes", 1000),
            ("8e9", 8_000_000_000),
            ("512MiB", 512 << 20),
            (" 8 g ", 8 << 30),
            ("1.5Gi", 3 << 29),
            ("2GB", 2_000_000_000),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_bad_size_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "expected a size"),
            ("nan", "expected a size"),
            ("1,5G", "commas"),
            ("-1", "negative"),
            ("8 gigs", "`gigs` is not a unit"),
            ("8é", "expected a size"),
            ("99999999T", "64 bits"),
            ("1e30", "64 bits"),
        ] {
            let message = parse_size(text).unwrap_err();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }
}
