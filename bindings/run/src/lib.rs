//! The driver's functions that `cuvmm run` replaces. They convert arguments for the library's `host`
//! module, which has the rules, and pass all that is not ours on to the driver.
//!
//! This is linked into a copy of the C library, which the command preloads. Python and C code in
//! the same process find that copy by its name, so they share its allocators.

#![cfg(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64"))]
// Every file is an edge.
#![allow(unsafe_code)]

// Each imports only from those before it.

mod driver;
mod options;

mod contexts;
mod python;

mod pools;
mod report;
mod streams;

mod memory;

mod hooks;

mod lookup;

pub use self::python::note_python_package;

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = report::start;
