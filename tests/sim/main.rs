//! The allocator on the simulated driver.

mod blocks;
mod faults;
mod graphs;
mod model;
mod moves;
mod platforms;
mod pressure;
mod rig;
mod sharing;
mod streams;
mod trim;
mod workspaces;
