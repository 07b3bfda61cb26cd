//! Choices that are read from bytes.

/// Past the last byte, every choice is the first.
pub(super) struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    /// `count` is from 1 to 256.
    pub fn below(&mut self, count: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % count)
    }

    pub fn flag(&mut self) -> bool {
        self.below(2) == 1
    }

    /// The next of `kinds` of operation, or `None` at the end.
    pub fn operation(&mut self, kinds: usize) -> Option<usize> {
        (!self.0.is_empty()).then(|| self.below(kinds))
    }

    pub fn pick<T>(&mut self, all: impl IntoIterator<Item = T>) -> Option<T> {
        self.take(&mut Vec::from_iter(all))
    }

    pub fn take<T>(&mut self, all: &mut Vec<T>) -> Option<T> {
        (!all.is_empty()).then(|| all.swap_remove(self.below(all.len().min(256))))
    }
}
