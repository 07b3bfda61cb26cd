//! A list that is quick to copy, so that a snapshot can take it under the heap's lock.

use std::collections::VecDeque;
use std::sync::Arc;

const PAGE: usize = 256;

/// Copies share their pages, until one of them writes there.
#[derive(Clone)]
pub(super) struct PagedVec<T> {
    /// All are full but the last, which is not empty.
    pages: VecDeque<Arc<Vec<T>>>,
    /// How many items of the first page have been popped.
    popped: usize,
    len: usize,
}

impl<T> Default for PagedVec<T> {
    fn default() -> Self {
        Self { pages: VecDeque::new(), popped: 0, len: 0 }
    }
}

impl<T: Clone> PagedVec<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, item: T) {
        match self.pages.back_mut().filter(|page| page.len() < PAGE) {
            Some(page) => Arc::make_mut(page).push(item),
            None => self.pages.push_back(Arc::new(vec![item])),
        }
        self.len += 1;
    }

    /// Drops items from the front until at most `len` are left.
    pub fn keep_last(&mut self, len: usize) {
        self.popped += self.len.saturating_sub(len);
        self.len = self.len.min(len);
        if self.popped >= PAGE {
            self.pages.drain(..self.popped / PAGE);
            self.popped %= PAGE;
        }
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        let at = self.place(index)?;
        Some(&self.pages[at / PAGE][at % PAGE])
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        let at = self.place(index)?;
        Some(&mut Arc::make_mut(&mut self.pages[at / PAGE])[at % PAGE])
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.pages.iter().flat_map(|page| page.iter()).skip(self.popped)
    }

    fn place(&self, index: usize) -> Option<usize> {
        (index < self.len).then(|| self.popped + index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_deque_and_its_copies_stay_as_they_were() {
        let (mut list, mut model) = (PagedVec::default(), VecDeque::new());
        let (mut random, mut copies) = (fastrand::Rng::with_seed(1), Vec::new());
        for step in 0..20_000 {
            let at = random.usize(..=model.len());
            match random.u16(..1000) {
                0 => {
                    list.keep_last(at);
                    model.drain(..model.len() - at);
                }
                1 => copies.push((list.clone(), model.clone())),
                2..300 => {
                    list.get_mut(at).into_iter().chain(model.get_mut(at)).for_each(|it| *it = step)
                }
                _ => {
                    list.push(step);
                    model.push_back(step);
                }
            }
            assert_eq!((list.len(), list.get(at)), (model.len(), model.get(at)));
            assert!(list.pages.len() <= model.len() / PAGE + 2);
        }
        assert!(copies.len() > 5 && copies.iter().all(|(list, model)| list.iter().eq(model)));
    }
}
