//! Bytes that grow and shrink at one address. The typed buffer and the C interface are both built on this.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Pool, Stream};
use crate::block::Block;
use crate::error::{Error, Result, code};
use crate::heap::fast_path::{self, Purpose};
use crate::heap::slow_path::growable as addresses;
use crate::heap::{Heap, free, growable};
use crate::range_set::RangeSet;
use crate::types::{Allocation, BlockId, Fixed, PoolId, Request, StreamId};
use crate::units::{BLOCK_ALIGN, MIB};

/// No process has more addresses.
const MOST_BYTES: usize = 1 << 47;
/// The default step is the maximum over this, within a granule and the next.
const STEPS: usize = 64;
/// Copies are no faster on larger chunks.
const LARGEST_USUAL_STEP: usize = 32 * MIB;

/// A step has memory just while it has a byte of the reserved start, or of a range that was backed.
/// Freeing the [`Block`] that comes with it frees them all.
#[derive(Debug)]
pub(crate) struct GrowableBytes {
    stream: Stream,
    pool: Option<Pool>,
    anchor: Allocation,
    max_len: usize,
    step: usize,
    /// The maximum, in whole granules.
    end: usize,
    len: usize,
    /// Never below the length.
    reserved: usize,
    ranges: RangeSet,
    /// By their number.
    steps: BTreeMap<usize, BlockId>,
}

/// Here and below, all figures are bytes.
impl GrowableBytes {
    /// With a `step` of 0, it follows from the maximum.
    pub fn new(
        stream: &Stream,
        pool: Option<Pool>,
        max_len: usize,
        step: usize,
    ) -> Result<(Self, Block)> {
        let allocator = pool.as_ref().map_or(&stream.allocator, Pool::allocator);
        stream.id_here(allocator)?;
        let granule = allocator.0.kind.require_vmm("a buffer that grows in place")?;
        let too_large =
            || Error::Unsupported(format!("the driver has no addresses for {max_len} bytes"));
        let end = Some(max_len).filter(|&it| it <= MOST_BYTES).ok_or_else(too_large)?;
        let end = end.max(1).next_multiple_of(granule);
        let step =
            if step == 0 { (end / STEPS).clamp(1, LARGEST_USUAL_STEP) } else { step.min(end) };
        let id = pool.as_ref().map_or(PoolId::GENERAL, Pool::id);
        let anchor =
            addresses::open(&mut allocator.executor()?, end, id, granule).map_err(|error| {
                match error {
                    Error::Driver(it)
                        if matches!(it.code, code::OUT_OF_MEMORY | code::INVALID_VALUE) =>
                    {
                        too_large()
                    }
                    other => other,
                }
            })?;
        let (block, step) = (allocator.block(anchor, end), step.next_multiple_of(granule));
        let (len, reserved, ranges, steps) = Default::default();
        Ok((
            Self {
                stream: stream.clone(),
                pool,
                anchor,
                max_len,
                step,
                end,
                len,
                reserved,
                ranges,
                steps,
            },
            block,
        ))
    }

    /// Those at the start that are in use.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The most that the length can be.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// How much memory it takes at a time.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The length up to which it can grow with no more memory.
    pub fn capacity(&self) -> usize {
        self.reserved.next_multiple_of(self.step).min(self.max_len)
    }

    /// Whether the range is within the length, or has been [backed](Self::back).
    pub fn is_usable(&self, range: Range<usize>) -> bool {
        self.ranges.contains(range.start.max(self.len)..range.end)
    }

    /// Makes the capacity at least this. `prepare` gets each step that is new, and may fail the whole.
    pub fn reserve(
        &mut self,
        capacity: usize,
        prepare: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        if capacity > self.capacity() {
            self.add_steps(self.capacity()..capacity, prepare)?;
        }
        self.reserved = self.reserved.max(capacity);
        Ok(())
    }

    /// Sets the length, which must be within the capacity. The ranges in the part that is cut off end.
    pub fn set_len(&mut self, len: usize) {
        self.ranges.remove(len..self.len);
        self.len = len.min(self.capacity());
        self.reserved = self.reserved.max(self.len);
    }

    /// Cuts the length and the capacity down to `len`, which is at most the length.
    pub fn shrink(&mut self, len: usize) -> Result<()> {
        let (mut ranges, range) = (self.ranges.clone(), len..self.capacity());
        ranges.remove(len..self.len);
        self.remove_steps(range, len, &ranges)?;
        (self.len, self.reserved, self.ranges) = (len, len, ranges);
        Ok(())
    }

    /// Puts memory behind a range. `prepare` is as for [`Self::reserve`].
    pub fn back(
        &mut self,
        range: Range<usize>,
        prepare: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.add_steps(range.clone(), prepare)?;
        self.ranges.insert(range);
        Ok(())
    }

    /// Ends what has been backed of a range above the length.
    pub fn release(&mut self, range: Range<usize>) -> Result<()> {
        self.check(&range)?;
        if range.start < self.len && !range.is_empty() {
            return Err(Error::Growable("the range is within its length: shrink it instead"));
        }
        let mut ranges = self.ranges.clone();
        ranges.remove(range.clone());
        self.remove_steps(range, self.reserved, &ranges)?;
        self.ranges = ranges;
        Ok(())
    }

    /// The parts of a range that have memory.
    pub fn with_memory(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let steps = self.steps.range(self.numbers(&range)).map(|(&number, _)| self.span(number));
        steps.map(|it| it.start.max(range.start)..it.end.min(range.end)).collect()
    }

    /// Says that another stream uses it, now or at any time until it is freed.
    pub fn record_stream(&self, stream: &Stream) -> Result<()> {
        let user = stream.id_in(&self.stream.allocator)?;
        free::record_stream(&mut self.stream.allocator.lock(), self.anchor.id, user);
        Ok(())
    }

    /// All of them, or none.
    fn add_steps(
        &mut self,
        range: Range<usize>,
        mut prepare: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.check(&range)?;
        let numbers = self.numbers(&range);
        let whole = self.span(numbers.end).start - self.span(numbers.start).start;
        let present = self.steps.range(numbers.clone()).map(|(&number, _)| self.span(number).len());
        let mut lacking = whole - present.sum::<usize>();
        if lacking == 0 {
            return Ok(());
        }
        let (allocator, stream) = (&self.stream.allocator, self.outside_capture()?);
        let pool = self.pool.as_ref().map_or(PoolId::GENERAL, Pool::id);
        let mut new = Vec::new();
        let outcome = numbers.filter(|it| !self.steps.contains_key(it)).try_for_each(|number| {
            let span = self.span(number);
            let fixed =
                Fixed { near: self.anchor.id, start: self.anchor.address + span.start, lacking };
            let request =
                Request { fixed: Some(fixed), ..Request::new(span.len(), BLOCK_ALIGN, stream) };
            let step =
                allocator.serve_slowly(request.for_part(pool.ordinary()), Purpose::Block(pool))?;
            new.push((number, step.id));
            lacking -= span.len();
            prepare(span)
        });
        match outcome {
            Ok(()) => self.steps.extend(new),
            // No graph and no other stream has had these, so they wait for none.
            Err(_) => self.free(new.into_iter().map(|(_, id)| id), fast_path::free),
        }
        outcome
    }

    /// Frees those of the range's steps that would no longer be needed.
    fn remove_steps(
        &mut self,
        range: Range<usize>,
        reserved: usize,
        ranges: &RangeSet,
    ) -> Result<()> {
        let is_needed =
            |span: Range<usize>| span.start < reserved || ranges.overlapping(span).next().is_some();
        let numbers = self.steps.range(self.numbers(&range)).map(|(&number, _)| number);
        let going = Vec::from_iter(numbers.filter(|&number| !is_needed(self.span(number))));
        if going.is_empty() {
            return Ok(());
        }
        self.outside_capture()?;
        if growable::is_in_graph(&mut self.stream.allocator.lock(), self.anchor.id) {
            return Err(Error::Growable("a graph uses it, so it can't give memory back"));
        }
        let ids = Vec::from_iter(going.iter().filter_map(|number| self.steps.remove(number)));
        self.free(ids, |heap, step| fast_path::free_step(heap, self.anchor.id, step, Vec::new()));
        Ok(())
    }

    fn free(&self, steps: impl IntoIterator<Item = BlockId>, free: impl Fn(&mut Heap, BlockId)) {
        let mut heap = self.stream.allocator.lock();
        steps.into_iter().for_each(|step| free(&mut heap, step));
        self.stream.allocator.end_free(heap);
    }

    fn outside_capture(&self) -> Result<StreamId> {
        let (allocator, stream) = (&self.stream.allocator, &self.stream);
        let id = stream.id_here(allocator)?;
        if allocator.open_device().is_capturing(stream.key.raw)? {
            return Err(Error::growable_in_capture());
        }
        Ok(id)
    }

    fn check(&self, &Range { start, end }: &Range<usize>) -> Result<()> {
        let is_within = start <= end && end <= self.max_len;
        if is_within {
            Ok(())
        } else {
            Err(Error::PastMaximum { start, end, max_len: self.max_len })
        }
    }

    /// Of the steps that have a byte of the range.
    fn numbers(&self, range: &Range<usize>) -> Range<usize> {
        if range.is_empty() { 0..0 } else { range.start / self.step..range.end.div_ceil(self.step) }
    }

    fn span(&self, number: usize) -> Range<usize> {
        (number * self.step).min(self.end)..((number + 1) * self.step).min(self.end)
    }
}
