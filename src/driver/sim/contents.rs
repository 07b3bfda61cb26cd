//! What simulated memory holds: a value for each range that has been written.

use std::collections::BTreeMap;

use crate::units::{Address, Span};

/// Disjoint spans by their start, each with its end and its value.
#[derive(Default)]
pub(super) struct Contents(BTreeMap<Address, (Address, u64)>);

impl Contents {
    pub fn write(&mut self, span: Span, value: u64) {
        self.erase(span);
        self.0.insert(span.start, (span.end, value));
    }

    pub fn erase(&mut self, span: Span) {
        for (old, value) in self.overlapping(span).collect::<Vec<_>>() {
            self.0.remove(&old.start);
            if old.start < span.start {
                self.0.insert(old.start, (span.start, value));
            }
            if span.end < old.end {
                self.0.insert(span.end, (old.end, value));
            }
        }
    }

    /// The two don't overlap. What was never written stays so in the copy.
    pub fn copy(&mut self, from: Span, to: Address) {
        self.erase(Span::at(to, from.len()));
        for (old, value) in self.overlapping(from).collect::<Vec<_>>() {
            let part = old.overlap(from).map(|it| Span::at(to + (it.start - from.start), it.len()));
            self.0.extend(part.map(|part| (part.start, (part.end, value))));
        }
    }

    pub fn holds(&self, span: Span, value: u64) -> bool {
        let matching = self.overlapping(span).filter(|&(_, held)| held == value);
        matching.filter_map(|(old, _)| old.overlap(span)).map(Span::len).sum::<usize>()
            == span.len()
    }

    fn overlapping(&self, span: Span) -> impl Iterator<Item = (Span, u64)> {
        let below_end = self.0.range(..span.end).rev();
        below_end
            .map(|(&start, &(end, value))| (Span { start, end }, value))
            .take_while(move |(old, _)| old.end > span.start)
    }
}
