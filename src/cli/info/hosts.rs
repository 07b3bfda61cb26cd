//! Which hosts the user's Python has, and whether each can be served.

use std::process::{Command, Stdio};

/// Its first line keeps a folder such as `torch` in the working directory from passing for a host.
const SCRIPT: &str =
    concat!("import sys; sys.path[:] = filter(None, sys.path)\n", include_str!("hosts.py"));

pub(super) fn describe() -> String {
    // The switch would end Python at the first host that can't be served.
    let mut python = Command::new("python3");
    match python.args(["-c", SCRIPT]).env_remove("CUVMM").stdin(Stdio::null()).output() {
        Ok(output) => {
            let mut text = String::from_utf8_lossy(&output.stdout).into_owned();
            if !output.status.success() {
                let errors = String::from_utf8_lossy(&output.stderr);
                let last = errors.lines().next_back().unwrap_or_default();
                text += &format!("python   ended early, with {}: {last}", output.status);
            }
            text.trim_end().into()
        }
        Err(error) => format!("python   none, because `python3` can't be run: {error}"),
    }
}
