//! The `cuvmm` command.
//!
//! This is public only for the crate's own binary, tests and benchmarks. It is not part of the
//! library's interface and may change in any release.

mod arguments;
mod fit;
mod info;
mod lag;
mod outputs;
mod plot;
mod progress;
mod recording;
mod replay;
mod report;
#[cfg(unix)]
mod run;
#[cfg(target_os = "linux")]
mod stand_in;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

use self::arguments::{Arguments, Command, ReplayArguments};
use self::progress::Progress;
pub use self::recording::{Operation, Trace};
use self::target::Target;
use crate::allocator::Builder;
use crate::error::{Error, warn};

/// Why the command stops early. Scripts rely on the numbers.
#[derive(Clone, Copy)]
enum Status {
    OutOfMemory = 1,
    /// A file or a flag can't be used. clap exits with the same.
    BadInput = 2,
    Fault = 3,
    /// These two are for `run`, and are a shell's.
    #[cfg(unix)]
    NotRunnable = 126,
    #[cfg(unix)]
    NotFound = 127,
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
    let text = match Arguments::parse().command {
        Command::Replay(arguments) => run_replay(&arguments),
        Command::Info(arguments) => info::describe(&arguments),
        #[cfg(unix)]
        Command::Run(arguments) => run::run(&arguments),
        #[cfg(target_os = "linux")]
        Command::StandIn { folder } => stand_in::build(&folder),
    };
    match text.and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure(status, message)) => {
            tell(&message);
            ExitCode::from(status as u8)
        }
    }
}

/// Ends the process after the host has refused it memory. This allocates none.
pub fn exit_for_host_memory() -> ! {
    tell("the host refused this process memory: raise `ulimit -v`, or use a smaller file");
    std::process::exit(Status::Fault as i32)
}

fn run_replay(arguments: &ReplayArguments) -> Result<String, Failure> {
    let builder = arguments.limit.into_iter().fold(arguments.target.builder()?, Builder::limit);
    let driver = arguments.driver()?;
    outputs::check(arguments)?;
    let path = &arguments.file;
    let trace = Trace::read(path, arguments.device)
        .map_err(|problem| Failure(Status::BadInput, format!("{}: {problem}", path.display())))?;
    trace.warnings.iter().for_each(|warning| warn(warning));

    let target = Target::open(driver, arguments.sim(&trace), builder.clone())?;
    let mut record = replay::Record::new(&trace, arguments.snapshot_out.is_some());
    let measured = replay::replay(&target.allocator, &trace, arguments, &mut record);
    // What led up to a failure is the most worth seeing.
    let written = outputs::write(arguments, &trace, &record);
    if let (Err(_), Err(Failure(_, message))) = (&measured, &written) {
        tell(message);
    }
    let measured = &measured?;
    written?;
    let trials = fit::Trials { arguments, builder };
    let held = measured.peak_physical + measured.stats.overflow_bytes.peak;
    let smallest_card =
        if arguments.no_search { None } else { trials.smallest_card(&trace, held)? };
    let lacking = trace.refusal.map_or(Ok(0), |failed| trials.lacking(&trace, &failed))?;
    let report = report::Report {
        arguments,
        trace: &trace,
        target: &target,
        measured,
        smallest_card,
        lacking,
    };
    Ok(if arguments.json { report.json() } else { report.text() })
}

fn print(text: &str) -> Result<(), Failure> {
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
