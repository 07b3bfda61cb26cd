//! All that may call the driver for memory or wait for the GPU. None of that holds the heap's lock.

// Each imports only from those before it.

pub(super) mod executor;

pub(crate) mod growable;
pub(crate) mod observers;
pub(crate) mod pools;
pub(crate) mod sharing;
pub(crate) mod trim;

pub(crate) mod headroom;
pub(crate) mod retry;

mod overflow;
mod refusal;

pub(crate) mod allocate;
pub(crate) mod rebalance;
pub(crate) mod sleep;
