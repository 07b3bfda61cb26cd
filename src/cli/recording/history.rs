//! From a history that may start mid-run to a trace that starts from nothing.

use std::collections::{BTreeMap, HashMap};

use super::records::{Block, Event, Records};
use super::tree::Value;
use super::{Operation, Problem, Refusal, Trace};

/// A replay creates a stream for each. PyTorch's own pools have about a hundred.
const MAX_STREAMS: usize = 4096;

/// Also gives the frames of each block.
pub(super) fn to_trace(records: &Records) -> Result<(Trace, Vec<Value>), Problem> {
    let mut reserved = reserved_at_start(records);
    let clamped = |bytes: i128| bytes.clamp(0, usize::MAX as i128) as usize;
    let mut trace = Trace {
        device: records.device,
        recorded_reserved: records.final_reserved.map(|_| vec![(0, clamped(reserved))]),
        ..Trace::default()
    };
    let mut gaps = 0;
    let mut live = HashMap::new();
    let mut streams = HashMap::new();
    let mut all_frames = Vec::new();
    let initial = live_at_start(records);
    trace.is_too_short = is_too_short(&records.events, initial.len(), reserved);
    let initial = initial.into_values().map(Event::Allocated);
    for event in initial.chain(records.events.iter().copied()) {
        match event {
            Event::Allocated(Block { address, bytes, stream, frames }) => {
                all_frames.push(frames);
                let block = trace.allocations;
                if let Some(overwritten) = live.insert(address, block) {
                    gaps += 1;
                    trace.operations.push(Operation::Free { block: overwritten });
                }
                let stream = *streams.entry(stream).or_insert(trace.streams);
                trace.streams = streams.len();
                trace.allocations += 1;
                trace.operations.push(Operation::Allocate { block, bytes, stream });
            }
            Event::Freed(Block { address, .. }) => match live.remove(&address) {
                Some(block) => trace.operations.push(Operation::Free { block }),
                None => gaps += 1,
            },
            Event::Refused { bytes, stream, device_free } => {
                trace.refusal = Some(Refusal {
                    count: trace.refusal.map_or(1, |it| it.count + 1),
                    after: trace.operations.len(),
                    bytes,
                    stream: streams.get(&stream).copied(),
                    device_free,
                    available: clamped(reserved).saturating_add(device_free),
                });
            }
            Event::Reserved(change) => {
                reserved += change;
                let step = (trace.operations.len(), clamped(reserved));
                trace.recorded_reserved.iter_mut().for_each(|steps| steps.push(step));
            }
        }
    }
    if trace.streams > MAX_STREAMS {
        return Err(format!("uses {} streams, over the limit of {MAX_STREAMS}", trace.streams));
    }
    trace.warnings.extend((gaps > 0).then(|| {
        format!(
            "{gaps} allocations or frees lack their counterpart, as if the recording had been \
             paused; the figures are approximate"
        )
    }));
    Ok((trace, all_frames))
}

/// What was held at the start has the waste of work that the file doesn't show, while a replay packs
/// those blocks afresh. The two compare only if the history has allocated at least as much again.
fn is_too_short(events: &[Event], blocks_at_start: usize, reserved_at_start: i128) -> bool {
    let size = |event: &Event| {
        if let Event::Allocated(it) = event { Some(it.bytes as i128) } else { None }
    };
    let sizes = || events.iter().filter_map(size);
    reserved_at_start > 0
        && (sizes().count() < blocks_at_start || sizes().sum::<i128>() < reserved_at_start)
}

/// Undoes the history, from the final state backwards.
fn live_at_start(records: &Records) -> BTreeMap<u64, Block> {
    let mut live: BTreeMap<_, _> =
        records.final_blocks.iter().map(|&block| (block.address, block)).collect();
    for event in records.events.iter().rev() {
        match *event {
            Event::Allocated(block) => live.remove(&block.address),
            Event::Freed(block) => live.insert(block.address, block),
            Event::Reserved(_) | Event::Refused { .. } => None,
        };
    }
    live
}

fn reserved_at_start(records: &Records) -> i128 {
    let change = |event: &Event| if let Event::Reserved(bytes) = *event { bytes } else { 0 };
    records.final_reserved.unwrap_or(0) - records.events.iter().map(change).sum::<i128>()
}
