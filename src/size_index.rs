//! Exact best fit: the smallest interval that is large enough, and of those the lowest.
//!
//! Sizes are spread over bins, and a bitmap finds the next bin in use. A bin keeps its least entry
//! outside its tree, so the usual bin of one entry costs no tree operation, and a crowded bin
//! still takes logarithmic time.

use std::collections::BTreeSet;

use crate::interval_map::IntervalId;
use crate::units::{Address, Span};

/// Each power of two is cut into 2^this bins.
const STEP_BITS: u32 = 3;
const WORDS: usize = 1 << STEP_BITS;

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
    others: BTreeSet<Entry>,
}

// Out of line, so that the paths for a bin of one entry are short enough to inline.
impl Bin {
    #[inline(never)]
    fn add_another(&mut self, entry: Entry) {
        self.others.insert(entry.max(self.least));
        self.least = entry.min(self.least);
    }

    #[inline(never)]
    fn remove_one_of_several(&mut self, entry: Entry) {
        if self.least.id != entry.id {
            let found = self.others.remove(&entry);
            debug_assert!(found);
        } else if let Some(next) = self.others.pop_first() {
            self.least = next;
        }
    }
}

#[derive(Default)]
pub(crate) struct SizeIndex {
    /// Bit `w` says that `used[w]` is not zero.
    used_words: u64,
    /// A bit for each bin that has an entry.
    used: [u64; WORDS],
    bins: Vec<Bin>,
    bytes: usize,
}

#[inline]
fn bin_of(len: usize) -> usize {
    let shift = (len | (1 << STEP_BITS)).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (len >> shift)
}

impl SizeIndex {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.used_words == 0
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
            self.used_words |= 1 << word;
            bin.least = entry;
        } else {
            bin.add_another(entry);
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
            let word = number / 64;
            self.used[word] &= !(1 << (number % 64));
            if self.used[word] == 0 {
                self.used_words &= !(1 << word);
            }
        } else {
            bin.remove_one_of_several(entry);
        }
    }

    #[inline(always)]
    pub fn best_fit(&self, len: usize) -> Option<Entry> {
        let bin = &self.bins[self.next_used(bin_of(len))?];
        if bin.least.len >= len {
            return Some(bin.least);
        }
        let in_bin = bin.others.range(Entry::least(len)..).next().copied();
        in_bin.or_else(|| Some(self.bins[self.next_used(bin_of(len) + 1)?].least))
    }

    /// The entries of `len` bytes or more, smallest first.
    pub fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Entry> {
        (bin_of(len)..self.bins.len())
            .filter(|number| self.used[number / 64] & (1 << (number % 64)) != 0)
            .flat_map(move |number| {
                let Bin { least, others } = &self.bins[number];
                let least = Some(least).filter(|least| least.len >= len);
                least.into_iter().chain(others.range(Entry::least(len)..)).copied()
            })
    }

    /// The first bin in use from `number` on.
    #[inline]
    fn next_used(&self, number: usize) -> Option<usize> {
        let mut word = number / 64;
        let mut bits = self.used[word] & (!0 << (number % 64));
        if bits == 0 {
            word = (self.used_words & (!1 << word)).trailing_zeros() as usize;
            bits = *self.used.get(word)?;
        }
        Some(word * 64 + bits.trailing_zeros() as usize)
    }

    #[cold]
    fn add_bins(&mut self, count: usize) {
        self.bins.resize_with(count, || Bin { least: Entry::least(0), others: BTreeSet::new() });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Sizes of every magnitude, with many that share a bin.
    fn lens() -> impl Strategy<Value = usize> {
        prop_oneof![
            1..40usize,
            4000..4200usize,
            (1..=usize::MAX, 0..64u32).prop_map(|(n, s)| n >> s)
        ]
    }

    proptest! {
        #[test]
        fn agrees_with_one_sorted_set(
            steps in prop::collection::vec((lens(), lens(), any::<u8>()), 1..200),
        ) {
            let (mut index, mut model) = (SizeIndex::default(), BTreeSet::new());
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
