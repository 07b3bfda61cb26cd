//! The blocks that cuBLAS works in.

use std::collections::BTreeMap;

use crate::types::{Allocation, BlockId, StreamId};

/// A `cublasHandle_t`. No caller can name a wrapped one, and so free a workspace that it has set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CublasHandle {
    Raw(usize),
    #[cfg(feature = "cublas")]
    Wrapped(usize),
}

/// There is at most one block for each stream and handle.
#[derive(Default)]
pub(crate) struct Workspaces(BTreeMap<(StreamId, CublasHandle), Allocation>);

impl Workspaces {
    pub fn get(&self, stream: StreamId, handle: CublasHandle) -> Option<Allocation> {
        self.0.get(&(stream, handle)).copied()
    }

    /// Keeps `block`, unless there is one already. Gives the one that it keeps.
    pub fn insert(
        &mut self,
        stream: StreamId,
        handle: CublasHandle,
        block: Allocation,
    ) -> Allocation {
        *self.0.entry((stream, handle)).or_insert(block)
    }

    pub fn has_any(&self, stream: StreamId) -> bool {
        let next = self.0.range((stream, CublasHandle::Raw(0))..).next();
        next.is_some_and(|(&(its, _), _)| its == stream)
    }

    pub fn blocks(&self) -> impl Iterator<Item = (StreamId, BlockId)> {
        self.0.iter().map(|(&(stream, _), block)| (stream, block.id))
    }

    pub fn take(
        &mut self,
        is_chosen: impl Fn(StreamId, CublasHandle) -> bool,
    ) -> Vec<(StreamId, BlockId)> {
        let chosen = self.0.extract_if(.., |&(stream, handle), _| is_chosen(stream, handle));
        chosen.map(|((stream, _), block)| (stream, block.id)).collect()
    }
}
