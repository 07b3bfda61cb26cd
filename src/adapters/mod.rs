//! What connects the allocator to the types of others.

mod cudarc;
mod graph;
pub mod host;
mod rebalance;
#[cfg(feature = "sim")]
mod sim;
mod sleep;

mod buffers;

mod cublas;

pub use self::buffers::{Buffer, Growable, StreamAllocator, View, ViewMut};
#[cfg(feature = "cublas")]
pub use self::cublas::Blas;
pub use self::cublas::Workspace;
pub use self::graph::Graph;
pub use self::sleep::Contents;
