//! The command's flags, which reach each process through its environment, and our messages.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, process};

pub(crate) struct Options {
    pub serves_all: bool,
    pub has_report: bool,
    pub snapshot: Option<PathBuf>,
    /// Whether Python's hosts are to be served.
    pub has_switch: bool,
    first_process: Option<u32>,
    /// Some programs close their own before we have our say at exit.
    errors: Option<File>,
}

/// They are read before the program starts, and so before it can change its environment.
pub(crate) static OPTIONS: LazyLock<Options> = LazyLock::new(|| {
    let is_set = |name| env::var_os(name).is_some_and(|it| it == "1");
    let first_process = env::var("CUVMM_RUN_PID").ok().and_then(|it| it.parse().ok());
    let (has_report, snapshot) = (is_set("CUVMM_RUN_REPORT"), env::var_os("CUVMM_RUN_SNAPSHOT"));
    let will_speak = (has_report || snapshot.is_some()) && first_process == Some(process::id());
    let errors = will_speak.then(|| io::stderr().as_fd().try_clone_to_owned().ok()).flatten();
    Options {
        serves_all: is_set("CUVMM_RUN_ALL"),
        has_report,
        snapshot: snapshot.map(PathBuf::from),
        has_switch: is_set("CUVMM"),
        first_process,
        errors: errors.map(File::from),
    }
});

impl Options {
    /// Whether this is the process that the command became, and not a child.
    pub fn is_first_process(&self) -> bool {
        self.first_process == Some(process::id())
    }
}

/// Writes one line at once, since several processes may share the stream.
pub(crate) fn tell(message: &str) {
    let line = format!("cuvmm: {message}\n");
    // SAFETY: it only asks.
    let is_closed = unsafe { libc::fcntl(libc::STDERR_FILENO, libc::F_GETFD) } < 0;
    let _ = match OPTIONS.errors.as_ref().filter(|_| is_closed) {
        Some(mut copy) => copy.write_all(line.as_bytes()),
        None => io::stderr().write_all(line.as_bytes()),
    };
}
