//! A file's bytes, which are let go of as they are read.

use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Input {
    current: Vec<u8>,
    /// How much of `current` has been read.
    read: usize,
    later: VecDeque<Vec<u8>>,
    /// Of all that has not been read.
    len: usize,
}

impl Input {
    pub fn push(&mut self, piece: Vec<u8>) {
        self.len += piece.len();
        self.later.push_back(piece);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// `None` if fewer are left.
    #[inline]
    pub fn take(&mut self, len: usize) -> Option<&[u8]> {
        self.len = self.len.checked_sub(len)?;
        if self.current.len() - self.read < len {
            self.gather(len);
        }
        self.read += len;
        Some(&self.current[self.read - len..self.read])
    }

    pub fn into_rest(mut self) -> Vec<u8> {
        self.gather(self.len);
        self.current
    }

    /// Makes `current` start with the next `len` bytes.
    #[cold]
    fn gather(&mut self, len: usize) {
        self.current.drain(..std::mem::take(&mut self.read));
        while self.current.len() < len
            && let Some(piece) = self.later.pop_front()
        {
            self.current.extend(piece);
        }
    }
}
