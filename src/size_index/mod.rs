//! Exact best fit: the smallest interval that is large enough, and of those the lowest.
//!
//! Sizes are spread over bins, and a bitmap finds the next bin in use. A bin keeps its least entry
//! apart from the others, so the usual bin of one entry costs no search, and a full bin still takes
//! logarithmic time.

mod sorted_set;

use std::mem;
use std::ops::Range;

use self::sorted_set::SortedSet;
use crate::interval_map::IntervalId;
use crate::units::{Address, BLOCK_ALIGN, Span};

/// Each power of two is cut into 2^this bins.
const STEP_BITS: u32 = 3;
/// The last has all from 7.5 TiB up.
const BINS: usize = 256;

/// The order of the fields is the order of best fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Entry {
    pub len: usize,
    pub start: Address,
    pub id: IntervalId,
}

impl Entry {
    #[inline]
    pub fn new(id: IntervalId, span: Span) -> Self {
        Self { len: span.len(), start: span.start, id }
    }

    #[inline]
    pub fn span(self) -> Span {
        Span::at(self.start, self.len)
    }

    /// Sorts before every entry of at least `len` bytes.
    const fn least(len: usize) -> Self {
        Self { len, start: Address(0), id: IntervalId(0) }
    }
}

struct Bin {
    /// Means something only while the bin's bit is set.
    least: Entry,
    others: SortedSet<Entry>,
}

// Out of line, so that the paths for a bin of one entry are short enough to inline. An entry
// comes in parts so that those paths can keep it in registers.
impl Bin {
    #[inline(never)]
    fn add_another(&mut self, len: usize, start: Address, id: IntervalId) {
        let entry = Entry { len, start, id };
        self.others.insert(if entry < self.least {
            mem::replace(&mut self.least, entry)
        } else {
            entry
        });
    }

    #[inline(never)]
    fn remove_one_of_several(&mut self, len: usize, start: Address, id: IntervalId) {
        if self.least.id != id {
            self.others.remove(Entry { len, start, id }, |it| it.id == id);
        } else if let Some(next) = self.others.pop_first() {
            self.least = next;
        }
    }
}

pub(crate) struct SizeIndex {
    /// A bit for each bin that has an entry.
    used: [u64; BINS / 64],
    bins: Vec<Bin>,
    bytes: usize,
}

#[inline(always)]
fn bin_of(len: usize) -> usize {
    let blocks = len / BLOCK_ALIGN;
    let shift = (blocks | (1 << STEP_BITS)).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (blocks >> shift)).min(BINS - 1)
}

impl SizeIndex {
    pub const fn new() -> Self {
        Self { used: [0; BINS / 64], bins: Vec::new(), bytes: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The sum of the entries' sizes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: Entry) {
        self.bytes = self.bytes.wrapping_add(entry.len);
        let number = bin_of(entry.len);
        if number >= self.bins.len() {
            self.add_bins(number + 1);
        }
        let (word, bit) = (number / 64, 1 << (number % 64));
        let bin = &mut self.bins[number];
        if self.used[word] & bit == 0 {
            self.used[word] |= bit;
            bin.least = entry;
        } else {
            bin.add_another(entry.len, entry.start, entry.id);
        }
    }

    /// Takes out an entry that is in the index.
    #[inline(always)]
    pub fn remove(&mut self, entry: Entry) {
        self.bytes = self.bytes.wrapping_sub(entry.len);
        let number = bin_of(entry.len);
        let bin = &mut self.bins[number];
        if bin.others.is_empty() {
            debug_assert_eq!(bin.least, entry);
            self.used[number / 64] &= !(1 << (number % 64));
        } else {
            bin.remove_one_of_several(entry.len, entry.start, entry.id);
        }
    }

    #[inline(always)]
    pub fn best_fit(&self, len: usize) -> Option<Entry> {
        let number = self.next_used(bin_of(len))?;
        Some(self.bins[number].least)
            .filter(|it| it.len >= len)
            .or_else(|| self.fit_beyond_least(number, len))
    }

    fn fit_beyond_least(&self, number: usize, len: usize) -> Option<Entry> {
        let in_bin = self.bins[number].others.from(Entry::least(len)).next().copied();
        in_bin.or_else(|| Some(self.bins[self.next_used(number + 1)?].least))
    }

    /// The entries of `len` bytes or more, smallest first.
    pub fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Entry> {
        UsedBins { index: self, numbers: bin_of(len)..self.bins.len() }.flat_map(move |number| {
            let Bin { least, others } = &self.bins[number];
            let least = Some(least).filter(|least| least.len >= len);
            least.into_iter().chain(others.from(Entry::least(len))).copied()
        })
    }

    /// The first bin in use from `number` on.
    #[inline]
    fn next_used(&self, number: usize) -> Option<usize> {
        let mut word = number / 64;
        let mut bits = self.used.get(word)? & (!0 << (number % 64));
        while bits == 0 {
            word += 1;
            bits = *self.used.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    /// The last bin in use below `end`.
    fn last_used(&self, end: usize) -> Option<usize> {
        let last = end.checked_sub(1)?;
        let mut word = last / 64;
        let mut bits = self.used[word] & (!0 >> (63 - last % 64));
        while bits == 0 {
            word = word.checked_sub(1)?;
            bits = self.used[word];
        }
        Some(word * 64 + bits.ilog2() as usize)
    }

    #[cold]
    fn add_bins(&mut self, count: usize) {
        self.bins.resize_with(count, || Bin { least: Entry::least(0), others: SortedSet::new() });
    }
}

/// Those of `numbers` whose bins have an entry.
struct UsedBins<'a> {
    index: &'a SizeIndex,
    numbers: Range<usize>,
}

impl Iterator for UsedBins<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        let number =
            self.index.next_used(self.numbers.start).filter(|&it| it < self.numbers.end)?;
        self.numbers.start = number + 1;
        Some(number)
    }
}

impl DoubleEndedIterator for UsedBins<'_> {
    fn next_back(&mut self) -> Option<usize> {
        self.numbers.end =
            self.index.last_used(self.numbers.end).filter(|&it| it >= self.numbers.start)?;
        Some(self.numbers.end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// Sizes of every magnitude, with many that share a bin.
    fn lens() -> impl Strategy<Value = usize> {
        prop_oneof![
            1..20_000usize,
            400_000..400_200usize,
            (1..=usize::MAX, 8..64u32).prop_map(|(n, s)| (n >> s).max(1))
        ]
    }

    proptest! {
        #[test]
        fn agrees_with_one_sorted_set(
            steps in prop::collection::vec((lens(), lens(), any::<u8>()), 1..300),
        ) {
            let (mut index, mut model) = (SizeIndex::new(), BTreeSet::new());
            for (id, (len, wanted, choice)) in (0..).zip(steps) {
                if choice % 3 == 0 && !model.is_empty() {
                    let entry = *model.iter().nth(usize::from(choice) % model.len()).unwrap();
                    model.remove(&entry);
                    index.remove(entry);
                } else {
                    let entry = Entry { len, start: Address(choice.into()), id: IntervalId(id) };
                    model.insert(entry);
                    index.insert(entry);
                }
                let fits = model.range(Entry::least(wanted)..).copied();
                prop_assert_eq!(index.best_fit(wanted), fits.clone().next());
                prop_assert!(index.at_least(wanted).eq(fits.clone()));
                prop_assert!(index.at_least(wanted).rev().eq(fits.rev()));
                prop_assert_eq!(index.is_empty(), model.is_empty());
            }
        }
    }
}
