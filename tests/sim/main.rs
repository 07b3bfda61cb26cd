//! The allocator on the simulated driver.

mod blocks;
mod faults;
mod model;
mod moves;
mod platforms;
mod pressure;
mod rig;
mod streams;
mod trim;
