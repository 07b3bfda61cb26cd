//! The owners of the heap's state. Each keeps one invariant behind private fields, calls no driver,
//! and knows nothing of the others: `heap` keeps them in step.

mod address_table;
mod alias_table;
mod block_map;
mod capture_table;
mod chunk_table;
mod epochs;
mod free_index;
mod holds;
mod layout;
mod pool_table;
mod recorder;
mod workspaces;

pub(crate) use self::address_table::AddressTable;
pub(crate) use self::alias_table::{AliasTable, Slot};
pub(crate) use self::block_map::{BlockMap, Claim, Edit};
pub(crate) use self::capture_table::{Capture, CaptureTable};
pub(crate) use self::chunk_table::{Chunk, ChunkTable, Physical};
pub(crate) use self::epochs::Epochs;
pub(crate) use self::holds::Holds;
pub(crate) use self::layout::{BlockInfo, BlockTag, Layout, Run, State};
pub(crate) use self::pool_table::{PoolBytes, PoolTable};
pub(crate) use self::recorder::Recorder;
pub(crate) use self::workspaces::{CublasHandle, Workspaces};
