//! `roundup_power2_divisions`: rounding a size up to one of a few steps between two powers of two.

use std::fmt;

use crate::units::{BLOCK_ALIGN, MIB};

/// From 1 MiB to beyond any device. The first serves all smaller sizes too.
const OCTAVES: usize = 24;

/// The number of steps for each power of two. As in PyTorch, 1 rounds nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Divisions {
    counts: [usize; OCTAVES],
    /// What follows from those: by a size's highest bit, that of its step.
    step_bits: [u8; usize::BITS as usize],
}

impl Default for Divisions {
    fn default() -> Self {
        Self::of([1; OCTAVES])
    }
}

impl Divisions {
    /// Each size in MiB sets the steps from itself up to its double, and the first one all below it
    /// too. `above` is for what lies beyond the last.
    pub fn new(by_size: &[(usize, usize)], above: Option<usize>) -> Result<Self, String> {
        let steps = |count: usize| match count.max(1) {
            count if count.is_power_of_two() => Ok(count),
            _ => Err(format!("must divide by a power of two, not by {count}")),
        };
        let (mut table, mut next) = (Self::default().counts, 0);
        if let Some(pair) = by_size.windows(2).find(|pair| pair[0].0 >= pair[1].0) {
            return Err(format!("must list rising sizes, not {} after {}", pair[1].0, pair[0].0));
        }
        for &(mib, count) in by_size {
            if !mib.is_power_of_two() {
                return Err(format!("must list sizes in MiB that are powers of two, not {mib}"));
            }
            let octave = (mib.ilog2() as usize).min(OCTAVES - 1);
            table[if next == 0 { 0 } else { octave }..=octave].fill(steps(count)?);
            next = octave + 1;
        }
        table[next..].fill(steps(above.unwrap_or(1))?);
        Ok(Self::of(table))
    }

    fn of(counts: [usize; OCTAVES]) -> Self {
        let step_bit = |power: usize| {
            let count = counts[power.saturating_sub(MIB.ilog2() as usize).min(OCTAVES - 1)];
            BLOCK_ALIGN.max(if count > 1 { (1 << power) / count } else { 0 }).ilog2() as u8
        };
        Self { counts, step_bits: std::array::from_fn(step_bit) }
    }

    /// The size of the block for a request.
    #[inline]
    pub fn round(&self, bytes: usize) -> usize {
        let mask = (1 << self.step_bits[(bytes | 1).ilog2() as usize]) - 1;
        (bytes + mask) & !mask
    }
}

impl fmt::Display for Divisions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = &self.counts;
        let changes = || (1..OCTAVES).filter(|&octave| table[octave - 1] != table[octave]);
        let Some((first, last)) = changes().next().zip(changes().next_back()) else {
            return write!(f, "{}", table[0]);
        };
        f.write_str("[")?;
        (first - 1..last).try_for_each(|octave| write!(f, "{}:{},", 1 << octave, table[octave]))?;
        write!(f, ">:{}]", table[last])
    }
}
