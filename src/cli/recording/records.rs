//! The parts of a snapshot that a replay needs, checked and typed.

use std::collections::HashSet;

use super::Problem;
use super::tree::{Tree, Value};

/// PyTorch's records have about a dozen. The bound keeps a look-up cheap.
const MAX_KEYS: usize = 256;

/// Of the devices that a report names.
const MAX_DEVICES: usize = 64;

const NO_HISTORY: &str = "was recorded without history: call \
    torch.cuda.memory._record_memory_history() before the work, and _dump_snapshot() after it; \
    for a snapshot of cuvmm's own, use the setting `history`";

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: u64,
    /// As requested, not as rounded.
    pub bytes: usize,
    pub stream: u64,
    /// Those of its allocation, if the file has them.
    pub frames: Value,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Allocated(Block),
    Freed(Block),
    /// The recording's allocator took this many bytes from the driver, or gave them back.
    Reserved(i128),
    /// It ran out of memory, with this much free on the device.
    Refused {
        bytes: usize,
        stream: u64,
        device_free: usize,
    },
}

/// One device's part of a snapshot or a log.
pub(super) struct Records {
    /// `None` if the file is of one device and doesn't say which.
    pub device: Option<usize>,
    pub events: Vec<Event>,
    /// What was live when the snapshot was taken, after the last event.
    pub final_blocks: Vec<Block>,
    /// `None` if the file doesn't say what its allocator held.
    pub final_reserved: Option<i128>,
}

impl Records {
    pub fn extract(tree: &Tree, device: Option<usize>) -> Result<Self, Problem> {
        if let Some(segments) = tree.items(tree.root) {
            // torch.cuda.memory_snapshot() gives the segments alone.
            let first = segments.first().and_then(|&first| Record::new(tree, first).ok());
            if first.is_some_and(|segment| segment.get("total_size").is_some()) {
                return Err(NO_HISTORY.into());
            }
        }
        let root = Record::new(tree, tree.root).ok();
        let root = root
            .filter(|root| root.get("segments").or(root.get("device_traces")).is_some())
            .ok_or("is not a PyTorch memory snapshot: it has no `segments`")?;
        let (device, history) = choose_history(root, device)?;
        Self::of_device(root, device, history)
    }

    /// Those of each other device that can be read, whether it has a history or only segments.
    pub fn others(tree: &Tree, chosen: Option<usize>) -> impl Iterator<Item = Self> {
        let root = Record::new(tree, tree.root).ok();
        let histories = root.and_then(|it| it.list("device_traces").ok()).unwrap_or_default();
        let others = histories.iter().enumerate().filter(move |it| Some(it.0) != chosen);
        others.take(MAX_DEVICES).filter_map(move |(device, &history)| {
            Self::of_device(root?, device, tree.items(history)?).ok()
        })
    }

    fn of_device(root: Record, device: usize, history: &[Value]) -> Result<Self, Problem> {
        let tree = root.tree;
        let mut records = Self {
            device: Some(device),
            events: vec![],
            final_blocks: vec![],
            final_reserved: Some(0),
        };
        for (index, &entry) in history.iter().enumerate() {
            let event = Record::new(tree, entry).and_then(event);
            records.events.extend(event.map_err(|why| format!("history entry {index} {why}"))?);
        }
        let mut seen = HashSet::new();
        for (index, &segment) in root.list("segments")?.iter().enumerate() {
            Record::new(tree, segment)
                .and_then(|segment| records.add_segment(segment, &mut seen))
                .map_err(|why| format!("segment {index} {why}"))?;
        }
        Ok(records)
    }

    fn add_segment(&mut self, segment: Record, seen: &mut HashSet<Value>) -> Result<(), Problem> {
        if Some(segment.number_or("device", 0)? as usize) != self.device {
            return Ok(());
        }
        *self.final_reserved.get_or_insert(0) += i128::from(segment.number("total_size")?);
        let stream = segment.number_or("stream", 0)?;
        let mut address = segment.number("address")?;
        let blocks = segment.list("blocks")?;
        // Sharing would let a small file describe any number of blocks.
        if !blocks.is_empty() && !segment.get("blocks").is_some_and(|list| seen.insert(list)) {
            return Err("shares its blocks with another segment".into());
        }
        for &block in blocks {
            let mut add = |block: Record| {
                // Older files give no address, but blocks tile their segment.
                address = block.number_or("address", address)?;
                let size = block.number("size")?;
                if block.text("state")?.starts_with(b"active") {
                    let bytes = block.number_or("requested_size", size)? as usize;
                    let stream = block.number_or("stream", stream)?;
                    let frames = block.get("frames").unwrap_or_default();
                    self.final_blocks.push(Block { address, bytes, stream, frames });
                }
                address = address.wrapping_add(size);
                Ok(())
            };
            Record::new(segment.tree, block)
                .and_then(&mut add)
                .map_err(|why| format!("has a block that {why}"))?;
        }
        Ok(())
    }
}

fn choose_history(root: Record<'_>, wanted: Option<usize>) -> Result<(usize, &[Value]), Problem> {
    root.get("device_traces").ok_or(NO_HISTORY)?;
    let mut histories = Vec::new();
    for (device, &history) in root.list("device_traces")?.iter().enumerate() {
        let history = root.tree.items(history);
        let history = history.ok_or_else(|| format!("device {device}'s history is not a list"))?;
        // Taking a snapshot adds an entry of its own, even where nothing else happened.
        let is_mark = |&entry: &Value| {
            Record::new(root.tree, entry).is_ok_and(|it| it.text("action") == Ok(b"snapshot"))
        };
        if history.len() > MAX_KEYS || !history.iter().all(is_mark) {
            histories.push((device, history));
        }
    }
    let chosen = histories.iter().find(|(device, _)| wanted.is_none_or(|wanted| wanted == *device));
    chosen.copied().ok_or_else(|| match wanted {
        Some(wanted) if !histories.is_empty() => {
            let devices: Vec<_> = histories.iter().take(64).map(|it| it.0.to_string()).collect();
            format!("has no history for device {wanted}, only for {}", devices.join(", "))
        }
        _ => NO_HISTORY.into(),
    })
}

/// `None` for the actions that a replay passes over, such as `free_requested`.
fn event(entry: Record) -> Result<Option<Event>, Problem> {
    let block = |frames| -> Result<_, Problem> {
        let (address, bytes) = (entry.number("addr")?, entry.number("size")? as usize);
        Ok(Block { address, bytes, stream: entry.number_or("stream", 0)?, frames })
    };
    Ok(Some(match entry.text("action")? {
        b"alloc" => Event::Allocated(block(entry.get("frames").unwrap_or_default())?),
        // Its frames may be those of the free.
        b"free_completed" => Event::Freed(block(Value::Other)?),
        b"oom" => {
            let (Ok(bytes), Ok(free)) = (entry.number("size"), entry.number("device_free")) else {
                return Ok(None);
            };
            let stream = entry.number("stream").unwrap_or(0);
            Event::Refused { bytes: bytes as usize, stream, device_free: free as usize }
        }
        b"segment_alloc" | b"segment_map" => Event::Reserved(entry.number("size")?.into()),
        b"segment_free" | b"segment_unmap" => Event::Reserved(-i128::from(entry.number("size")?)),
        _ => return Ok(None),
    }))
}

/// A dictionary with text for keys. Its errors read on from the record's name.
#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    tree: &'a Tree,
    pairs: &'a [[Value; 2]],
}

impl<'a> Record<'a> {
    pub fn new(tree: &'a Tree, value: Value) -> Result<Self, Problem> {
        match tree.pairs(value) {
            None => Err("is not a dictionary".into()),
            Some(pairs) if pairs.len() > MAX_KEYS => Err(format!("has over {MAX_KEYS} keys")),
            Some(pairs) => Ok(Self { tree, pairs }),
        }
    }

    pub fn get(self, key: &str) -> Option<Value> {
        let is_it = |[name, _]: &&[Value; 2]| self.tree.text(*name) == Some(key.as_bytes());
        self.pairs.iter().rfind(is_it).map(|&[_, value]| value)
    }

    fn field<T>(
        self,
        key: &str,
        kind: &str,
        read: fn(&'a Tree, Value) -> Option<T>,
    ) -> Result<T, Problem> {
        let value = self.get(key).ok_or_else(|| format!("has no `{key}`"))?;
        read(self.tree, value).ok_or_else(|| format!("has a `{key}` that is not {kind}"))
    }

    fn number(self, key: &str) -> Result<u64, Problem> {
        self.field(key, "a whole number from 0 to 2^64", Tree::number)
    }

    fn number_or(self, key: &str, absent: u64) -> Result<u64, Problem> {
        self.get(key).map_or(Ok(absent), |_| self.number(key))
    }

    fn text(self, key: &str) -> Result<&'a [u8], Problem> {
        self.field(key, "a short text", Tree::text)
    }

    fn list(self, key: &str) -> Result<&'a [Value], Problem> {
        self.field(key, "a list", Tree::items)
    }
}
