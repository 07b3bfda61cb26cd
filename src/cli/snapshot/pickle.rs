//! A reader for pickles that hold only data.
//!
//! Snapshots share their stack frames by reference, hundreds of thousands of times, and a reader
//! that copies each reference blows up. Here a container is an index into one table, so sharing
//! costs nothing, and neither nesting nor a cycle can overflow the stack. The opcodes that name or
//! call code are refused.

use std::ops::Range;

use super::Problem;
use crate::cli::Progress;
use crate::units::Readable;

/// Of host memory for the values. A real snapshot takes under three times its size.
const MAX_MEMORY: usize = 4 << 30;
/// Values and marks on the machine's stack. Python writes containers in batches of 1,000.
const MAX_STACK: usize = 1 << 20;
/// No key or name that a replay looks at is longer. Longer text is skipped.
const MAX_TEXT: u64 = 64;

/// Progress is shown between batches of this many opcodes.
const BATCH: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
    Other,
}

pub(super) struct Pickle {
    pub root: Value,
    numbers: Vec<u64>,
    texts: Vec<Range<u32>>,
    text_bytes: Vec<u8>,
    containers: Vec<Vec<Value>>,
}

impl Pickle {
    pub fn parse(input: &[u8], progress: &mut Progress) -> Result<Self, Problem> {
        let (numbers, texts, text_bytes, containers) = Default::default();
        let pickle = Self { root: Value::Other, numbers, texts, text_bytes, containers };
        let (stack, marks, memo) = Default::default();
        let mut machine = Machine { input, pickle, stack, marks, memo, memory: 0 };
        let mut opcodes = 0usize;
        while machine.step()? {
            opcodes += 1;
            if opcodes.is_multiple_of(BATCH) {
                let left = Readable(machine.input.len());
                progress.update(|| format!("{left} of the snapshot left to parse"));
            }
        }
        if !machine.input.iter().all(|&byte| byte == 0 || byte.is_ascii_whitespace()) {
            return Err("has more data after its pickle; it must hold one snapshot".into());
        }
        Ok(Self { root: machine.pop()?, ..machine.pickle })
    }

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
}

struct Machine<'a> {
    /// What has not been read yet.
    input: &'a [u8],
    pickle: Pickle,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    /// Bytes spent on the tables. Its limit also keeps every index within 32 bits.
    memory: usize,
}

impl<'a> Machine<'a> {
    /// Runs one opcode, named as in Python's `pickletools`. Says whether there are more.
    fn step(&mut self) -> Result<bool, Problem> {
        match self.unsigned::<1>()? as u8 {
            b'.' => return Ok(false), // STOP
            0x80 => match self.unsigned::<1>()? {
                2..=5 => {} // PROTO
                other => return Err(format!("has pickle protocol {other}; 2 to 5 can be read")),
            },
            0x95 => drop(self.unsigned::<8>()?), // FRAME

            b'N' | 0x88 | 0x89 => self.stack.push(Value::Other), // NONE, NEWTRUE, NEWFALSE
            b'G' => self.skip(8)?,                               // BINFLOAT
            b'K' => self.with::<1>(Self::push_number)?,          // BININT1
            b'M' => self.with::<2>(Self::push_number)?,          // BININT2
            b'J' => self.signed(4)?,                             // BININT
            0x8a => self.with::<1>(Self::signed)?,               // LONG1
            0x8b => self.with::<4>(Self::signed)?,               // LONG4
            0x8c | b'U' => self.with::<1>(Self::text)?,          // SHORT_BIN{UNICODE,STRING}
            b'X' | b'T' => self.with::<4>(Self::text)?,          // BINUNICODE, BINSTRING
            0x8d => self.with::<8>(Self::text)?,                 // BINUNICODE8
            b'C' => self.with::<1>(Self::skip)?,                 // SHORT_BINBYTES
            b'B' => self.with::<4>(Self::skip)?,                 // BINBYTES
            0x8e | 0x96 => self.with::<8>(Self::skip)?,          // BINBYTES8, BYTEARRAY8

            b'(' => self.marks.push(self.stack.len()), // MARK
            b'}' => self.gather(0, Value::Dict)?,      // EMPTY_DICT
            b']' | b')' | 0x8f => self.gather(0, Value::Sequence)?, // EMPTY_{LIST,TUPLE,SET}
            op @ 0x85..=0x87 => self.gather((op - 0x84).into(), Value::Sequence)?, // TUPLE1 to 3
            b't' | 0x91 => self.since_mark().and_then(|n| self.gather(n, Value::Sequence))?,
            b'a' => self.extend(1)?, // APPEND
            b's' => self.extend(2)?, // SETITEM
            b'e' | b'u' | 0x90 => self.since_mark().and_then(|n| self.extend(n))?, // and plurals
            b'0' => drop(self.pop()?), // POP

            0x94 => self.remember(self.memo.len() as u64)?, // MEMOIZE
            b'q' => self.with::<1>(Self::remember)?,        // BINPUT
            b'r' => self.with::<4>(Self::remember)?,        // LONG_BINPUT
            b'h' => self.with::<1>(Self::recall)?,          // BINGET
            b'j' => self.with::<4>(Self::recall)?,          // LONG_BINGET

            b'c' | 0x93 | b'R' | b'b' | b'i' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 => {
                return Err("names Python code, which a snapshot never does; none was run".into());
            }
            other => return Err(damaged(&format!("{other:#04x} is no opcode of a snapshot"))),
        }
        if self.stack.len() + self.marks.len() > MAX_STACK {
            return Err(format!("is over the limit of {MAX_STACK} nested or unfinished values"));
        }
        Ok(true)
    }

    /// Reads an operand of `N` bytes for `action`.
    fn with<const N: usize>(
        &mut self,
        action: impl FnOnce(&mut Self, u64) -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let operand = self.unsigned::<N>()?;
        action(self, operand)
    }

    fn take(&mut self, len: u64) -> Result<&'a [u8], Problem> {
        let taken = self.input.split_off(..len as usize);
        taken.ok_or_else(|| "is cut short: it ends in the middle of the pickle".into())
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64, Problem> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N as u64)?);
        Ok(u64::from_le_bytes(bytes))
    }

    /// A little-endian two's complement number of `len` bytes.
    fn signed(&mut self, len: u64) -> Result<(), Problem> {
        let mut bytes = [0; 16];
        let Some(used) = bytes.get_mut(..len as usize) else { return self.skip(len) };
        used.copy_from_slice(self.take(len)?);
        let is_negative = used.last().is_some_and(|top| top & 0x80 != 0);
        match u64::try_from(u128::from_le_bytes(bytes)) {
            Ok(number) if !is_negative => self.push_number(number),
            _ => self.skip(0),
        }
    }

    fn push_number(&mut self, number: u64) -> Result<(), Problem> {
        if let Ok(small) = number.try_into() {
            self.stack.push(Value::Small(small));
            return Ok(());
        }
        self.stack.push(Value::Large(self.pickle.numbers.len() as u32));
        self.pickle.numbers.push(number);
        self.spend(size_of::<u64>())
    }

    fn text(&mut self, len: u64) -> Result<(), Problem> {
        if len > MAX_TEXT {
            return self.skip(len);
        }
        self.spend(size_of::<Range<u32>>() + len as usize)?;
        let text = self.take(len)?;
        let Pickle { texts, text_bytes, .. } = &mut self.pickle;
        let start = text_bytes.len();
        text_bytes.extend_from_slice(text);
        self.stack.push(Value::Text(texts.len() as u32));
        texts.push(start as u32..text_bytes.len() as u32);
        Ok(())
    }

    /// Passes over a value of `len` bytes.
    fn skip(&mut self, len: u64) -> Result<(), Problem> {
        self.take(len)?;
        self.stack.push(Value::Other);
        Ok(())
    }

    /// Makes a container of the top `count` values.
    fn gather(&mut self, count: usize, kind: fn(u32) -> Value) -> Result<(), Problem> {
        self.spend(size_of::<Vec<Value>>() + count * size_of::<Value>())?;
        let items =
            self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(underflow)?);
        self.stack.push(kind(self.pickle.containers.len() as u32));
        self.pickle.containers.push(items);
        Ok(())
    }

    /// Moves the top `count` values into the container below them.
    fn extend(&mut self, count: usize) -> Result<(), Problem> {
        self.spend(count * size_of::<Value>())?;
        let below = self.stack.len().checked_sub(count + 1).ok_or_else(underflow)?;
        let index = match self.stack[below] {
            Value::Sequence(index) => index,
            Value::Dict(index) if count.is_multiple_of(2) => index,
            _ => return Err(damaged("items are added to something that can't hold them")),
        };
        self.pickle.containers[index as usize].extend(self.stack.drain(below + 1..));
        Ok(())
    }

    fn since_mark(&mut self) -> Result<usize, Problem> {
        self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or_else(underflow)
    }

    fn remember(&mut self, slot: u64) -> Result<(), Problem> {
        let (slot, value) = (slot as usize, *self.stack.last().ok_or_else(underflow)?);
        // Writers number the slots in order, from 0 or from 1.
        if slot > self.memo.len() + 1 {
            return Err(damaged("its references are numbered out of order"));
        }
        self.memo.resize(self.memo.len().max(slot + 1), Value::Other);
        self.memo[slot] = value;
        self.spend(size_of::<Value>())
    }

    fn recall(&mut self, slot: u64) -> Result<(), Problem> {
        let value = self.memo.get(slot as usize);
        self.stack.push(*value.ok_or_else(|| damaged("it refers to a value that it lacks"))?);
        Ok(())
    }

    fn pop(&mut self) -> Result<Value, Problem> {
        self.stack.pop().ok_or_else(underflow)
    }

    fn spend(&mut self, bytes: usize) -> Result<(), Problem> {
        self.memory += bytes;
        if self.memory >= MAX_MEMORY {
            return Err(format!("is over the limit of {} of values", Readable(MAX_MEMORY)));
        }
        Ok(())
    }
}

fn damaged(how: &str) -> Problem {
    format!("is a damaged pickle: {how}")
}

fn underflow() -> Problem {
    damaged("an opcode lacks its operands")
}
