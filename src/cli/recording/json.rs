//! A reader for snapshots that were saved as JSON.
//!
//! JSON can't share stack frames, so they are most of such a file. They are passed over unread,
//! and the tree has their offset in the text.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;

use super::Problem;
use super::tree::{Tree, Value};
use crate::cli::Progress;

/// A snapshot nests five deep.
const MAX_DEPTH: usize = 100;
/// Above this, a number with a point or an exponent may have lost digits.
const MAX_EXACT: f64 = (1u64 << 53) as f64;
/// Progress is shown between batches of this many records.
const BATCH: usize = 1 << 12;

pub(super) fn parse(text: &str, progress: &mut Progress) -> Result<Tree, Problem> {
    let mut reader = Reader { text, tree: Tree::default(), depth: 0, records: 0, progress };
    let mut json = serde_json::Deserializer::from_str(text);
    let root = (&mut reader).deserialize(&mut json).and_then(|root| json.end().map(|()| root));
    reader.tree.root = root.map_err(|error| match error.classify() {
        Category::Eof => "is cut short: it ends in the middle of the JSON".into(),
        Category::Data => error.to_string(),
        Category::Syntax | Category::Io => format!("is not valid JSON: {error}"),
    })?;
    Ok(reader.tree)
}

struct Reader<'a> {
    text: &'a str,
    tree: Tree,
    depth: usize,
    records: usize,
    progress: &'a mut Progress,
}

impl Reader<'_> {
    /// Makes a container, of the items that `fill` adds.
    fn nest<E: de::Error>(
        &mut self,
        fill: impl FnOnce(&mut Self, u32) -> Result<(), E>,
    ) -> Result<u32, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("is over the limit of {MAX_DEPTH} levels of nesting")));
        }
        self.records += 1;
        if self.records.is_multiple_of(BATCH) {
            self.progress.update(|| format!("parsed {} records of the snapshot", self.records));
        }
        let container = self.tree.add_container().map_err(E::custom)?;
        self.depth += 1;
        fill(self, container)?;
        self.depth -= 1;
        Ok(container)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_i64<E>(self, _negative: i64) -> Result<Value, E> {
        Ok(Value::Other)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Value, E> {
        self.tree.add_number(number).map_err(E::custom)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        let is_whole = number.fract() == 0.0 && (0.0..=MAX_EXACT).contains(&number);
        if is_whole { self.visit_u64(number as u64) } else { Ok(Value::Other) }
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.tree.add_text(text.as_bytes()).map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let list = self.nest(|reader, list| {
            while let Some(item) = items.next_element_seed(&mut *reader)? {
                reader.tree.extend(list, &[item]).map_err(de::Error::custom)?;
            }
            Ok(())
        });
        list.map(Value::Sequence)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Value, A::Error> {
        let dict = self.nest(|reader, dict| {
            while let Some(key) = pairs.next_key_seed(&mut *reader)? {
                let value = if reader.tree.text(key) == Some(b"frames") {
                    let frames = pairs.next_value::<&RawValue>()?.get();
                    let offset = frames.as_ptr().addr() - reader.text.as_ptr().addr();
                    reader.tree.add_number(offset as u64).map_err(de::Error::custom)?
                } else {
                    pairs.next_value_seed(&mut *reader)?
                };
                reader.tree.extend(dict, &[key, value]).map_err(de::Error::custom)?;
            }
            Ok(())
        });
        dict.map(Value::Dict)
    }
}
