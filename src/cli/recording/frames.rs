//! Which of an allocation's stack frames names its place in the program.

use serde::Deserialize;

use super::records::Record;
use super::tree::{Tree, Value};
use crate::snapshot::{Frame, describe_frame};

/// The innermost of these frames that is the program's own.
pub(super) fn choose(tree: &Tree, frames: &[Value]) -> Option<Value> {
    let is_own = |&(depth, &frame): &(usize, &Value)| {
        let Ok(frame) = Record::new(tree, frame) else { return false };
        let text = |key| tree.text(frame.get(key)?);
        text("filename").is_some_and(|file| is_programs(depth, file, || text("name")))
    };
    frames.iter().enumerate().find(is_own).map(|(_, &frame)| frame)
}

/// For a list in the tree, as a pickle has.
pub(super) fn place_in_tree(tree: &Tree, frames: Value) -> Option<String> {
    let frame = Record::new(tree, choose(tree, tree.items(frames)?)?).ok()?;
    let text = |key| Some(String::from_utf8_lossy(tree.text(frame.get(key)?)?).into_owned());
    let line = frame.get("line").and_then(|it| tree.number(it));
    Some(describe(text("name")?, text("filename")?, line))
}

/// For a list that is still at the start of a JSON text.
pub(super) fn place_in_json(text: &str) -> Option<String> {
    let frames: Vec<serde_json::Value> =
        Deserialize::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()?;
    frames.iter().enumerate().find_map(|(depth, frame)| {
        let (file, name) = (frame["filename"].as_str()?, frame["name"].as_str()?);
        is_programs(depth, file.as_bytes(), || Some(name.as_bytes()))
            .then(|| describe(name.into(), file.into(), frame["line"].as_f64().map(|it| it as u64)))
    })
}

/// Python or Rust outside PyTorch, or one of cuvmm's labels, which come first and may have no file.
fn is_programs<'a>(depth: usize, file: &[u8], name: impl FnOnce() -> Option<&'a [u8]>) -> bool {
    if file.is_empty() {
        return depth == 0 && name().is_some_and(|name| !name.windows(2).any(|it| it == b"::"));
    }
    let is_source = file.ends_with(b".py") || file.ends_with(b".rs") || file.starts_with(b"<");
    is_source && !file.split(|byte| b"/\\".contains(byte)).any(|folder| folder == b"torch")
}

fn describe(name: String, file: String, line: Option<u64>) -> String {
    let line = line.and_then(|it| it.try_into().ok()).unwrap_or(0);
    describe_frame(&Frame { name, file, line })
}
