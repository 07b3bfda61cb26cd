//! A writer for pickles of protocol 2 that can share values by reference.
//!
//! It keeps to the opcodes that PyTorch's web viewer knows. They are named as in `pickletools`.

use std::collections::HashMap;
use std::io::{Result, Write};

/// The viewer passes each batch of a list as the arguments of one call.
const BATCH: usize = 1000;
/// The viewer's numbers are doubles.
const MAX_NUMBER: u64 = (1 << 53) - 1;

/// A value that has been written, and can be referred to.
#[derive(Clone, Copy)]
pub(super) struct Reference(u32);

pub(super) struct Pickler<W> {
    out: W,
    references: u32,
    texts: HashMap<String, Reference>,
}

impl<W: Write> Pickler<W> {
    pub fn start(mut out: W) -> Result<Self> {
        out.write_all(b"\x80\x02")?; // PROTO
        Ok(Self { out, references: 0, texts: HashMap::new() })
    }

    pub fn finish(mut self) -> Result<()> {
        self.out.write_all(b".")?; // STOP
        self.out.flush()
    }

    pub fn number(&mut self, number: u64) -> Result<()> {
        match i32::try_from(number) {
            Ok(small) => self.opcode(b"J", &small.to_le_bytes()), // BININT
            Err(_) => self.opcode(b"\x8a\x07", &number.min(MAX_NUMBER).to_le_bytes()[..7]), // LONG1
        }
    }

    pub fn switch(&mut self, is_true: bool) -> Result<()> {
        self.out.write_all(if is_true { b"\x88" } else { b"\x89" }) // NEWTRUE, NEWFALSE
    }

    pub fn pair(&mut self, first: u64, second: u64) -> Result<()> {
        self.number(first)?;
        self.number(second)?;
        self.out.write_all(b"\x86") // TUPLE2
    }

    /// Each text is written once.
    pub fn text(&mut self, text: &str) -> Result<()> {
        if let Some(&known) = self.texts.get(text) {
            return self.refer(known);
        }
        let len = u32::try_from(text.len()).map_err(std::io::Error::other)?;
        self.opcode(b"X", &len.to_le_bytes())?; // BINUNICODE
        self.out.write_all(text.as_bytes())?;
        let reference = self.remember()?;
        self.texts.insert(text.into(), reference);
        Ok(())
    }

    /// Keys and values alternate from here to [`Self::end_dict`].
    pub fn begin_dict(&mut self) -> Result<()> {
        self.out.write_all(b"}(") // EMPTY_DICT, MARK
    }

    pub fn end_dict(&mut self) -> Result<()> {
        self.out.write_all(b"u") // SETITEMS
    }

    pub fn list<T>(
        &mut self,
        items: &[T],
        mut item: impl FnMut(&mut Self, &T) -> Result<()>,
    ) -> Result<()> {
        self.out.write_all(b"]")?; // EMPTY_LIST
        items.chunks(BATCH).try_for_each(|batch| {
            self.out.write_all(b"(")?; // MARK
            batch.iter().try_for_each(|each| item(self, each))?;
            self.out.write_all(b"e") // APPENDS
        })
    }

    /// A reference to the value that was written last.
    pub fn remember(&mut self) -> Result<Reference> {
        self.opcode(b"r", &self.references.to_le_bytes())?; // LONG_BINPUT
        self.references += 1;
        Ok(Reference(self.references - 1))
    }

    pub fn refer(&mut self, Reference(slot): Reference) -> Result<()> {
        match u8::try_from(slot) {
            Ok(near) => self.opcode(b"h", &[near]),           // BINGET
            Err(_) => self.opcode(b"j", &slot.to_le_bytes()), // LONG_BINGET
        }
    }

    fn opcode(&mut self, code: &[u8], operand: &[u8]) -> Result<()> {
        self.out.write_all(code)?;
        self.out.write_all(operand)
    }
}
