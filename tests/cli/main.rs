//! The `cuvmm` command, run as a user runs it.

mod bad_input;
mod command;
mod findings;
mod formats;
mod outputs;
mod patterns;
mod pickle;
mod replay;
#[cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
mod run;
mod settings;
mod shapes;
mod targets;
