//! Sharing a host's blocks by a handle, which is a line of text.
//!
//! A handle names the exporter's socket, and has the block's secret. The importer connects, leases the
//! block, and fetches its chunks' descriptors. The lease ends when the importer releases it, or when
//! the connection closes, as it does at the importer's death. Both ends must be the same user's.
//!
//! Each request starts with a serial number. Its answer starts with that, and then `ok` or `error`.
//!
//! | request | answer |
//! |---|---|
//! | `lease SECRET RECEIPT` | the export's description with no chunks; the serial number names the lease |
//! | `chunks LEASE FIRST` | the sizes of the next few chunks, with their descriptors |
//! | `release LEASE` | nothing |

mod forks;
mod handle;

mod socket;

mod exporter;
mod importer;

pub use self::exporter::Exporter;
pub use self::importer::Importer;
