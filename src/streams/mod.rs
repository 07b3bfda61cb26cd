//! The streams that memory is ordered on, and what waits for their work.
//!
//! Fences are recorded late, when somebody else wants the memory, so a free costs no driver call.
//! That needs the stream's handle, so a stream is kept alive until it is closed.

mod barrier;
mod events;
mod fence;
mod fences;
mod key;
mod owner;
mod queue;
mod table;

pub(crate) use self::fence::Fence;
pub(crate) use self::fences::StreamFences;
pub(crate) use self::key::{StreamKey, ThreadKey};
pub(crate) use self::owner::StreamOwner;
