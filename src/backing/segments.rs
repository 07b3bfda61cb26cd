//! The fallback backend: one `cuMemAlloc` for each segment.

use super::{Backing, Unit};
use crate::driver::Outcome;
use crate::units::{BLOCK_ALIGN, Span};

impl Backing {
    /// Allocates `len` bytes, at least two blocks' worth, and gives the part that blocks can use.
    ///
    /// That is all of it on the drivers we know. `cuMemAlloc` promises only half of a block's
    /// alignment though, so it may be one block less.
    pub fn add_segment(&mut self, len: usize) -> Outcome<Span> {
        self.flush()?;
        let segment = Span::at(self.device.call(|driver| driver.allocate_segment(len))?, len);
        self.tally.physical.add(len);
        self.tally.chunks.created += 1;
        let start = segment.start.align_up(BLOCK_ALIGN);
        let end = segment.end.align_down(BLOCK_ALIGN);
        self.units.insert(start, (end, Unit::Segment(segment)));
        Ok(Span { start, end })
    }
}
