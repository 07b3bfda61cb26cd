//! The owners of the heap's state. Each keeps one invariant behind private fields, calls no driver,
//! and knows nothing of the others: `heap` keeps them in step.

mod address_table;
mod block_map;
mod capture_table;
mod chunk_table;
mod epochs;
mod free_index;
mod holds;
mod pool_table;
mod recorder;
mod workspaces;

pub(crate) use self::address_table::AddressTable;
#[cfg(feature = "sim")]
pub(crate) use self::block_map::BlockTag;
pub(crate) use self::block_map::{BlockInfo, BlockMap, Claim, Edit, Layout, State};
pub(crate) use self::capture_table::{Capture, CaptureTable};
pub(crate) use self::chunk_table::{Chunk, ChunkTable, Physical};
pub(crate) use self::epochs::Epochs;
pub(crate) use self::holds::Holds;
pub(crate) use self::pool_table::{PoolBytes, PoolTable};
pub(crate) use self::recorder::Recorder;
pub(crate) use self::workspaces::{CublasHandle, Workspaces};
