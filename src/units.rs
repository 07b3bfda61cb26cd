//! Device addresses, ranges of them, and byte counts for people to read.

use std::fmt;
use std::ops::{Add, Sub};

pub(crate) const MIB: usize = 1 << 20;

/// Every block's address and size are multiples of this.
pub(crate) const BLOCK_ALIGN: usize = 512;

/// No device comes near this. A device's size is capped at it, and every request and alignment at
/// the device's size, so that sums of a few sizes and an address can't overflow further in.
pub(crate) const MAX_BYTES: usize = 1 << 60;

/// A device address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Address(pub u64);

impl Address {
    /// `align` is a power of two, here and below. A division would be a tenth of the fast path.
    #[inline]
    pub fn align_up(self, align: usize) -> Self {
        (self + (align - 1)).align_down(align)
    }

    #[inline]
    pub fn align_down(self, align: usize) -> Self {
        debug_assert!(align.is_power_of_two());
        Self(self.0 & !(align as u64 - 1))
    }
}

impl Add<usize> for Address {
    type Output = Self;
    #[inline]
    fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

impl Sub<usize> for Address {
    type Output = Self;
    #[inline]
    fn sub(self, bytes: usize) -> Self {
        Self(self.0 - bytes as u64)
    }
}

impl Sub for Address {
    type Output = usize;
    #[inline]
    fn sub(self, lower: Self) -> usize {
        (self.0 - lower.0) as usize
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The addresses from `start` up to, and not including, `end`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Span {
    pub start: Address,
    pub end: Address,
}

impl Span {
    pub const EVERYTHING: Self = Self { start: Address(0), end: Address(u64::MAX) };

    #[inline]
    pub fn at(start: Address, len: usize) -> Self {
        Self { start, end: start + len }
    }

    /// For figures from outside: `None` if the span would pass [`MAX_BYTES`].
    pub fn checked(start: u64, len: usize) -> Option<Self> {
        let end = start.checked_add(len as u64)?;
        (end <= MAX_BYTES as u64).then(|| Self::at(Address(start), len))
    }

    #[inline]
    pub fn len(self) -> usize {
        self.end - self.start
    }

    pub fn contains(self, inner: Self) -> bool {
        self.start <= inner.start && inner.end <= self.end
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        let (start, end) = (self.start.max(other.start), self.end.min(other.end));
        (start < end).then_some(Self { start, end })
    }

    /// The smallest span of whole units that covers this one.
    pub fn rounded_out(self, unit: usize) -> Self {
        Self { start: self.start.align_down(unit), end: self.end.align_up(unit) }
    }

    /// The lowest `len` bytes in here that start at a multiple of `align`.
    #[inline]
    pub fn first_aligned(self, len: usize, align: usize) -> Option<Self> {
        Some(Self::at(self.start.align_up(align), len)).filter(|inner| inner.end <= self.end)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}..{:?}", self.start, self.end)
    }
}

/// Shows a byte count in the largest binary unit that it fills.
pub(crate) struct Readable(pub usize);

impl fmt::Display for Readable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let text = match self.0.checked_ilog(1024) {
            None | Some(0) => format!("{} B", self.0),
            Some(power) => {
                let scaled = self.0 as f64 / 1024usize.pow(power) as f64;
                format!("{scaled:.2} {}", UNITS[power as usize - 1])
            }
        };
        f.pad(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_in_their_own_unit() {
        let shown = [0, 1023, 1024, 1536 * MIB, usize::MAX].map(|n| Readable(n).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.00 KiB", "1.50 GiB", "16.00 EiB"]);
    }

    #[test]
    fn spans_from_outside_cannot_overflow() {
        assert_eq!(Span::checked(u64::MAX, 2), None);
        assert_eq!(Span::checked(1, MAX_BYTES), None);
        assert_eq!(Span::checked(512, 8), Some(Span::at(Address(512), 8)));
    }
}
