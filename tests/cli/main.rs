//! The `cuvmm` command, run as a user runs it.

mod bad_input;
mod command;
mod pickle;
mod replay;
mod targets;
