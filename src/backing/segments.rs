//! The fallback backend: one `cuMemAlloc` for each segment.

use super::{Backing, Memory, Tenant, Unit};
use crate::driver::Outcome;
use crate::units::{BLOCK_ALIGN, Span};

impl Backing {
    /// Allocates `len` bytes, at least two blocks' worth, and gives the part that blocks can use.
    ///
    /// That is all of it on the drivers we know. `cuMemAlloc` promises only half of a block's
    /// alignment though, so it may be one block less.
    pub fn add_segment(&mut self, len: usize, tenant: Tenant) -> Outcome<Span> {
        self.flush()?;
        let whole = Span::at(self.timed(|_, driver| driver.allocate_segment(len))?, len);
        self.stats.reserved_bytes.add(tenant.class, len);
        self.stats.chunks.created += 1;
        let span = Span {
            start: whole.start.align_up(BLOCK_ALIGN),
            end: whole.end.align_down(BLOCK_ALIGN),
        };
        let unit = Unit { span, memory: Memory::Segment(whole), tenant };
        self.insert_unit(unit);
        self.announce_mapped([unit.mapping()].into_iter());
        Ok(span)
    }
}
