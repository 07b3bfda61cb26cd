//! The rules by which one process's allocators serve a host such as PyTorch. The C interface only
//! converts arguments for them. None of it is promised.

// Each imports only from those before it.

mod captures;
mod deferred;
mod growable;
mod known_streams;
mod own_stream;
mod plain_blocks;
mod scopes;
mod unopened;

mod hosted;

mod addresses;

mod devices;
mod graph_trees;

mod interposed;
mod outside_captures;

mod unseen_streams;

#[cfg(all(feature = "_ipc", target_os = "linux"))]
pub mod ipc;

pub use self::captures::Captures;
pub use self::devices::{DEVICES, Devices, MAX_DEVICES};
pub use self::graph_trees::PoolBlock;
pub use self::growable::{HostGrowable, Loan};
pub use self::hosted::Hosted;
pub use self::outside_captures::OutsideCapture;
pub use self::scopes::{Extent, Scope, new_id};
pub use self::unopened::{current_device, device_count, require_device};
pub use crate::driver::cuda::is_forked;
