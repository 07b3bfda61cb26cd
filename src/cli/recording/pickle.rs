//! A reader for pickles that hold only data.
//!
//! Snapshots share their stack frames by reference, hundreds of thousands of times, and a reader
//! that copies each reference blows up. Here a reference stays one. The opcodes that name or call
//! code are refused.

use super::input::Input;
use super::tree::{Tree, Value};
use super::{Problem, frames};
use crate::cli::Progress;
use crate::units::Readable;

/// Values and marks on the machine's stack. Python writes containers in batches of 1,000.
const MAX_STACK: usize = 1 << 20;

/// Progress is shown between batches of this many opcodes.
const BATCH: usize = 1 << 16;

pub(super) fn parse(input: Input, progress: &mut Progress) -> Result<Tree, Problem> {
    let (tree, stack, marks, memo) = Default::default();
    let mut machine = Machine { input, tree, stack, marks, memo };
    let mut opcodes = 0usize;
    while machine.step()? {
        opcodes += 1;
        if opcodes.is_multiple_of(BATCH) {
            let left = Readable(machine.input.len());
            progress.update(|| format!("{left} of the snapshot left to parse"));
        }
    }
    machine.tree.root = machine.pop()?;
    if !machine.input.into_rest().iter().all(|&byte| byte == 0 || byte.is_ascii_whitespace()) {
        return Err("has more data after its pickle; it must hold one snapshot".into());
    }
    Ok(machine.tree)
}

struct Machine {
    input: Input,
    tree: Tree,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
}

impl Machine {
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

    fn take(&mut self, len: u64) -> Result<&[u8], Problem> {
        self.input.take(len as usize).ok_or_else(cut_short)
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
        self.stack.push(self.tree.add_number(number)?);
        Ok(())
    }

    fn text(&mut self, len: u64) -> Result<(), Problem> {
        let text = self.input.take(len as usize).ok_or_else(cut_short)?;
        self.stack.push(self.tree.add_text(text)?);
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
        let first = self.stack.len().checked_sub(count).ok_or_else(underflow)?;
        let container = self.tree.add_container()?;
        self.tree.extend(container, self.stack.drain(first..).as_slice())?;
        self.stack.push(kind(container));
        Ok(())
    }

    /// Moves the top `count` values into the container below them.
    fn extend(&mut self, count: usize) -> Result<(), Problem> {
        let below = self.stack.len().checked_sub(count + 1).ok_or_else(underflow)?;
        let index = match self.stack[below] {
            Value::Sequence(index) => index,
            Value::Dict(index) if count.is_multiple_of(2) => index,
            _ => return Err(damaged("items are added to something that can't hold them")),
        };
        // References to frames are most of a real file, and a replay needs one of each stack.
        let key = below.checked_sub(1).and_then(|at| self.tree.text(self.stack[at]));
        let (is_frames, items) = (key == Some(b"frames"), self.stack.drain(below + 1..));
        let chosen = is_frames.then(|| frames::choose(&self.tree, items.as_slice()));
        self.tree.extend(index, chosen.as_ref().map_or(items.as_slice(), Option::as_slice))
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
        self.tree.spend(size_of::<Value>())
    }

    fn recall(&mut self, slot: u64) -> Result<(), Problem> {
        let value = self.memo.get(slot as usize);
        self.stack.push(*value.ok_or_else(|| damaged("it refers to a value that it lacks"))?);
        Ok(())
    }

    fn pop(&mut self) -> Result<Value, Problem> {
        self.stack.pop().ok_or_else(underflow)
    }
}

fn cut_short() -> Problem {
    "is cut short: it ends in the middle of the pickle".into()
}

fn damaged(how: &str) -> Problem {
    format!("is a damaged pickle: {how}")
}

fn underflow() -> Problem {
    damaged("an opcode lacks its operands")
}
