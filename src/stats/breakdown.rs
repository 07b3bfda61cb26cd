//! The account of the difference between requested and physical bytes.

use std::fmt;

use crate::units::Readable;

/// Where the physical memory is, in bytes. Each byte is in one field. It prints as a table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Breakdown {
    /// What callers asked for and have not freed.
    pub requested: usize,
    /// What rounding adds to that.
    pub rounding: usize,
    /// Freed, while another stream or a graph may still use it.
    pub pending: usize,
    /// Free, outside the memory that is kept in place, in chunks or fallback segments that are partly in use.
    pub partly_used: usize,
    /// Free in the memory of graphs, whose launches use it, or in a pool that is kept in place.
    pub kept_free: usize,
    /// The rest: wholly free chunks and fallback segments, which a trim gives back.
    pub releasable: usize,
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { requested, rounding, pending, partly_used, kept_free, releasable } = *self;
        let parts = [
            ("  requested by live blocks", requested),
            ("+ rounding", rounding),
            ("+ pending frees", pending),
            ("+ free in partly used chunks", partly_used),
            ("+ free, and kept in place", kept_free),
            ("+ cache, which a trim gives back", releasable),
        ];
        let physical = parts.iter().fold(0usize, |sum, &(_, bytes)| sum.saturating_add(bytes));
        let row = |(name, bytes): (&str, usize)| {
            let share = 100.0 * bytes as f64 / physical.max(1) as f64;
            format!("{name:<33}{:>12}{share:>7.1}%", Readable(bytes))
        };
        parts.into_iter().try_for_each(|part| writeln!(f, "{}", row(part)))?;
        f.write_str(&row(("= physical", physical)))
    }
}
