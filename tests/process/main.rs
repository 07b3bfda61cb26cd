//! The real binding and cudarc, each test in processes of its own. The driver is a stand-in, which
//! needs `c++`, or with `--ignored` the real one.

#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod child;
mod drivers;
mod growables;
mod growth;
mod life;
mod ordering;
