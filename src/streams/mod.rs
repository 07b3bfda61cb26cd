//! The streams that memory is ordered on: their lives here, and their fences in `waiting`.
//!
//! Fences are recorded late, when somebody else wants the memory, so a free costs no driver call.
//! That needs the stream's handle, so a stream is kept alive until it is [closed](Streams::close).

mod barrier;
mod fence;
mod key;
mod owner;
mod queue;
mod waiting;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use smallvec::SmallVec;

use self::barrier::Barrier;
pub(crate) use self::fence::Fence;
pub(crate) use self::key::{StreamKey, ThreadKey};
pub(crate) use self::owner::StreamOwner;
use self::queue::Queue;
use crate::driver::{Device, Event};

/// A stream's slot. It is used again once nothing refers to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId(pub u32);

struct Slot<T> {
    /// `None` once closed: the handle may have been destroyed.
    key: Option<StreamKey>,
    /// Several wrappers may stand for one handle.
    owners: SmallVec<[StreamOwner; 1]>,
    /// The caller's handles to the stream, plus its live blocks.
    users: usize,
    queue: Queue<T>,
    /// On a thread's default stream, an event behind all that depends on the stream so far.
    mark: Option<Event>,
}

impl<T> Slot<T> {
    fn is_vacant(&self) -> bool {
        self.key.is_none() && self.users == 0 && self.queue.is_empty()
    }
}

/// `T` is what waits behind a fence.
pub(crate) struct Streams<T> {
    device: Arc<Device>,
    slots: Vec<Slot<T>>,
    open: HashMap<StreamKey, StreamId>,
    last_found: StreamId,
    /// Fences on streams that we don't know, in no order.
    loose: VecDeque<(Fence, T)>,
    /// Recorded again and again, to see whether a stream is idle.
    probe: Option<Event>,
    barrier: Barrier,
    /// While set, the legacy stream is left alone: a blocking stream may join the capture at any
    /// moment, and an event on the legacy stream would then break it.
    pub is_capture_open: bool,
}

impl<T> Streams<T> {
    pub fn new(device: Arc<Device>) -> Self {
        let (slots, open, last_found, loose, barrier) = Default::default();
        Self {
            device,
            slots,
            open,
            last_found,
            loose,
            probe: None,
            barrier,
            is_capture_open: false,
        }
    }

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

    /// Adds a user to a stream, which gets a slot if it has none.
    pub fn open(&mut self, key: StreamKey, owner: Option<StreamOwner>) -> StreamId {
        let id = *self.open.entry(key).or_insert_with(|| {
            let vacant = self.slots.iter().position(Slot::is_vacant);
            StreamId(vacant.unwrap_or(self.slots.len()) as u32)
        });
        if id.0 as usize == self.slots.len() {
            let (owners, queue) = (SmallVec::new(), Queue::new());
            self.slots.push(Slot { key: None, owners, users: 0, queue, mark: None });
        }
        let slot = &mut self.slots[id.0 as usize];
        slot.key = Some(key);
        slot.users += 1;
        if let Some(owner) = owner.filter(|new| !slot.owners.contains(new)) {
            // The first may be the one that destroys the handle. The rest can go when unused.
            match slot.owners.iter_mut().skip(1).find(|it| it.is_last()) {
                Some(unused) => self.device.discard(std::mem::replace(unused, owner)),
                None => slot.owners.push(owner),
            }
        }
        id
    }

    /// `None` if it is closed.
    pub fn key(&self, id: StreamId) -> Option<StreamKey> {
        self.slot(id).key
    }

    pub fn handle(&self, id: StreamId) -> u64 {
        self.key(id).map_or(0, StreamKey::handle)
    }

    #[inline]
    pub fn add_user(&mut self, id: StreamId) {
        self.slot_mut(id).users += 1;
    }

    /// Says whether that was the last.
    #[inline]
    pub fn remove_user(&mut self, id: StreamId) -> bool {
        let slot = self.slot_mut(id);
        slot.users -= 1;
        slot.users == 0
    }

    pub fn users(&self, id: StreamId) -> usize {
        self.slot(id).users
    }

    /// Whether the handle stays valid with no users.
    pub fn can_linger(&self, id: StreamId) -> bool {
        let slot = self.slot(id);
        slot.key == Some(StreamKey::LEGACY) || !slot.owners.is_empty()
    }

    /// For a stream with no users: whether it will get no more work that we must know of.
    pub fn is_abandoned(&self, id: StreamId) -> bool {
        let slot = self.slot(id);
        slot.key != Some(StreamKey::LEGACY) && slot.owners.iter().all(StreamOwner::is_last)
    }

    /// The slot stays taken until it has no users and its fences have passed.
    pub fn close(&mut self, id: StreamId) {
        if self.key(id).is_some() {
            self.keep_outstanding_fences();
            self.forget_handle(id);
        }
    }

    fn forget_handle(&mut self, id: StreamId) {
        self.void_barrier();
        let slot = &mut self.slots[id.0 as usize];
        slot.key.take().map(|key| self.open.remove(&key));
        slot.mark = None;
        if !slot.owners.is_empty() {
            self.device.discard(std::mem::take(&mut slot.owners));
        }
    }

    /// Every slot, vacant ones too.
    pub fn ids(&self) -> impl Iterator<Item = StreamId> + use<T> {
        (0..self.slots.len() as u32).map(StreamId)
    }

    fn slot(&self, id: StreamId) -> &Slot<T> {
        &self.slots[id.0 as usize]
    }

    #[inline]
    fn slot_mut(&mut self, id: StreamId) -> &mut Slot<T> {
        &mut self.slots[id.0 as usize]
    }
}

impl<T> Drop for Streams<T> {
    fn drop(&mut self) {
        self.ids().for_each(|id| self.close(id));
    }
}
