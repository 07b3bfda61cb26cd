//! The driver's calls for memory and addresses. They are slow, so none is made under the heap's lock.

mod imports;
mod kind;
mod ledger;
mod memory_calls;
mod observers;
mod release_queue;
mod replacement;
mod select;

mod host_store;

pub(crate) use self::host_store::HostStore;
pub(crate) use self::kind::Kind;
pub(crate) use self::memory_calls::{Backing, MapStep, Release, Source};
pub(crate) use self::observers::{Caller, Mapping};
pub(crate) use self::replacement::{MappedChunk, OwnedChunk};
pub(crate) use self::select::{
    declared_backend, obstacle_to_host_chunks, require_host_chunks, select,
};
