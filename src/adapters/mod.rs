//! What connects the allocator to the types of others.

mod cudarc;
#[cfg(feature = "sim")]
mod sim;
