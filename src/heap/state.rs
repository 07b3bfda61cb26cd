//! What the heap's lock guards.

use std::sync::Arc;

use smallvec::SmallVec;

use super::memory::Memory;
use crate::driver::{ChunkFlags, Device, Outcome};
use crate::placement::Policy;
use crate::settings::Settings;
use crate::streams::{Fence, StreamFences, StreamKey};
use crate::tables::{
    AddressTable, CaptureTable, Epochs, Holds, Layout, PoolTable, Recorder, Workspaces,
};
use crate::types::{AliasId, BlockId, Epoch, GraphId, PoolId, StreamId};
use crate::units::Address;

/// What the passing of a fence sets free.
pub(super) enum Deferred {
    /// The stream's cached blocks of this epoch.
    Frees(StreamId, Epoch),
    Stale(SmallVec<[BlockId; 4]>),
    /// An alias that has been retired.
    Alias(AliasId),
    /// One hold on each block.
    Holds(SmallVec<[BlockId; 4]>),
    /// A graph that has been dropped.
    Graph(GraphId),
    /// An import that has been dropped, by its start. It goes with the last clone.
    Import(Arc<Address>),
    Nothing,
}

/// The owners of one device's state. The modules of `heap` route between them.
pub(crate) struct Heap {
    pub(super) device: Arc<Device>,
    pub(super) memory: Memory,
    pub(super) streams: StreamFences<Deferred>,
    pub(super) epochs: Epochs,
    pub(super) holds: Holds,
    pub(super) captures: CaptureTable,
    pub(super) workspaces: Workspaces,
    /// Only a host fills it.
    pub addresses: AddressTable,
    /// Set while the executor has claimed blocks. No fence is acted upon then, so the states that
    /// those go back to stay true.
    pub(super) are_fences_paused: bool,
    /// Some work uses the memory, and no fence will ever be behind it.
    pub(super) has_unfenced_work: bool,
    /// Whether the user has had the warning that blocks overflow.
    pub(super) has_overflowed: bool,
}

impl Heap {
    /// `granule` is `None` on the fallback.
    pub(super) fn new(device: Arc<Device>, granule: Option<usize>, settings: Settings) -> Self {
        let (epochs, holds, captures, workspaces, addresses) = Default::default();
        let mut memory = Memory::new(Policy::new(settings.clone(), device.total_bytes, granule));
        memory.recorder.history.set(settings.history, settings.backtraces);
        Self {
            streams: StreamFences::new(device.clone()),
            device,
            memory,
            epochs,
            holds,
            captures,
            workspaces,
            addresses,
            are_fences_paused: false,
            has_unfenced_work: false,
            has_overflowed: false,
        }
    }

    pub fn settings(&self) -> &Settings {
        self.memory.policy.settings()
    }

    pub fn set_settings(&mut self, settings: Settings) {
        self.memory.recorder.history.set(settings.history, settings.backtraces);
        self.memory.policy = self.memory.policy.with_settings(settings);
    }

    /// For the new chunks of all pools that have no flags of their own.
    pub fn set_general_flags(&mut self, flags: ChunkFlags) {
        self.memory.pools.set_flags(PoolId::GENERAL, flags);
    }

    pub fn blocks(&self) -> &Layout {
        &self.memory.blocks
    }

    pub fn pools(&self) -> &PoolTable {
        &self.memory.pools
    }

    pub fn has_graphs(&self) -> bool {
        self.captures.graphs().next().is_some()
    }

    pub fn recorder(&mut self) -> &mut Recorder {
        &mut self.memory.recorder
    }

    #[inline]
    pub fn find_stream(&mut self, key: StreamKey) -> Option<StreamId> {
        self.streams.table.find_again(key)
    }

    pub fn stream_handle(&self, stream: StreamId) -> u64 {
        self.streams.table.handle(stream)
    }

    /// From now on, each fence is behind the work of every known stream.
    pub fn use_barriers(&mut self) {
        self.streams.use_barriers();
    }

    /// Such a fence, behind what is queued now. `None` if a capture is in the way.
    pub fn fence_everything(&mut self) -> Outcome<Option<Fence>> {
        self.streams.fence_everything()
    }

    /// Whether a wait for the whole device would break a capture that we can know of.
    pub fn sees_a_capture(&self) -> Outcome<bool> {
        self.streams.sees_a_capture()
    }

    /// A capture that gets no memory from us is about to begin, or has ended.
    pub fn count_outside_capture(&mut self, begins: bool) {
        self.streams.count_outside_capture(begins);
    }

    pub fn note_unfenced_work(&mut self) {
        self.has_unfenced_work = true;
    }
}
