//! A snapshot in PyTorch's format.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Result, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::pickle::{Pickler, Reference};
use super::{Action, BlockState, Frame, HistoryEntry, Origin, Segment, SegmentBlock, Snapshot};
use crate::backend::Backend;

impl Snapshot {
    /// Writes it to a file, as [`write`](Self::write) does.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(File::create(path)?)
    }

    /// Writes it as a pickle like those of `torch.cuda.memory._dump_snapshot`, for PyTorch's viewer
    /// and for `cuvmm replay`.
    pub fn write(&self, out: impl Write) -> Result<()> {
        let (mut out, mut stacks) = (Pickler::start(BufWriter::new(out))?, Stacks::default());
        let is_expandable = self.backend == Backend::Vmm;
        out.begin_dict()?;
        out.text("segments")?;
        out.list(&self.segments, |out, segment| {
            write_segment(out, &mut stacks, segment, self.device, is_expandable)
        })?;
        out.text("device_traces")?;
        let mut histories: Vec<&[HistoryEntry]> = vec![&[]; self.device];
        histories.push(&self.history);
        out.list(&histories, |out, history| {
            out.list(history, |out, entry| write_entry(out, &mut stacks, entry, is_expandable))
        })?;
        out.text("allocator_settings")?;
        out.begin_dict()?;
        texts(&mut out, &[("CUVMM_CONF", &self.settings)])?;
        out.end_dict()?;
        out.end_dict()?;
        out.finish()
    }
}

fn write_segment(
    out: &mut Pickler<impl Write>,
    stacks: &mut Stacks,
    segment: &Segment,
    device: usize,
    is_expandable: bool,
) -> Result<()> {
    let sum =
        |part: fn(&SegmentBlock) -> usize| segment.blocks.iter().map(part).sum::<usize>() as u64;
    out.begin_dict()?;
    numbers(
        out,
        &[
            ("device", device as u64),
            ("address", segment.address),
            ("total_size", segment.size as u64),
            (
                "allocated_size",
                sum(|it| if it.state == BlockState::Allocated { it.size } else { 0 }),
            ),
            ("active_size", sum(|it| if it.state == BlockState::Free { 0 } else { it.size })),
            ("requested_size", sum(|it| it.requested_size)),
            // Streams share a segment, and the viewer joins only ranges that have the same one.
            ("stream", 0),
        ],
    )?;
    overflow(out, sum(|it| it.overflow_size))?;
    texts(out, &[("segment_type", if segment.is_small { "small" } else { "large" })])?;
    out.text("segment_pool_id")?;
    out.pair(segment.pool.into(), 0)?;
    texts(out, segment.pool_name.as_deref().map(|name| ("pool_name", name)).as_slice())?;
    out.text("is_expandable")?;
    out.switch(is_expandable)?;
    stacks.write(out, &Origin::default())?;
    out.text("blocks")?;
    out.list(&segment.blocks, |out, block| write_block(out, stacks, block))?;
    out.end_dict()
}

fn write_block(
    out: &mut Pickler<impl Write>,
    stacks: &mut Stacks,
    block: &SegmentBlock,
) -> Result<()> {
    let state = match block.state {
        BlockState::Allocated => "active_allocated",
        BlockState::PendingFree => "active_pending_free",
        BlockState::Free => "inactive",
    };
    let (size, requested) = (block.size as u64, block.requested_size as u64);
    out.begin_dict()?;
    numbers(out, &[("address", block.address), ("size", size), ("requested_size", requested)])?;
    numbers(out, block.stream.map(|stream| ("stream", stream)).as_slice())?;
    overflow(out, block.overflow_size as u64)?;
    texts(out, &[("state", state)])?;
    stacks.write(out, &block.origin)?;
    out.end_dict()
}

fn write_entry(
    out: &mut Pickler<impl Write>,
    stacks: &mut Stacks,
    entry: &HistoryEntry,
    is_expandable: bool,
) -> Result<()> {
    let at = ("addr", entry.address);
    let (action, place) = match entry.action {
        Action::Alloc => ("alloc", at),
        Action::FreeRequested => ("free_requested", at),
        Action::FreeCompleted => ("free_completed", at),
        Action::Map => (if is_expandable { "segment_map" } else { "segment_alloc" }, at),
        Action::Unmap => (if is_expandable { "segment_unmap" } else { "segment_free" }, at),
        Action::OutOfMemory { device_free } => {
            ("oom", ("device_free", device_free.unwrap_or(0) as u64))
        }
    };
    let time = entry.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    out.begin_dict()?;
    texts(out, &[("action", action)])?;
    numbers(
        out,
        &[place, ("size", entry.size as u64), ("stream", entry.stream), ("time_us", time)],
    )?;
    stacks.write(out, &entry.origin)?;
    out.end_dict()
}

/// The lists of frames that have been written. Most entries repeat one.
#[derive(Default)]
struct Stacks {
    written: HashMap<Origin, Reference>,
    functions: HashMap<usize, Vec<Frame>>,
}

impl Stacks {
    /// Writes the key `frames` and its value.
    fn write(&mut self, out: &mut Pickler<impl Write>, origin: &Origin) -> Result<()> {
        out.text("frames")?;
        if let Some(&known) = self.written.get(origin) {
            return out.refer(known);
        }
        out.list(&origin.frames_with(&mut self.functions), |out, frame| {
            out.begin_dict()?;
            texts(out, &[("filename", &frame.file), ("name", &frame.name)])?;
            numbers(out, &[("line", frame.line.into())])?;
            out.end_dict()
        })?;
        self.written.insert(origin.clone(), out.remember()?);
        Ok(())
    }
}

fn overflow(out: &mut Pickler<impl Write>, bytes: u64) -> Result<()> {
    numbers(out, (bytes > 0).then_some(("overflow_size", bytes)).as_slice())
}

fn numbers(out: &mut Pickler<impl Write>, fields: &[(&str, u64)]) -> Result<()> {
    fields.iter().try_for_each(|&(key, number)| out.text(key).and_then(|()| out.number(number)))
}

fn texts(out: &mut Pickler<impl Write>, fields: &[(&str, &str)]) -> Result<()> {
    fields.iter().try_for_each(|&(key, text)| out.text(key).and_then(|()| out.text(text)))
}
