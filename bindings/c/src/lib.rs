//! The C interface. The comments on the exported items become `include/cuvmm.h`.

// Every file is an edge: exporting a function is unsafe in itself.
#![allow(unsafe_code)]

// Each imports only from those before it.

mod status;

mod arguments;

mod devices;

mod labels;
mod leftovers;
mod streams;

mod blocks;

mod graphs;

mod settings;
mod snapshots;
mod stats;

mod ort;
