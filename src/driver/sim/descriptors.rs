//! Simulated exports. Each is a real pipe, which a test can copy and send like any descriptor.
//!
//! Unlike the real ones they keep no memory alive: a chunk must be imported while it exists.

use std::collections::HashMap;
use std::fs::File;

use super::{Answer, Refusal, State, require};
use crate::driver::{BorrowedDescriptor, Descriptor, RawChunk};
use crate::error::code::{INVALID_VALUE, OUT_OF_MEMORY};

/// The real driver's answer to a descriptor that is no chunk's.
const UNKNOWN: u32 = 999;

/// By identity. The pipe stays open here, so that no other file gets the same.
#[derive(Default)]
pub(super) struct Descriptors(HashMap<(u64, u64), (RawChunk, Descriptor)>);

impl State {
    pub(super) fn export(&mut self, chunk: RawChunk) -> Answer<Descriptor> {
        let is_exportable = self.memory.flags_of(chunk)?.descriptors;
        require(is_exportable, INVALID_VALUE, "it was not made exportable")?;
        let known = &mut self.descriptors.0;
        known.retain(|_, (chunk, _)| self.memory.exists(*chunk));
        let mut open = || {
            if let Some((_, pipe)) = known.values().find(|(other, _)| *other == chunk) {
                return pipe.try_clone().ok();
            }
            let pipe = Descriptor::from(std::io::pipe().ok()?.0);
            known.insert(identity(pipe.try_clone().ok()?)?, (chunk, pipe.try_clone().ok()?));
            Some(pipe)
        };
        open().ok_or(Refusal::blameless(OUT_OF_MEMORY))
    }

    pub(super) fn import(&mut self, descriptor: BorrowedDescriptor<'_>) -> Answer<RawChunk> {
        let identity = descriptor.try_clone_to_owned().ok().and_then(identity);
        let known = identity.and_then(|identity| self.descriptors.0.get(&identity));
        known
            .and_then(|&(chunk, _)| self.memory.add_handle(chunk))
            .ok_or(Refusal::blameless(UNKNOWN))
    }
}

/// The same for all copies of a descriptor. Only Unix has one.
fn identity(descriptor: Descriptor) -> Option<(u64, u64)> {
    let file = File::from(descriptor).metadata().ok();
    #[cfg(unix)]
    use std::os::unix::fs::MetadataExt;
    #[cfg(unix)]
    return file.map(|file| (file.dev(), file.ino()));
    #[cfg(not(unix))]
    file.and(None)
}
