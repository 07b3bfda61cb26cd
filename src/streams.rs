//! The streams that memory is ordered on, and the fences in them.
//!
//! Fences are recorded late, when somebody else wants the memory, so a free costs no driver call.
//! That needs the stream's handle, so a stream is kept alive until it is [closed](Streams::close).

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::driver::{Device, Event, Outcome, RawStream, with_second_try};

/// A stream's slot. It is used again once nothing refers to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StreamId(pub u32);

/// Whatever keeps a stream's handle valid.
pub(crate) type StreamOwner = Box<dyn Any + Send>;

/// A point in a stream's work. It can be waited for without the allocator's lock.
pub(crate) struct Fence {
    device: Arc<Device>,
    /// Absent if the driver would not record one. Only an idle stream or device passes it then.
    event: Option<Event>,
    was_awaited: AtomicBool,
}

impl Fence {
    pub fn wait(&self) -> Outcome {
        match &self.event {
            Some(event) => event.wait(),
            None => self.device.call(|driver| driver.synchronize_context()),
        }?;
        self.was_awaited.store(true, Ordering::Release);
        Ok(())
    }

    /// `None` if there is no telling.
    fn has_passed(&self) -> Outcome<Option<bool>> {
        if self.was_awaited.load(Ordering::Acquire) {
            return Ok(Some(true));
        }
        self.event.as_ref().map(Event::has_passed).transpose()
    }
}

struct Slot<T> {
    /// `None` once closed: the handle may have been destroyed.
    raw: Option<RawStream>,
    owner: Option<StreamOwner>,
    /// The caller's handles to the stream, plus its live blocks.
    users: usize,
    /// Oldest first, each with what its passing sets free.
    fences: VecDeque<(Arc<Fence>, T)>,
}

impl<T> Slot<T> {
    fn is_vacant(&self) -> bool {
        self.raw.is_none() && self.fences.is_empty()
    }
}

/// `T` is what waits behind a fence.
pub(crate) struct Streams<T> {
    device: Arc<Device>,
    slots: Vec<Slot<T>>,
    open: HashMap<RawStream, StreamId>,
}

impl<T> Streams<T> {
    pub fn new(device: Arc<Device>) -> Self {
        Self { device, slots: Vec::new(), open: HashMap::new() }
    }

    /// Adds a user to a stream, which gets a slot if it has none.
    pub fn open(&mut self, raw: RawStream, owner: Option<StreamOwner>) -> StreamId {
        let id = *self.open.entry(raw).or_insert_with(|| {
            let vacant = self.slots.iter().position(Slot::is_vacant);
            StreamId(vacant.unwrap_or(self.slots.len()) as u32)
        });
        if id.0 as usize == self.slots.len() {
            self.slots.push(Slot { raw: None, owner: None, users: 0, fences: [].into() });
        }
        let slot = self.slot_mut(id);
        slot.raw = Some(raw);
        slot.users += 1;
        slot.owner = slot.owner.take().or(owner);
        id
    }

    pub fn is_closing(&self, id: StreamId) -> bool {
        self.slot(id).raw.is_none() && !self.slot(id).is_vacant()
    }

    #[inline]
    pub fn add_user(&mut self, id: StreamId) {
        self.slot_mut(id).users += 1;
    }

    /// Says whether that was the last. The caller then records its last fences, and closes it.
    #[inline]
    pub fn remove_user(&mut self, id: StreamId) -> bool {
        let slot = self.slot_mut(id);
        slot.users -= 1;
        slot.users == 0
    }

    /// Forgets the handle. The slot stays taken until its fences have passed.
    pub fn close(&mut self, id: StreamId) {
        let slot = &mut self.slots[id.0 as usize];
        slot.raw.take().map(|raw| self.open.remove(&raw));
        // Dropping a cudarc stream changes the current context, so give it ours to change.
        if let Some(owner) = slot.owner.take() {
            let _ = self.device.call(|_| {
                drop(owner);
                Ok(())
            });
        }
    }

    /// Every slot, vacant ones too.
    pub fn ids(&self) -> impl Iterator<Item = StreamId> + use<T> {
        (0..self.slots.len() as u32).map(StreamId)
    }

    /// Puts `cargo` behind all the work that is queued on the stream now.
    pub fn fence(&mut self, id: StreamId, cargo: T) {
        let record = |raw| with_second_try(|| Event::record(&self.device, raw)).ok();
        let event = self.slot(id).raw.and_then(record);
        let fence = Fence { device: self.device.clone(), event, was_awaited: false.into() };
        self.slot_mut(id).fences.push_back((Arc::new(fence), cargo));
    }

    pub fn fence_count(&self, id: StreamId) -> usize {
        self.slot(id).fences.len()
    }

    pub fn last_fence(&self, id: StreamId) -> Option<Arc<Fence>> {
        self.slot(id).fences.back().map(|(fence, _)| fence.clone())
    }

    /// Hands `passed` the cargo of each fence that has passed, oldest first. Says whether the
    /// stream is known to have no work at all.
    pub fn poll(&mut self, id: StreamId, passed: impl FnMut(T)) -> Outcome<bool> {
        let slot = &mut self.slots[id.0 as usize];
        // An event recorded on an idle stream takes a moment to pass, so ask the stream first.
        let is_idle = match slot.raw {
            Some(raw) => self.device.call(|driver| driver.stream_is_idle(raw))?,
            None => false,
        };
        let count = if is_idle { slot.fences.len() } else { count_passed(&slot.fences)? };
        slot.fences.drain(..count).map(|(_, cargo)| cargo).for_each(passed);
        Ok(is_idle)
    }

    #[cfg(feature = "sim")]
    pub fn cargo(&self, id: StreamId) -> impl Iterator<Item = &T> {
        self.slot(id).fences.iter().map(|(_, cargo)| cargo)
    }

    #[cfg(feature = "sim")]
    pub fn users(&self, id: StreamId) -> usize {
        self.slot(id).users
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

/// A fence that has passed vouches for all before it.
fn count_passed<T>(fences: &VecDeque<(Arc<Fence>, T)>) -> Outcome<usize> {
    let mut count = 0;
    for (index, (fence, _)) in fences.iter().enumerate() {
        match fence.has_passed()? {
            Some(true) => count = index + 1,
            Some(false) => break,
            None => {}
        }
    }
    Ok(count)
}
