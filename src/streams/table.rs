//! The streams that the allocator knows: their handles, and who keeps them open.

use std::collections::BTreeMap;

use smallvec::SmallVec;

use super::key::StreamKey;
use super::owner::StreamOwner;
use crate::driver::Device;
use crate::types::StreamId;

#[derive(Default)]
struct Slot {
    /// `None` once closed: the handle may have been destroyed.
    key: Option<StreamKey>,
    /// Several wrappers may stand for one handle.
    owners: SmallVec<[StreamOwner; 1]>,
    /// The caller's handles to the stream, plus its live blocks.
    users: usize,
    is_watched: bool,
}

/// Each open stream has one slot, and a handle is given out only while its stream is open.
#[derive(Default)]
pub(crate) struct StreamTable {
    slots: Vec<Slot>,
    open: BTreeMap<StreamKey, StreamId>,
    watched: Vec<StreamId>,
    last_found: StreamId,
}

impl StreamTable {
    pub fn find(&self, key: StreamKey) -> Option<StreamId> {
        self.open.get(&key).copied()
    }

    /// The same, and quick for the stream that was found last.
    #[inline]
    pub fn find_again(&mut self, key: StreamKey) -> Option<StreamId> {
        if self.slots.get(self.last_found.0 as usize)?.key != Some(key) {
            self.last_found = self.find(key)?;
        }
        Some(self.last_found)
    }

    /// Every slot, vacant ones too.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = StreamId> + use<> {
        (0..self.slots.len() as u32).map(StreamId)
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// The stream may now have a cache or a fence, or have to be closed.
    #[inline]
    pub fn watch(&mut self, id: StreamId) {
        if !std::mem::replace(&mut self.slots[id.0 as usize].is_watched, true) {
            self.watched.push(id);
        }
    }

    /// The only streams that a miss looks at, so that idle ones cost it nothing. Lowest first.
    pub fn watched(&self) -> SmallVec<[StreamId; 8]> {
        let mut ids = SmallVec::from_slice(&self.watched);
        ids.sort_unstable();
        ids
    }

    pub fn unwatch(&mut self, ids: &[StreamId]) {
        ids.iter().for_each(|id| self.slots[id.0 as usize].is_watched = false);
        self.watched.retain(|id| self.slots[id.0 as usize].is_watched);
    }

    /// `None` if it is closed.
    #[inline]
    pub fn key(&self, id: StreamId) -> Option<StreamKey> {
        self.slot(id).key
    }

    /// `None` also if it is another thread's default stream.
    pub fn key_here(&self, id: StreamId) -> Option<StreamKey> {
        self.key(id).filter(|key| key.is_here())
    }

    pub fn handle(&self, id: StreamId) -> u64 {
        self.key(id).map_or(0, StreamKey::handle)
    }

    #[inline]
    pub fn is_thread_bound(&self, id: StreamId) -> bool {
        self.key(id).is_some_and(StreamKey::is_thread_bound)
    }

    #[inline]
    pub fn add_user(&mut self, id: StreamId) {
        self.slots[id.0 as usize].users += 1;
    }

    /// Says whether that was the last.
    #[inline]
    pub fn remove_user(&mut self, id: StreamId) -> bool {
        let slot = &mut self.slots[id.0 as usize];
        slot.users -= 1;
        slot.users == 0
    }

    pub fn users(&self, id: StreamId) -> usize {
        self.slot(id).users
    }

    /// Whether the handle stays valid with no users.
    pub fn can_linger(&self, id: StreamId) -> bool {
        self.key(id) == Some(StreamKey::LEGACY) || !self.slot(id).owners.is_empty()
    }

    /// For a stream with no users: whether it will get no more work that we must know of.
    pub fn is_abandoned(&self, id: StreamId) -> bool {
        let Slot { key, owners, .. } = self.slot(id);
        *key != Some(StreamKey::LEGACY) && owners.iter().all(StreamOwner::is_last)
    }

    /// Adds a user to a stream. A new one takes a closed slot that has no user and is `reusable`.
    pub(super) fn open(
        &mut self,
        key: StreamKey,
        owner: Option<StreamOwner>,
        reusable: impl Fn(StreamId) -> bool,
        device: &Device,
    ) -> StreamId {
        let id = self.find(key).unwrap_or_else(|| {
            let is_vacant = |&id: &_| self.key(id).is_none() && self.users(id) == 0 && reusable(id);
            let id = self.ids().find(is_vacant).unwrap_or(StreamId(self.slots.len() as u32));
            self.slots.resize_with(self.slots.len().max(id.0 as usize + 1), Slot::default);
            self.open.insert(key, id);
            id
        });
        let slot = &mut self.slots[id.0 as usize];
        (slot.key, slot.users) = (Some(key), slot.users + 1);
        if let Some(owner) = owner.filter(|new| !slot.owners.contains(new)) {
            // The first may be the one that destroys the handle. The rest can go when unused.
            match slot.owners.iter_mut().skip(1).find(|it| it.is_last()) {
                Some(unused) => device.discard(std::mem::replace(unused, owner)),
                None => slot.owners.push(owner),
            }
        }
        id
    }

    pub(super) fn close(&mut self, id: StreamId, device: &Device) {
        let slot = &mut self.slots[id.0 as usize];
        slot.key.take().map(|key| self.open.remove(&key));
        if !slot.owners.is_empty() {
            device.discard(std::mem::take(&mut slot.owners));
        }
    }

    #[inline]
    fn slot(&self, id: StreamId) -> &Slot {
        &self.slots[id.0 as usize]
    }
}
