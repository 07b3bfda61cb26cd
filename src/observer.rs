//! What a communication library implements to hear of the allocator's memory.

use std::ops::Range;

use crate::units::Span;

/// How an [`Observer`] answers.
pub type ObserverResult = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// Hears of each range of addresses after it is mapped, and before it is unmapped or freed.
/// [`Allocator::observe`](crate::Allocator::observe) registers one.
///
/// A chunk may be mapped at several addresses at once, and each of those comes and goes by itself.
/// One goes only after the work that uses it has run. Chunks need not go in the groups that they came in.
///
/// The calls come one at a time, with the device's context current, and the allocator can't grow or
/// shrink until they return. So they must not use any allocator, which could deadlock. With its own,
/// a call that would wait for the observer is unwound as by a panic, and a pool, graph, import or
/// registration that it drops is leaked. Both count as a failure.
///
/// An error or a panic is kept for [`Registration::check`](crate::Registration::check), and changes
/// nothing else: the range still comes or goes, and the observer goes on hearing.
///
/// ```no_run
/// use cuvmm::{MappedRange, Observer, ObserverResult};
///
/// struct Log;
///
/// impl Observer for Log {
///     fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
///         Ok(range.chunks().for_each(|chunk| println!("+ {chunk:#x?}")))
///     }
///
///     fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
///         Ok(range.chunks().for_each(|chunk| println!("- {chunk:#x?}")))
///     }
/// }
///
/// let allocator = cuvmm::Allocator::new(0)?;
/// let registration = allocator.observe(Log);
/// # Ok::<(), cuvmm::Error>(())
/// ```
pub trait Observer: Send + 'static {
    /// The range can be used from now on.
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult;

    /// The range goes when this returns. Until then it can be read.
    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult;
}

/// Whole chunks that lie side by side, or on the fallback one `cuMemAlloc` segment.
#[derive(Clone, Debug)]
pub struct MappedRange {
    /// Lowest first, and never none.
    pub(crate) chunks: Vec<Span>,
    pub(crate) granule: Option<usize>,
    pub(crate) pool: u32,
}

impl MappedRange {
    /// All of it.
    pub fn addresses(&self) -> Range<u64> {
        self.chunks[0].start.0..self.chunks[self.chunks.len() - 1].end.0
    }

    /// Its pool's [number in snapshots](crate::Segment::pool).
    #[doc(hidden)]
    pub fn pool_number(&self) -> u32 {
        self.pool
    }

    /// Its chunks, lowest first. A chunk always comes and goes whole.
    pub fn chunks(&self) -> impl Iterator<Item = Range<u64>> {
        self.chunks.iter().map(|chunk| chunk.start.0..chunk.end.0)
    }

    /// The same in pieces of the driver's recommended granularity.
    ///
    /// A fallback segment's last piece may be shorter. If the driver has no granularity, the
    /// segment is one piece.
    pub fn granules(&self) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = self.addresses();
        let len = self.granule.unwrap_or((end - start) as usize);
        (start..end).step_by(len).map(move |start| start..end.min(start + len as u64))
    }
}
