//! The rules by which one process's allocators serve a host such as PyTorch. The C interface only
//! converts arguments for them. None of it is promised.

// Each imports only from those before it.

mod captures;
mod deferred;
mod known_streams;
mod scopes;
mod unopened;

mod hosted;

mod addresses;

mod devices;

pub use self::captures::Captures;
pub use self::devices::{Devices, MAX_DEVICES};
pub use self::hosted::Hosted;
pub use self::scopes::{Extent, Scope, new_id};
pub use self::unopened::{current_device, device_count, empty_snapshot, require_device};
pub use crate::driver::cuda::is_forked;
