//! The values of a snapshot, from a pickle or from JSON.
//!
//! A container is an index into one table, so sharing costs nothing, and neither nesting nor a
//! cycle can overflow the stack.

use std::ops::Range;

use super::Problem;
use crate::units::Readable;

/// Of host memory for the values. A real snapshot takes under three times its size.
const MAX_MEMORY: usize = 4 << 30;
/// No key or path that a replay looks at is longer. Longer text is skipped.
const MAX_TEXT: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Small(u32),
    /// This and the next three hold an index into their table.
    Large(u32),
    Text(u32),
    /// A list or a tuple.
    Sequence(u32),
    /// Keys and values alternate.
    Dict(u32),
    /// Anything that a replay has no use for.
    #[default]
    Other,
}

#[derive(Default)]
pub(super) struct Tree {
    pub root: Value,
    numbers: Vec<u64>,
    texts: Vec<Range<u32>>,
    text_bytes: Vec<u8>,
    containers: Vec<Vec<Value>>,
    /// Bytes spent on the tables. Its limit also keeps every index within 32 bits.
    memory: usize,
}

impl Tree {
    /// A whole number from 0 to 2^64 - 1.
    pub fn number(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(number) => Some(number.into()),
            Value::Large(index) => Some(self.numbers[index as usize]),
            _ => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<&[u8]> {
        let Value::Text(index) = value else { return None };
        let Range { start, end } = self.texts[index as usize];
        Some(&self.text_bytes[start as usize..end as usize])
    }

    pub fn items(&self, value: Value) -> Option<&[Value]> {
        let Value::Sequence(index) = value else { return None };
        Some(&self.containers[index as usize])
    }

    pub fn pairs(&self, value: Value) -> Option<&[[Value; 2]]> {
        let Value::Dict(index) = value else { return None };
        Some(self.containers[index as usize].as_chunks().0)
    }

    pub fn add_number(&mut self, number: u64) -> Result<Value, Problem> {
        if let Ok(small) = number.try_into() {
            return Ok(Value::Small(small));
        }
        self.spend(size_of::<u64>())?;
        self.numbers.push(number);
        Ok(Value::Large(self.numbers.len() as u32 - 1))
    }

    pub fn add_text(&mut self, text: &[u8]) -> Result<Value, Problem> {
        if text.len() > MAX_TEXT {
            return Ok(Value::Other);
        }
        self.spend(size_of::<Range<u32>>() + text.len())?;
        let start = self.text_bytes.len();
        self.text_bytes.extend_from_slice(text);
        self.texts.push(start as u32..self.text_bytes.len() as u32);
        Ok(Value::Text(self.texts.len() as u32 - 1))
    }

    /// Gives the index of a new, empty container.
    pub fn add_container(&mut self) -> Result<u32, Problem> {
        self.spend(size_of::<Vec<Value>>())?;
        self.containers.push(Vec::new());
        Ok(self.containers.len() as u32 - 1)
    }

    pub fn extend(&mut self, container: u32, items: &[Value]) -> Result<(), Problem> {
        self.spend(size_of_val(items))?;
        self.containers[container as usize].extend_from_slice(items);
        Ok(())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<(), Problem> {
        self.memory += bytes;
        if self.memory >= MAX_MEMORY {
            return Err(format!("is over the limit of {} of values", Readable(MAX_MEMORY)));
        }
        Ok(())
    }
}
