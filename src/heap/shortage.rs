//! Where each byte of the device is when a request fails.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::memory::Memory;
use super::state::{Deferred, Heap};
use crate::error::Use;
use crate::tables::State;
use crate::types::BlockId;
use crate::units::Span;

/// More parts of single pools and streams than this are added up.
const MOST_NAMED: usize = 8;

/// The bytes of the chunks that are on the device, by what they are doing.
pub(super) fn uses(heap @ Heap { memory, .. }: &Heap) -> BTreeMap<Use, usize> {
    let (Memory { blocks, chunks, aliases, pools, .. }, mut sums) = (memory, BTreeMap::new());
    let all = || blocks.reservations().flat_map(|it| blocks.from(blocks.reservation(it).lowest));
    let borrowers = all().filter(|&id| blocks.tag(id).is_alias && blocks.state(id).is_active());
    let pieces =
        |id| aliases[aliases.at(blocks.span(id).start)].pieces.iter().map(move |&it| (it, id));
    let (borrowers, waiting) =
        (HashMap::<_, _>::from_iter(borrowers.flat_map(pieces)), waiting(heap));

    for id in all().filter(|&id| blocks.state(id).has_memory() && !blocks.tag(id).is_alias) {
        let (span, part) = (blocks.span(id), blocks.pool(id).part());
        let name = || pools.get(part.id()).map(|it| it.options.name.clone());
        let block = borrowers.get(&id).copied().unwrap_or(id);
        for chunk in chunks.under(span).map(|it| chunks[it]) {
            let what = match blocks.state(block) {
                _ if !chunk.is_resident() || chunk.is_on_host() => continue,
                State::Live(_) | State::LiveWithHolds(_) => name().map_or(Use::Live, Use::LiveIn),
                State::Pending => {
                    waiting.get(&block).map_or(Use::HeldByGraphOrExport, |&it| Use::WaitingFor(it))
                }
                _ if part.is_captured() => Use::FreeForGraphs(name().unwrap_or_default()),
                _ if !pools.can_release(part) => Use::FreeInPlace(name().unwrap_or_default()),
                _ if chunk.inactive_split_bytes() > 0 => Use::Stranded,
                State::Cached(stream, _) => Use::WaitingFor(heap.streams.table.handle(stream)),
                _ => Use::Idle,
            };
            *sums.entry(what).or_default() += chunk.span.overlap(span).map_or(0, Span::len);
        }
    }
    sums
}

/// Without the empty ones, and with the smallest of single pools and streams made one.
pub(super) fn shortened(mut uses: BTreeMap<Use, usize>) -> Vec<(Use, usize)> {
    uses.retain(|_, bytes| *bytes > 0);
    let is_named = |it: &&Use| {
        matches!(
            it,
            Use::LiveIn(_) | Use::WaitingFor(_) | Use::FreeForGraphs(_) | Use::FreeInPlace(_)
        )
    };
    let mut named = Vec::from_iter(uses.keys().filter(is_named).cloned());
    named.sort_by_key(|it| Reverse(uses[it]));
    if named.len() > MOST_NAMED + 1 {
        let rest = named[MOST_NAMED..].iter().filter_map(|it| uses.remove(it)).sum();
        uses.insert(Use::Others(named.len() - MOST_NAMED), rest);
    }
    Vec::from_iter(uses)
}

/// For each pending block that a known stream holds, the handle of one such stream.
fn waiting(Heap { streams, .. }: &Heap) -> HashMap<BlockId, u64> {
    let mut all = HashMap::new();
    for stream in streams.table.ids() {
        for item in streams.queue(stream).items() {
            if let Deferred::Holds(ids) = item {
                all.extend(ids.iter().map(|&id| (id, streams.table.handle(stream))));
            }
        }
    }
    all
}
