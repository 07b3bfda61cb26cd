//! A growable for a host, which may lend ranges of it to tensors.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::deferred::DeferredFrees;
use crate::allocator::{GrowableBytes, Pool, Stream};
use crate::block::Block;
use crate::driver::cuda::is_forked;
use crate::driver::{Event, RawStream};
use crate::error::{Error, Result};
use crate::streams::StreamKey;
use crate::sync::locked;

/// No range that is on loan loses its memory. All figures are bytes.
pub struct HostGrowable {
    stream: Stream,
    /// `None` only as it is dropped.
    block: Option<Block>,
    state: Mutex<State>,
    deferred: Weak<DeferredFrees>,
}

struct State {
    bytes: GrowableBytes,
    loans: Vec<Weak<Range<usize>>>,
    /// A borrower may have used a stream that can be destroyed without notice, so only a wait for the device
    /// is sure to come after its work.
    has_unseen_uses: bool,
}

/// A range on loan. It keeps the growable alive.
pub struct Loan {
    range: Arc<Range<usize>>,
    lender: Arc<HostGrowable>,
}

impl Loan {
    /// Whose it is, and which bytes.
    pub fn source(&self) -> (Arc<HostGrowable>, Range<usize>) {
        (self.lender.clone(), Range::clone(&self.range))
    }
}

impl HostGrowable {
    /// With a `step` of 0, it follows from the maximum.
    pub fn new(
        stream: &Stream,
        pool: Option<Pool>,
        max_len: usize,
        step: usize,
    ) -> Result<Arc<Self>> {
        Self::deferring_to(Weak::new(), stream, pool, max_len, step)
    }

    pub(super) fn deferring_to(
        deferred: Weak<DeferredFrees>,
        stream: &Stream,
        pool: Option<Pool>,
        max_len: usize,
        step: usize,
    ) -> Result<Arc<Self>> {
        let (bytes, block) = GrowableBytes::new(stream, pool, max_len, step)?;
        let state = Mutex::new(State { bytes, loans: Vec::new(), has_unseen_uses: false });
        Ok(Arc::new(Self { stream: stream.clone(), block: Some(block), state, deferred }))
    }

    /// It never changes.
    pub fn address(&self) -> u64 {
        self.block.as_ref().map_or(0, Block::address)
    }

    /// The ordinal of its device.
    pub fn device(&self) -> usize {
        self.stream.allocator.device()
    }

    /// Its length, its capacity and its step.
    pub fn sizes(&self) -> [usize; 3] {
        let bytes = &self.state().bytes;
        [bytes.len(), bytes.capacity(), bytes.step()]
    }

    /// Shrinking gives back the capacity above the new length.
    pub fn resize(&self, len: usize) -> Result<()> {
        let mut state = self.state();
        if len >= state.bytes.len() {
            return state.bytes.reserve(len, |_| Ok(())).map(|()| state.bytes.set_len(len));
        }
        let going = len..state.bytes.len();
        self.prepare_to_free(&mut state, going)?;
        state.bytes.shrink(len)
    }

    /// Makes the capacity at least this.
    pub fn reserve(&self, capacity: usize) -> Result<()> {
        self.state().bytes.reserve(capacity, |_| Ok(()))
    }

    /// Puts memory behind a range.
    pub fn back(&self, range: Range<usize>) -> Result<()> {
        self.state().bytes.back(range, |_| Ok(()))
    }

    /// Undoes that, above the length.
    pub fn release(&self, range: Range<usize>) -> Result<()> {
        let mut state = self.state();
        self.prepare_to_free(&mut state, range.clone())?;
        state.bytes.release(range)
    }

    /// For a stream of the same device.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        self.state().bytes.record_stream(stream)
    }

    /// Lends a range for work on `stream`, which is made to wait for the growable's own. With `None`, the
    /// borrower sees to that.
    ///
    /// # Safety
    /// `stream` must be a live stream of the device, or a default one.
    #[allow(unsafe_code)]
    pub unsafe fn lend(
        self: &Arc<Self>,
        range: Range<usize>,
        stream: Option<usize>,
    ) -> Result<Loan> {
        let (mut state, own) = (self.state(), self.stream.key);
        if range.start > range.end.min(state.bytes.max_len())
            || !state.bytes.is_usable(range.clone())
        {
            return Err(Error::Growable("the range is neither within its length nor backed"));
        }
        let (user, device) =
            (stream.map(|it| StreamKey::here(RawStream(it))), self.stream.allocator.open_device());
        if let Some(user) = user.filter(|&it| it != own) {
            let in_capture = Error::Capture("a growable can't be lent across the edge of one");
            if device.is_capturing(user.raw)? {
                return Err(in_capture);
            }
            Event::record(device, own.stand_in())?
                .ok_or(in_capture)?
                .hold_back(user.raw, device.context)?;
        }
        let range = Arc::new(range);
        state.has_unseen_uses |= user != Some(own);
        state.loans.retain(|loan| loan.strong_count() > 0);
        state.loans.push(Arc::downgrade(&range));
        Ok(Loan { range, lender: self.clone() })
    }

    fn prepare_to_free(&self, state: &mut State, range: Range<usize>) -> Result<()> {
        let mut loans = state.loans.iter().filter_map(Weak::upgrade).peekable();
        let has_loans = loans.peek().is_some();
        if loans.any(|it| it.start.max(range.start) < it.end.min(range.end)) {
            return Err(Error::Growable("a tensor or an array still views that range"));
        }
        if state.has_unseen_uses && !self.stream.allocator.wait_for_device()? {
            return Err(Error::Capture(
                "a growable that other streams may use can't shrink during one",
            ));
        }
        state.has_unseen_uses &= has_loans;
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }
}

impl Drop for HostGrowable {
    /// With nowhere to defer it to, a leak is better than taking memory from under a kernel.
    fn drop(&mut self) {
        let Some(block) = self.block.take().filter(|_| !is_forked()) else { return };
        if self.prepare_to_free(&mut self.state(), 0..0).is_ok() {
            let _ = self.stream.allocator.free(block);
        } else if let Some(deferred) = self.deferred.upgrade() {
            deferred.add_growable(block);
        }
    }
}
