//! From a history that may start mid-run to a trace that starts from nothing.

use std::collections::{BTreeMap, HashMap};

use super::records::{Block, Event, Records};
use super::{Operation, Problem, Trace};

/// A replay creates a stream for each. PyTorch's own pools have about a hundred.
const MAX_STREAMS: usize = 4096;

pub(super) fn to_trace(records: &Records) -> Result<Trace, Problem> {
    let mut trace = Trace {
        device: records.device,
        recorded_peak_reserved: peak_reserved(records),
        ..Trace::default()
    };
    let mut live = HashMap::new();
    let mut streams = HashMap::new();
    let initial = live_at_start(records).into_values().map(Event::Allocated);
    for event in initial.chain(records.events.iter().copied()) {
        match event {
            Event::Allocated(Block { address, bytes, stream }) => {
                let block = trace.allocations;
                if let Some(overwritten) = live.insert(address, block) {
                    trace.gaps += 1;
                    trace.operations.push(Operation::Free { block: overwritten });
                }
                let stream = *streams.entry(stream).or_insert(trace.streams);
                trace.streams = streams.len();
                trace.allocations += 1;
                trace.operations.push(Operation::Allocate { block, bytes, stream });
            }
            Event::Freed(Block { address, .. }) => match live.remove(&address) {
                Some(block) => trace.operations.push(Operation::Free { block }),
                None => trace.gaps += 1,
            },
            Event::Reserved(_) => {}
        }
    }
    if trace.streams > MAX_STREAMS {
        return Err(format!("uses {} streams, over the limit of {MAX_STREAMS}", trace.streams));
    }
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

fn peak_reserved(records: &Records) -> usize {
    let (mut reserved, mut peak) = (records.final_reserved, records.final_reserved);
    for event in records.events.iter().rev() {
        if let Event::Reserved(change) = event {
            reserved -= change;
            peak = peak.max(reserved);
        }
    }
    peak.try_into().unwrap_or(usize::MAX)
}
