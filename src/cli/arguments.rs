//! The command line.

use std::num::NonZeroU32;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::units::MIB;

pub(super) const LARGEST_SIM: usize = 16 << 40;

/// Tools for cuvmm, a CUDA memory allocator.
#[derive(Parser)]
#[command(name = "cuvmm", version)]
pub(super) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Replays a PyTorch memory snapshot or an RMM log, and shows what cuvmm would hold
    #[command(
        after_help = "Exit status: 0 done, 1 out of memory, 2 a file or flag that can't be used, \
                      3 any other fault, such as too little host memory."
    )]
    Replay(ReplayArguments),
    /// Shows the driver, the devices with their backends, and the hosts that python3 has
    Info(TargetArguments),
    /// Runs a CUDA program on cuvmm, with no change to it
    #[cfg(unix)]
    #[command(after_help = "Exit status: the program's own, or 2 for a flag that can't be used, \
                            126 if the program can't be run, 127 if it is not found.")]
    Run(RunArguments),
    /// Builds a stand-in for the driver, on which cudarc and typed buffers run with no GPU
    #[cfg(target_os = "linux")]
    StandIn {
        /// Where libcuda.so goes. It is made if need be
        folder: PathBuf,
    },
}

#[cfg(unix)]
#[derive(Args)]
pub(super) struct RunArguments {
    /// Settings, such as limit:20GiB, on top of those in CUVMM_CONF
    #[arg(long, value_name = "TEXT")]
    pub config: Vec<String>,
    /// Serves cuMemAlloc and cudaMalloc too. Their memory then has no legacy IPC handle
    #[arg(long)]
    pub all: bool,
    /// Prints the peaks of requested and held memory at exit
    #[arg(long)]
    pub report: bool,
    /// Writes a snapshot with its history at exit. A child process adds its number to the name
    #[arg(long, value_name = "FILE")]
    pub snapshot_out: Option<PathBuf>,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<std::ffi::OsString>,
}

#[derive(Args)]
pub(super) struct TargetArguments {
    /// What to run on
    #[arg(long, value_enum, default_value_t = DriverChoice::Auto, ignore_case = true)]
    pub driver: DriverChoice,
    /// Settings, such as slack:5%,roundup_power2_divisions:4, on top of those in CUVMM_CONF
    #[arg(long, value_name = "STRING")]
    pub config: Vec<String>,
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct ReplayArguments {
    /// A snapshot with history, as a pickle or JSON, or an RMM log; gzipped or not
    pub file: PathBuf,
    #[command(flatten)]
    pub target: TargetArguments,
    /// Whose history in the file [default: the first device that has one]
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
    /// The most memory to hold: a number of bytes, or a size such as 512MiB or 1.5G
    #[arg(long, value_name = "BYTES", value_parser = crate::settings::size)]
    pub limit: Option<usize>,
    /// How often to replay. All blocks are freed between passes, and the later ones are timed
    #[arg(long, value_name = "N", default_value = "1", value_parser = passes)]
    pub passes: NonZeroU32,
    /// The size of the simulated device [default: 80GiB, or more for a job from a larger card]
    #[arg(long, value_name = "BYTES", value_parser = device_size)]
    pub sim_memory: Option<usize>,
    /// Each operation queues simulated work on its stream, which ends N operations later
    #[arg(long, value_name = "N", value_parser = lag)]
    pub lag: Option<usize>,
    /// When memory may pass from one stream to another
    #[arg(long, value_enum, default_value_t = StreamRule::Rust, ignore_case = true)]
    pub stream_rule: StreamRule,
    /// Writes cuvmm's own history of the first pass, as a pickle for PyTorch's viewer
    #[arg(long, value_name = "FILE")]
    pub snapshot_out: Option<PathBuf>,
    /// Draws the bytes requested and held in the first pass
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// Leaves out the search for the smallest card, which replays the file at least once more
    #[arg(long)]
    pub no_search: bool,
    /// Prints JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum DriverChoice {
    /// The GPU if there is one, else for a replay sim
    Auto,
    /// The real driver. A replay uses the first GPU that CUDA_VISIBLE_DEVICES leaves
    Cuda,
    /// A simulated device
    Sim,
    /// The same with driver 10.1, which has no virtual memory management
    SimLegacy,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum StreamRule {
    /// Once the stream that freed it has run its work
    Rust,
    /// Once all streams have, as in C and under PyTorch
    C,
}

fn device_size(text: &str) -> Result<usize, String> {
    let bytes = crate::settings::size(text)?;
    if (2 * MIB..=LARGEST_SIM).contains(&bytes) {
        Ok(bytes)
    } else {
        Err("expected a size from 2MiB to 16TiB".into())
    }
}

fn lag(text: &str) -> Result<usize, String> {
    let operations = text.parse::<u16>().map(usize::from);
    operations.map_err(|_| format!("expected a whole number from 0 to {}", u16::MAX))
}

fn passes(text: &str) -> Result<NonZeroU32, String> {
    text.parse().map_err(|_| format!("expected a whole number from 1 to {}", u32::MAX))
}
