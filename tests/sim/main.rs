//! The allocator on the simulated driver.

mod blocks;
mod exports;
mod faults;
mod graphs;
mod hosted;
mod model;
mod moves;
mod observers;
mod patterns;
mod peers;
mod platforms;
mod pools;
mod pressure;
mod rig;
mod settings;
mod sharing;
mod sleep;
mod snapshots;
mod statistics;
mod stream_budget;
mod streams;
mod sweep;
mod trim;
mod waiting;
mod watcher;
mod workspaces;
