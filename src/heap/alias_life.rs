//! Giving up the aliases that are broken, or too many.

use super::state::{Deferred, Heap};
use crate::placement;
use crate::types::AliasId;

pub(super) fn retire_spare(heap: &mut Heap) {
    for id in placement::spare_aliases(heap.memory.view()) {
        retire(heap, id);
    }
}

/// `cuMemUnmap` doesn't wait for queued work. An alias that can't be fenced from here stays for now.
fn retire(Heap { memory, streams, .. }: &mut Heap, id: AliasId) {
    let Some(stream) = memory.aliases[id].last_stream else { return memory.remove_alias(id) };
    if streams.is_covered(stream) || streams.table.key_here(stream).is_some() {
        memory.aliases.retire(id);
        streams.defer(stream, Deferred::Alias(id));
    } else if streams.table.key(stream).is_none() && streams.queue(stream).is_empty() {
        memory.remove_alias(id);
    }
}
