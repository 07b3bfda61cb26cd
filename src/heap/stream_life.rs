//! When a stream is opened, and how long it is kept.
//!
//! Its users keep it open: handles, live blocks and captures. Its workspaces, and the blocks that it
//! is recorded for, do so only while it can get more work.

use super::state::Heap;
use super::{deferred, fences, free};
use crate::driver::Outcome;
use crate::error::{Error, Result};
use crate::streams::{StreamKey, StreamOwner};
use crate::tables::{CublasHandle, State};
use crate::types::{BlockId, StreamId};

/// Adds a user to the stream, which may be new.
pub(crate) fn open(heap: &mut Heap, key: StreamKey, owner: Option<StreamOwner>) -> StreamId {
    if heap.streams.table.find(key).is_some() {
        return heap.streams.open(key, owner);
    }
    // A program that keeps making streams may never take the slow path, so tidy up here.
    close_unused(heap);
    for closed in heap.streams.table.watched() {
        if heap.streams.table.key(closed).is_none() {
            let _ = fences::collect(heap, closed);
        }
    }
    let stream = heap.streams.open(key, owner);
    heap.epochs.add_stream(stream);
    heap.memory.usage.reset_stream(stream);
    stream
}

/// The stream has one more handle.
pub(crate) fn join(heap: &mut Heap, stream: StreamId) {
    heap.streams.table.add_user(stream);
}

/// One of the stream's users has gone.
#[inline]
pub(crate) fn leave(heap: &mut Heap, stream: StreamId) {
    if heap.streams.table.remove_user(stream) {
        close_or_linger(heap, stream);
    }
}

/// Gives up the handle at once, whatever the stream has. That takes barriers: the fences on the
/// others then stand in for those that it can no longer get.
pub(crate) fn forget(heap: &mut Heap, stream: StreamId) -> Result<()> {
    if heap.captures.of_stream(stream).is_some() || !heap.streams.close_early(stream)? {
        return Err(Error::Capture("a stream can't be forgotten while it is in one"));
    }
    end_dependants(heap, stream);
    Ok(())
}

/// Makes a live block another stream's. All work on its memory must come before that stream's next.
pub(crate) fn hand_over(heap: &mut Heap, id: BlockId, to: StreamId) {
    match heap.blocks().state(id) {
        State::Live(from) if from == to => {}
        State::Live(from) if !heap.blocks().pool(id).is_named() => {
            heap.memory.usage.hand_over(from, to, heap.memory.blocks.span(id).len());
            heap.memory.blocks.set_state(id, State::Live(to));
            join(heap, to);
            leave(heap, from);
        }
        _ => free::record_stream(heap, id, to),
    }
}

/// All work has run or never will, and the context is about to be reset. No event is left, and no
/// stream but the default ones. Live blocks stay.
pub(crate) fn reset(heap: &mut Heap) {
    heap.memory.usage.owe_headroom(0);
    heap.streams.table.ids().for_each(|stream| end_dependants(heap, stream));
    heap.streams.reset().into_iter().for_each(|item| deferred::run(heap, item));
    heap.streams.table.ids().for_each(|stream| deferred::make_idle(&mut heap.memory, stream, None));
}

/// Frees the workspaces of a cuBLAS handle, and says how many bytes that was.
pub(crate) fn release_workspaces(heap: &mut Heap, handle: CublasHandle) -> usize {
    let (streams, bytes) = free_workspaces(heap, |_, its| its == handle);
    streams.into_iter().for_each(|stream| close_if_unused(heap, stream));
    bytes
}

/// Takes in what the streams have finished with, and ends the streams that waited for it.
/// `own` keeps the cache that has no fence yet: it can use it as it is.
pub(super) fn collect_all(heap: &mut Heap, own: Option<StreamId>) -> Outcome {
    close_unused(heap);
    let mut watched = heap.streams.table.watched();
    for &stream in &watched {
        heap.memory.blocks.forget_empty_caches(stream);
        if Some(stream) == own {
            fences::poll_recorded(heap, stream)?;
        } else {
            fences::collect(heap, stream)?;
        }
    }
    watched
        .retain(|&mut stream| !is_lingering(heap, stream) && !fences::has_unfinished(heap, stream));
    heap.streams.table.unwatch(&watched);
    fences::poll_foreign(heap, usize::MAX)
}

fn close_unused(heap: &mut Heap) {
    heap.streams.table.watched().into_iter().for_each(|stream| close_if_unused(heap, stream));
}

fn close_if_unused(heap: &mut Heap, stream: StreamId) {
    if is_lingering(heap, stream) {
        close_or_linger(heap, stream);
    }
}

pub(super) fn is_lingering(heap: &Heap, stream: StreamId) -> bool {
    heap.streams.table.key(stream).is_some() && heap.streams.table.users(stream) == 0
}

/// Closes a stream that has no users, or lets it linger: while it can get work that matters to us, or
/// its last fence can't be recorded.
#[cold]
fn close_or_linger(heap: &mut Heap, stream: StreamId) {
    heap.streams.table.watch(stream);
    let is_abandoned = heap.streams.table.is_abandoned(stream);
    if is_abandoned {
        end_dependants(heap, stream);
    }
    // Those may have found it in a capture, which then keeps it until its end.
    if heap.holds.is_user(stream)
        || heap.workspaces.has_any(stream)
        || heap.streams.table.users(stream) > 0
    {
        return;
    }
    // If the driver won't say what has passed, the fence below covers it all.
    let _ = fences::collect(heap, stream);
    if is_abandoned || !fences::has_unfinished(heap, stream) {
        let _ = fences::final_fence(heap, stream);
        if heap.streams.queue(stream).is_fenced() || !heap.streams.table.can_linger(stream) {
            heap.streams.close(stream);
            heap.memory.usage.reset_stream(stream);
        }
    }
}

fn end_dependants(heap: &mut Heap, stream: StreamId) {
    if heap.workspaces.has_any(stream) {
        free_workspaces(heap, |its, _| its == stream);
    }
    free::end_uses(heap, stream);
}

/// Gives their streams, and their bytes.
fn free_workspaces(
    heap: &mut Heap,
    is_chosen: impl Fn(StreamId, CublasHandle) -> bool,
) -> (Vec<StreamId>, usize) {
    let (workspaces, mut bytes) = (heap.workspaces.take(is_chosen), 0);
    for &(stream, id) in &workspaces {
        bytes += heap.blocks().requested(id);
        free::free_block(heap, id, stream, Vec::new());
    }
    heap.recorder().count_workspace(-(bytes as isize));
    (workspaces.into_iter().map(|(stream, _)| stream).collect(), bytes)
}
