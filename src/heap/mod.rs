//! The heap: it keeps the tables in step, asks placement what to do, and has the backing do it.
//!
//! What takes a [`Heap`] runs under the heap's lock. It may record and query events, and never waits
//! or calls the driver for memory. What does that takes an [`Executor`], and is in `slow_path`.

// Each imports only from those before it.

mod memory;

mod aliases;
mod pool_life;
mod state;

mod deferred;

mod fences;

pub(crate) mod captured;

pub(crate) mod free;

pub(crate) mod growable;
pub(crate) mod stream_life;

pub(crate) mod fast_path;
pub(crate) mod graphs;

mod alias_life;

mod growth;
pub(crate) mod inspect;
pub(crate) mod replacement;
mod waits;

mod shortage;

pub(crate) mod graph_memory;

pub(crate) mod slow_path;

#[cfg(feature = "sim")]
pub(crate) mod audit;

pub(crate) use self::slow_path::executor::{Executor, SharedHeap};
pub(crate) use self::state::Heap;
