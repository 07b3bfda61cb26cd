//! The `cuvmm` command.
//!
//! This is public only for the crate's own binary, tests and benchmarks. It is not part of the
//! library's interface and may change in any release.

mod arguments;
mod progress;
mod replay;
mod report;
mod snapshot;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use self::arguments::{Arguments, Command, ReplayArguments};
use self::progress::Progress;
pub use self::snapshot::{Operation, Trace};
use crate::error::Error;

/// Why the command stops early. Scripts rely on the numbers.
#[derive(Clone, Copy)]
enum Status {
    OutOfMemory = 1,
    /// A file or a flag can't be used. clap exits with the same.
    BadInput = 2,
    Fault = 3,
}

struct Failure(Status, String);

impl Failure {
    fn of_allocator(error: &Error, context: &str) -> Self {
        let is_full = matches!(error, Error::OutOfMemory(_));
        Self(
            if is_full { Status::OutOfMemory } else { Status::Fault },
            format!("{context}: {error}"),
        )
    }
}

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    let Command::Replay(arguments) = Arguments::parse().command;
    match run_replay(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(status, message)) => {
            tell(&message);
            ExitCode::from(status as u8)
        }
    }
}

fn run_replay(arguments: &ReplayArguments) -> Result<(), Failure> {
    let path = &arguments.file;
    let trace = Trace::read(path, arguments.device)
        .map_err(|problem| Failure(Status::BadInput, format!("{}: {problem}", path.display())))?;
    if trace.gaps > 0 {
        tell(&format!(
            "warning: {} allocations or frees lack their counterpart, as if the recording had been \
             paused; the figures are approximate",
            trace.gaps
        ));
    }
    let target = replay::Target::open(arguments.driver, arguments.limit)?;
    let measured = target.replay(&trace, arguments.passes)?;
    let report = report::Report { arguments, trace: &trace, target: &target, measured: &measured };
    let text = if arguments.json { report.json() } else { report.text() };
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure(Status::Fault, format!("can't write the report: {error}")))
        }
        _ => Ok(()),
    }
}

/// Unlike `eprintln!`, this doesn't panic if standard error is closed.
fn tell(message: &str) {
    let _ = writeln!(io::stderr(), "cuvmm: {message}");
}
