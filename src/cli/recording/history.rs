//! From a history that may start mid-run to a trace that starts from nothing.

use std::collections::{BTreeMap, HashMap};

use super::records::{Block, Event, Records};
use super::{Operation, Problem, Trace};

/// A replay creates a stream for each. PyTorch's own pools have about a hundred.
const MAX_STREAMS: usize = 4096;

pub(super) fn to_trace(records: &Records) -> Result<Trace, Problem> {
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
    let initial = live_at_start(records).into_values().map(Event::Allocated);
    for event in initial.chain(records.events.iter().copied()) {
        match event {
            Event::Allocated(Block { address, bytes, stream }) => {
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
    Ok(trace)
}

/// Undoes the history, from the final state backwards.
fn live_at_start(records: &Records) -> BTreeMap<u64, Block> {
    let mut live: BTreeMap<_, _> =
        records.final_blocks.iter().map(|&block| (block.address, block)).collect();
    for event in records.events.iter().rev() {
        match *event {
            Event::Allocated(block) => live.remove(&block.address),
            Event::Freed(block) => live.insert(block.address, block),
            Event::Reserved(_) => None,
        };
    }
    live
}

fn reserved_at_start(records: &Records) -> i128 {
    let change = |event: &Event| if let Event::Reserved(bytes) = *event { bytes } else { 0 };
    records.final_reserved.unwrap_or(0) - records.events.iter().map(change).sum::<i128>()
}
