//! A buffer's block, and what each use of it on a stream sets in motion.
//!
//! A use has two needs. The block must outlast it, which is always seen to. And it must come after
//! the uses that it clashes with, which is seen to unless cudarc has been told to track nothing.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaEvent, CudaStream, SyncOnDrop, sys};

use super::order::{Access, Order};
use super::use_events::{UseEvents, UsingStream};
use crate::adapters::cudarc::failure;
use crate::allocator::{Allocator, Export, Pool, Stream};
use crate::block::Block;
use crate::driver::cuda::is_forked;
use crate::driver::{Device, Event, Outcome, RawEvent, RawStream};
use crate::error::{DriverError, Error, Result, code};
use crate::heap::{captured, fast_path, free};
use crate::streams::{StreamKey, StreamOwner};

/// More threads' default streams than this are remembered as one: threads come and go.
const MOST_THREADS: usize = 64;

const NOTHING_AFTER: SyncOnDrop<'static> = SyncOnDrop::Record(None);

/// The stream that a buffer was allocated on.
#[derive(Debug)]
pub(super) struct Home {
    /// First, so that `stream` has the last reference when it is dropped, and destroys it.
    pub cuda: Arc<CudaStream>,
    pub stream: Stream,
    pub pool: Option<Pool>,
}

/// A stream that has used the buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Party {
    /// The home or a default stream. It is sure to exist, so its event can wait until needed.
    Lasting(StreamKey),
    Passing(UsingStream),
}

pub(super) struct Storage {
    block: Block,
    pub home: Arc<Home>,
    order: Mutex<Order<Party>>,
    use_events: UseEvents,
    /// Set if a use may have no fence behind it. The block is then never freed.
    is_forfeit: AtomicBool,
}

impl Storage {
    pub fn new(block: Block, home: Arc<Home>) -> Self {
        let order = Mutex::new(Order::new(Party::Lasting(home.stream.key)));
        Self { block, home, order, use_events: UseEvents::default(), is_forfeit: false.into() }
    }

    pub fn address(&self) -> u64 {
        self.block.address()
    }

    pub fn record_stream(&self, stream: &Arc<CudaStream>) -> Result<()> {
        self.allocator().record_stream(&self.block, &self.allocator().stream(stream)?)
    }

    pub fn set_cold(&self, is_cold: bool) -> Result<()> {
        self.allocator().set_cold(&self.block, is_cold)
    }

    pub fn export(&self) -> Result<Export> {
        self.allocator().export(&self.block)
    }

    #[inline]
    pub fn require_awake(&self) -> Result<()> {
        if self.block.is_empty() {
            return Ok(());
        }
        self.allocator().check_sleepers(|heap| {
            heap.pools().require_awake(heap.blocks().pool(self.block.id()).id())
        })
    }

    /// Makes the home stream wait for every use so far, before a growable's memory is written or freed.
    pub fn prepare_to_change(&self) -> Result<()> {
        let home = &self.home;
        home.stream.id_here(self.allocator())?;
        self.require_awake()?;
        let is_thread_capturing =
            self.may_be_captured() && captured::is_thread_capturing(&self.allocator().lock());
        if is_thread_capturing || self.device().is_capturing(home.stream.key.raw)? {
            return Err(Error::growable_in_capture());
        }
        if self.is_forfeit.load(Ordering::Relaxed) {
            return Err(Error::Growable("it has had a use that nothing could wait for"));
        }
        Ok(self.try_use_on(&home.cuda, Access::Write).map(drop)?)
    }

    /// What cudarc gets for a use of `address` on `stream`. If the buffer is asleep or the use can't
    /// be ordered, that is null, which the driver refuses at once, and an error for the context's
    /// next call.
    pub fn hand_over<'a>(
        &'a self,
        address: u64,
        stream: &'a CudaStream,
        access: Access,
    ) -> (u64, SyncOnDrop<'a>) {
        let after = if self.reports_sleep(stream) { None } else { self.use_on(stream, access) };
        after.map_or((0, NOTHING_AFTER), |after| (address, after))
    }

    /// Prepares for a use on `stream`. The result is to be dropped once that has been queued, and
    /// with `None` it must not be.
    fn use_on<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Option<SyncOnDrop<'a>> {
        self.try_use_on(stream, access).map(Some).unwrap_or_else(|error| {
            let is_cut_off = error.code == code::CAPTURE_ISOLATION;
            if !is_cut_off && self.wait_on_host(&self.order(), access).is_ok() {
                return Some(self.wait_afterwards(stream));
            }
            report(error, stream);
            None
        })
    }

    /// Makes the buffer's stream wait for an event of cudarc's.
    pub fn follow(&self, event: &CudaEvent) {
        let (home, event) = (self.home.stream.key.raw, RawEvent(event.cu_event() as usize));
        if self.device().call(|driver| driver.make_stream_wait(home, event)).is_err() {
            self.forfeit();
        }
    }

    pub fn note_split(&self) {
        self.order().split();
    }

    pub fn is_in_step_with_thread(&self) -> Outcome<bool> {
        if !self.may_be_captured() {
            return Ok(true);
        }
        captured::is_in_step_with_thread(&mut self.allocator().lock(), self.home.stream.id)
    }

    /// Prepares for a use whose stream cudarc doesn't name. It is taken to be the buffer's own, or
    /// one that this thread is capturing.
    pub fn use_unseen(&self, access: Access) {
        let stream = &*self.home.cuda;
        if self.reports_sleep(stream) {
            return;
        }
        if !self.may_be_captured()
            || !captured::hold_for_this_thread(&mut self.allocator().lock(), self.block.id())
        {
            return drop(self.use_on(stream, access));
        }
        let _ = self.order_capture(stream, access).map_err(|error| report(error, stream));
    }

    fn reports_sleep(&self, stream: &CudaStream) -> bool {
        let is_asleep = self.require_awake().is_err();
        if is_asleep {
            let error = cudarc::driver::DriverError(sys::CUresult::CUDA_ERROR_NOT_MAPPED);
            stream.context().record_err::<()>(Err(error));
        }
        is_asleep
    }

    fn try_use_on<'a>(&'a self, stream: &'a CudaStream, access: Access) -> Outcome<SyncOnDrop<'a>> {
        if self.block.is_empty() {
            return Ok(NOTHING_AFTER);
        }
        let using @ UsingStream { key, .. } = UsingStream::of(stream);
        let is_ours = self.device().owns(using.context);
        let is_home = is_ours && key == self.home.stream.key;
        if is_home && !self.may_be_captured() {
            let mut order = self.order();
            if order.ahead_of(Party::Lasting(key), access).is_empty() {
                order.note(Party::Lasting(key), access);
                return Ok(NOTHING_AFTER);
            }
        }
        if is_ours && self.device().is_capturing(key.raw)? {
            self.hold_for_graph(key, is_home)?;
            return self.order_capture(stream, access).map(|()| NOTHING_AFTER);
        }

        let is_lasting = is_home || is_ours && key.is_default();
        if is_lasting && !is_home {
            // An exiting thread's stream would be closed before the use is queued. The legacy
            // stream waits for it.
            let raw = if StreamOwner::is_thread_exiting() { RawStream::LEGACY } else { key.raw };
            let user = self.allocator().open_default_stream(raw);
            free::record_stream(&mut self.allocator().lock(), self.block.id(), user.id);
        }
        if !stream.context().is_event_tracking() {
            let is_recorded = is_lasting || is_ours && self.record_if_known(key);
            return Ok(if is_recorded { NOTHING_AFTER } else { self.wait_afterwards(stream) });
        }
        let user = if is_lasting { Party::Lasting(key) } else { Party::Passing(using) };
        self.order_use(user, stream, access)
    }

    fn order_use<'a>(
        &'a self,
        user: Party,
        stream: &'a CudaStream,
        access: Access,
    ) -> Outcome<SyncOnDrop<'a>> {
        let (mut order, UsingStream { context, key }) = (self.order(), UsingStream::of(stream));
        for party in order.ahead_of(user, access) {
            self.sure_event_after(party)?
                .map_or(Ok(()), |event| event.hold_back(key.raw, context))?;
        }
        let after = match user {
            Party::Lasting(_) => NOTHING_AFTER,
            Party::Passing(_) if stream.context().is_managing_stream_synchronization() => {
                let event = self.use_events.event_for(stream).map_err(failure("cuEventCreate"))?;
                SyncOnDrop::Record(Some((event, stream)))
            }
            // cudarc would record nothing. Once the host has waited, nothing need be remembered.
            Party::Passing(_) => return Ok(self.wait_afterwards(stream)),
        };
        order.note(user, access);
        let is_a_threads = |party| matches!(party, Party::Lasting(key) if key.is_thread_bound());
        order.merge_readers(MOST_THREADS, is_a_threads, Party::Lasting(StreamKey::LEGACY));
        Ok(after)
    }

    fn hold_for_graph(&self, user: StreamKey, is_home: bool) -> Outcome {
        if is_home {
            captured::hold_if_captured(
                &mut self.allocator().lock(),
                self.block.id(),
                self.home.stream.id,
            );
        } else if let Some(capture) = self.device().capture_id(user.raw)? {
            captured::hold_for_capture(&mut self.allocator().lock(), self.block.id(), capture);
        }
        Ok(())
    }

    /// A captured stream can't wait for work outside its capture, so the host does. Within a
    /// capture, the order is that of the caller's forks and joins.
    fn order_capture(&self, stream: &CudaStream, access: Access) -> Outcome {
        if stream.context().is_event_tracking() {
            let (mut order, home) = (self.order(), Party::Lasting(self.home.stream.key));
            self.wait_on_host(&order, access)?;
            order.note(home, access);
            order.note_graph(home, access);
        }
        Ok(())
    }

    fn wait_on_host(&self, order: &Order<Party>, access: Access) -> Outcome {
        let mut events = order.clashing(access).into_iter().map(|party| self.event_after(party));
        events.try_for_each(|event| event?.map_or(Ok(()), |event| event.wait()))
    }

    /// `None` for a stream that is in a capture.
    fn event_after(&self, party: Party) -> Outcome<Option<Event>> {
        match party {
            Party::Lasting(key) => Event::record(self.device(), key.stand_in()),
            Party::Passing(using) => {
                Ok(self.use_events.event_of(using).map(|event| adopt(self.device(), event.clone())))
            }
        }
    }

    /// `None` only if there is nothing to wait for. Of the streams in a capture, that is known just
    /// of the one that it began on.
    fn sure_event_after(&self, party: Party) -> Outcome<Option<Event>> {
        let key = match (self.event_after(party)?, party) {
            (None, Party::Lasting(key)) => key,
            (event, _) => return Ok(event),
        };
        // The executor keeps our captures from beginning or ending between the two questions.
        let executor = self.allocator().heap().executor();
        if captured::is_origin(&executor, key) {
            return Ok(None);
        }
        let cut_off = DriverError { call: "cuEventRecord", code: code::CAPTURE_ISOLATION };
        self.event_after(party)?.ok_or(cut_off).map(Some)
    }

    /// For a use that nothing else can fence. The wait would break this thread's capture.
    fn wait_afterwards<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        if self.may_be_captured() && captured::is_thread_capturing(&self.allocator().lock()) {
            self.forfeit();
            return NOTHING_AFTER;
        }
        SyncOnDrop::sync_stream(stream)
    }

    fn forfeit(&self) {
        self.is_forfeit.store(true, Ordering::Relaxed);
        self.allocator().lock_for_drop().into_iter().for_each(|mut heap| heap.note_unfenced_work());
    }

    fn record_if_known(&self, key: StreamKey) -> bool {
        let mut heap = self.allocator().lock();
        let known = heap.find_stream(key);
        known.inspect(|&user| free::record_stream(&mut heap, self.block.id(), user)).is_some()
    }

    fn may_be_captured(&self) -> bool {
        self.allocator().open_captures().load(Ordering::Acquire) > 0 && !self.block.is_empty()
    }

    fn order(&self) -> MutexGuard<'_, Order<Party>> {
        self.order.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn allocator(&self) -> &Allocator {
        &self.home.stream.allocator
    }

    fn device(&self) -> &Arc<Device> {
        self.allocator().open_device()
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if is_forked() {
            // cudarc would destroy them through the driver.
            return self.use_events.take_events().for_each(std::mem::forget);
        }
        if *self.is_forfeit.get_mut() || self.block.is_empty() {
            return;
        }
        let allocator = &self.home.stream.allocator;
        let events =
            self.use_events.take_events().map(|event| adopt(allocator.open_device(), event));
        let unfinished = events.filter(|event| event.has_passed() != Ok(true));
        let unfinished: Vec<_> = unfinished.map(Into::into).collect();
        let Some(mut heap) = allocator.lock_for_drop() else { return };
        if unfinished.is_empty() {
            fast_path::free(&mut heap, self.block.id());
        } else {
            fast_path::free_after(&mut heap, self.block.id(), unfinished);
        }
        allocator.end_free(heap);
    }
}

fn adopt(device: &Arc<Device>, event: Arc<CudaEvent>) -> Event {
    Event::adopt(device, RawEvent(event.cu_event() as usize), event)
}

/// cudarc's traits can't fail. As with its own slices, the context's next call returns the error.
fn report(error: DriverError, stream: &CudaStream) {
    let result = match error.code {
        code::CAPTURE_ISOLATION => sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
        _ => sys::CUresult::CUDA_ERROR_UNKNOWN,
    };
    stream.context().record_err::<()>(Err(cudarc::driver::DriverError(result)));
}
