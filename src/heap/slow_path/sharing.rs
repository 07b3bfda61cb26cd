//! Memory that other devices and processes use, and that of other processes which we use.

use std::sync::Arc;

use super::executor::Executor;
use crate::description::Description;
use crate::driver::RawChunk;
use crate::error::{Error, Result};
use crate::heap::state::{Deferred, Heap};
use crate::heap::{aliases, deferred, fences};
use crate::streams::Fence;
use crate::tables::Physical;
use crate::types::{BlockId, StreamId};
use crate::units::{Address, Span};

/// Covers what is mapped now and all that will be.
pub(crate) fn allow_peer(executor: &mut Executor<'_>, peer: usize) -> Result<()> {
    let mapped = Vec::from_iter(executor.memory.mappings().into_iter().map(|it| it.span));
    executor.unlocked(|backing| backing.allow_peer(peer, &mapped))
}

/// An export is a hold on its block, so its chunks stay where they are. They come with it, lowest
/// first.
pub(crate) fn begin_export(
    heap: &mut Heap,
    id: BlockId,
    device: u128,
) -> Result<(Description, Vec<RawChunk>)> {
    let memory = &heap.memory;
    memory.pools.require_awake(memory.blocks.pool(id).id())?;
    let block = Span::at(memory.blocks.span(id).start, memory.blocks.requested(id));
    let chunks = aliases::chunks_under(memory, id, block);
    let handles = chunks.iter().map(|it| match memory.chunks[it.chunk].physical {
        Physical::Chunk(handle, flags) if flags.descriptors => Ok(handle),
        Physical::Chunk(_, flags) if flags.on_host => Err(Error::NotExportable(
            "it has overflowed to the host: rebalance first, or use an exportable pool",
        )),
        _ => Err(Error::NotExportable("it is not from a pool that was made exportable")),
    });
    let handles = handles.collect::<Result<_>>()?;

    deferred::add_hold(heap, id);
    heap.holds.mark_export(id, true);
    let (offset, lens) =
        (block.start - chunks[0].span.start, chunks.iter().map(|it| it.span.len()));
    Ok((Description { device, offset, len: block.len(), chunks: lens.collect() }, handles))
}

pub(crate) fn end_export(heap: &mut Heap, id: BlockId) {
    heap.holds.mark_export(id, false);
    deferred::release_hold(heap, id);
}

/// Unmaps an import once every known stream has run the work that it has now, and the `foreign`
/// fences have passed.
pub(crate) fn close_import(
    executor: &mut Executor<'_>,
    start: Address,
    home: StreamId,
    foreign: Vec<Fence>,
) {
    executor.unlocked(|backing| backing.close_import(start));
    let (streams, import) = (&mut executor.streams, Arc::new(start));
    // Under a host its home's fence covers the others, even if they have been forgotten.
    let is_open =
        |&id: &_| id == home || streams.table.key(id).is_some() && !streams.is_covered(id);
    let open = Vec::from_iter(streams.table.ids().filter(is_open));
    foreign
        .into_iter()
        .for_each(|fence| streams.defer_foreign(fence, Deferred::Import(import.clone())));
    open.iter()
        .for_each(|&stream| streams.defer_from_now(stream, Deferred::Import(import.clone())));
    drop(import);
    // What the driver won't say or do now, the slow path asks again.
    open.into_iter().for_each(|stream| _ = fences::poll_recorded(executor, stream));
    let _ = fences::poll_foreign(executor, usize::MAX);
    let _ = executor.flush();
}
