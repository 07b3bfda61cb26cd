//! The C interface. It converts arguments for the library's `host` module, which has the rules.
//! The comments on the exported items become `include/cuvmm.h`.

// Every file is an edge: exporting a function is unsafe in itself.
#![allow(unsafe_code)]

// Each imports only from those before it.

mod status;

mod arguments;

mod devices;

mod handles;
mod imports;
mod owners;
mod streams;

mod pools;

mod graphs;
mod growables;
mod observers;
mod scopes;
mod sleep;

mod blocks;

mod rebalance;
#[cfg(unix)]
mod sharing;

mod settings;
mod snapshots;
mod stats;

mod ort;

/// cbindgen:ignore
mod dlpack;
/// cbindgen:ignore
mod plug_ins;
/// cbindgen:ignore
mod python;
/// cbindgen:ignore
mod pytorch;
/// cbindgen:ignore
#[cfg(target_os = "linux")]
mod pytorch_ipc;
