//! The `cuvmm` command, run as a user runs it.

mod bad_input;
mod command;
mod formats;
mod outputs;
mod patterns;
mod pickle;
mod replay;
mod settings;
mod shapes;
mod targets;
