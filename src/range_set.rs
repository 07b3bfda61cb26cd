//! A set of numbers, kept as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each range's end by its start. None is empty, and no two touch.
#[derive(Clone, Debug, Default)]
pub(crate) struct RangeSet(BTreeMap<usize, usize>);

impl RangeSet {
    pub fn insert(&mut self, range: Range<usize>) {
        let touching = self.overlapping(range.start.saturating_sub(1)..range.end + 1);
        let whole =
            touching.fold(range.clone(), |all, it| all.start.min(it.start)..all.end.max(it.end));
        if !range.is_empty() {
            self.remove(whole.clone());
            self.0.insert(whole.start, whole.end);
        }
    }

    pub fn remove(&mut self, range: Range<usize>) {
        for old in Vec::from_iter(self.overlapping(range.clone())) {
            self.0.remove(&old.start);
            let rest = [old.start..range.start, range.end..old.end];
            self.0
                .extend(rest.into_iter().filter(|it| !it.is_empty()).map(|it| (it.start, it.end)));
        }
    }

    pub fn contains(&self, range: Range<usize>) -> bool {
        let covers = |it: Range<usize>| it.start <= range.start && range.end <= it.end;
        range.is_empty() || self.overlapping(range.clone()).any(covers)
    }

    /// Whole, and highest first.
    pub fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let below_end = self.0.range(..range.end).rev().map(|(&start, &end)| start..end);
        below_end.take_while(move |it| range.start < it.end && !range.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_set_of_bits() {
        let (mut random, mut set, mut bits) =
            (fastrand::Rng::with_seed(1), RangeSet::default(), [false; 24]);
        for _ in 0..5000 {
            let (start, is_in) = (random.usize(..20), random.bool());
            let range = start..start + random.usize(..5);
            assert_eq!(set.contains(range.clone()), !bits[range.clone()].contains(&false));
            assert_eq!(
                set.overlapping(range.clone()).next().is_some(),
                bits[range.clone()].contains(&true)
            );
            bits[range.clone()].fill(is_in);
            if is_in { set.insert(range) } else { set.remove(range) }
        }
    }
}
