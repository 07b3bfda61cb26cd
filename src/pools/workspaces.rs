//! The blocks that cuBLAS works in: one for each handle and stream.

use std::collections::BTreeMap;

use super::{Grant, Pools, Progress, Request};
use crate::error::Result;
use crate::interval_map::IntervalId;
use crate::streams::StreamId;

/// A `cublasHandle_t`. No caller can name a wrapped one, and so free a workspace that it has set.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Handle {
    Raw(usize),
    #[cfg(feature = "cublas")]
    Wrapped(usize),
}

type Key = (Handle, StreamId);

#[derive(Default)]
pub(super) struct Workspaces {
    blocks: BTreeMap<Key, Grant>,
}

impl Workspaces {
    pub fn of(&self, is_chosen: impl Fn(Handle, StreamId) -> bool) -> Vec<Key> {
        self.blocks.keys().copied().filter(|&(handle, stream)| is_chosen(handle, stream)).collect()
    }

    pub fn blocks(&self) -> Vec<(StreamId, IntervalId)> {
        self.blocks.iter().map(|(&(_, stream), grant)| (stream, grant.id)).collect()
    }
}

impl Pools {
    /// The handle's workspace on the request's stream. It serves every later graph too, so even in
    /// a capture it comes from the general pools.
    pub fn workspace(&mut self, handle: Handle, request: Request) -> Result<Progress> {
        let stream = request.stream;
        if let Some(&grant) = self.workspaces.blocks.get(&(handle, stream)) {
            return Ok(Progress::Done(grant));
        }
        let progress = self.allocate_somehow(request)?;
        if let Progress::Done(grant) = progress {
            self.workspaces.blocks.insert((handle, stream), grant);
            self.backing.stats.workspace_bytes.add(request.bytes);
            // A workspace must not keep a dead stream. The caller's handle is still a user.
            self.account_mut(stream).needs += 1;
            self.streams.remove_user(stream);
        }
        Ok(progress)
    }

    /// Frees the workspaces of the chosen handles and streams, and says how many bytes that was.
    pub fn release_workspaces(&mut self, is_chosen: impl Fn(Handle, StreamId) -> bool) -> usize {
        let before = self.backing.stats.workspace_bytes.current;
        for key @ (_, stream) in self.workspaces.of(is_chosen) {
            // A free may close its stream, which frees that stream's other workspaces.
            let Some(grant) = self.workspaces.blocks.remove(&key) else { continue };
            self.backing.stats.workspace_bytes.sub(self.books.requested(grant.id));
            self.account_mut(stream).needs -= 1;
            self.streams.add_user(stream);
            self.free(grant.id);
        }
        before - self.backing.stats.workspace_bytes.current
    }
}
