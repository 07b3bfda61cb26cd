//! The fallback backend: one `cuMemAlloc` for each segment.

use super::{Backing, Memory, Unit};
use crate::driver::Outcome;
use crate::stats::SizeClass;
use crate::units::{BLOCK_ALIGN, Span};

impl Backing {
    /// Allocates `len` bytes, at least two blocks' worth, and gives the part that blocks can use.
    ///
    /// That is all of it on the drivers we know. `cuMemAlloc` promises only half of a block's
    /// alignment though, so it may be one block less.
    pub fn add_segment(&mut self, len: usize, class: SizeClass) -> Outcome<Span> {
        self.flush()?;
        let whole = Span::at(self.timed(|_, driver| driver.allocate_segment(len))?, len);
        self.stats.reserved_bytes.add(class, len);
        self.stats.chunks.created += 1;
        let span = Span {
            start: whole.start.align_up(BLOCK_ALIGN),
            end: whole.end.align_down(BLOCK_ALIGN),
        };
        self.insert_unit(Unit { span, memory: Memory::Segment(whole), class });
        self.announce_mapped([whole].into_iter());
        Ok(span)
    }
}
