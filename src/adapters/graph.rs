//! Capturing a stream into a graph that keeps its memory.

use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cudarc::driver::sys::{CUgraph, CUgraphExec};

use crate::allocator::{Allocator, Pool, Stream};
use crate::driver::{
    CaptureId, Device, Event, Executable, Outcome, RawGraph, RawStream, with_second_try,
};
use crate::error::{DriverError, Error, Result, code};
use crate::heap::{Heap, graphs};
use crate::types::GraphId;

/// A CUDA graph, with the [`Pool`] that its capture allocated from.
///
/// What it allocated from stays in place, and out of everyone else's reach, until the pool's last
/// graph has been dropped and the launches have run. Blocks that are live then become ordinary ones,
/// unless the pool ends asleep.
///
/// It is `Send` and not `Sync`. [`StreamAllocator::capture`](crate::StreamAllocator::capture) has an
/// example.
pub struct Graph {
    executable: Executable,
    pool: Pool,
    memory: GraphMemory,
    /// The driver lets only one thread at a time use a graph.
    _not_sync: PhantomData<Cell<()>>,
}

/// Gives back what a graph keeps, when it is dropped.
pub(super) struct GraphMemory {
    pub stream: Stream,
    /// `None` keeps it for good.
    pub graph: Option<GraphId>,
}

impl Drop for GraphMemory {
    fn drop(&mut self) {
        if let Some(graph) = self.graph
            && let Some(mut executor) = self.stream.allocator.executor_for_drop()
        {
            graphs::drop_graph(&mut executor, graph, self.stream.id);
            let _ = executor.flush();
        }
    }
}

impl Allocator {
    /// Captures what `work` queues on `stream`, and on the streams that it forks and joins.
    ///
    /// What is allocated on those streams meanwhile comes from a new pool of the graph's. Nothing
    /// runs yet, so such memory holds nothing meaningful before the first launch.
    ///
    /// This first waits for `stream`, so that the pool can have the memory that it has cached. The
    /// capture is in thread-local mode: other threads go on as usual. If `work` fails or panics, or
    /// the driver refuses the graph, the capture is ended and its memory comes back.
    pub fn capture<T, E: From<Error>>(
        &self,
        stream: &Stream,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        self.pool("graph").build()?.capture(stream, work)
    }
}

impl Pool {
    /// [`Allocator::capture`] into this pool, under its flags and its limit.
    ///
    /// The pool's graphs [share their memory](Graph::capture_in_same_pool), so no two may run at
    /// once. Its other blocks are apart from that memory.
    pub fn capture<T, E: From<Error>>(
        &self,
        stream: &Stream,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Graph, T), E> {
        let (mut memory, id) = begin(stream, self)?;
        let mut open = OpenCapture { memory: &mut memory, id: Some(id) };
        let value = work()?;
        let graph = open.end()?;
        drop(open);
        let executable =
            Executable::new(self.allocator().open_device(), graph).map_err(Error::from)?;
        Ok((Graph { executable, pool: self.clone(), memory, _not_sync: PhantomData }, value))
    }
}

impl Graph {
    /// Captures another graph, on the same stream and into the same pool.
    ///
    /// The pool then needs only as much for temporaries as its largest graph does. In return, what
    /// the new graph allocates may lie where an earlier one has its temporaries, so a launch of the
    /// earlier one overwrites it.
    pub fn capture_in_same_pool<T, E: From<Error>>(
        &self,
        work: impl FnOnce() -> Result<T, E>,
    ) -> Result<(Self, T), E> {
        self.pool.capture(&self.memory.stream, work)
    }

    /// The pool that it was captured into, to read its statistics or put it to sleep.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Queues the graph on the stream that it was captured on.
    ///
    /// # Safety
    ///
    /// The graph holds addresses, and the compiler sees none of them.
    ///
    /// - All that the captured work used must still exist, and be awake. Of its own allocator's
    ///   memory, the graph keeps and checks
    ///   its pool, cuBLAS workspaces, the [`Buffer`](crate::Buffer)s that were handed to
    ///   cudarc during the capture, and blocks that were freed or
    ///   [recorded](Allocator::record_stream) on a stream in it. It keeps no other memory, and no
    ///   modules or cuBLAS handles.
    /// - The launch is ordered only with its own stream. Work elsewhere that uses the same memory,
    ///   as another graph of its pool may, or a workspace of a stream that was forked into the
    ///   capture, must be ordered by the caller.
    /// - What it overwrites of [a later graph in its pool](Self::capture_in_same_pool) must not be
    ///   read before it has been written again.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&self) -> Result<()> {
        let stream = &self.memory.stream;
        stream.id_here(&stream.allocator)?;
        if stream.allocator.open_device().is_capturing(stream.key.raw)? {
            return Err(Error::Capture("a graph can't be launched on a stream that is in one"));
        }
        let is_awake =
            |heap: &Heap| self.memory.graph.map_or(Ok(()), |it| graphs::require_awake(heap, it));
        stream.allocator.check_sleepers(is_awake)?;
        Ok(self.executable.launch(stream.key.raw)?)
    }

    /// The graph's handle, which stays this value's to destroy.
    pub fn cu_graph(&self) -> CUgraph {
        self.executable.graph.0 as _
    }

    /// The executable's handle, which stays this value's to destroy. The memory is kept only for
    /// launches that the graph's own stream has waited for when the graph is dropped.
    pub fn cu_graph_exec(&self) -> CUgraphExec {
        self.executable.raw.0 as _
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("stream", &self.memory.stream).finish_non_exhaustive()
    }
}

fn begin(stream: &Stream, pool: &Pool) -> Result<(GraphMemory, CaptureId)> {
    let (allocator, raw) = (pool.allocator(), stream.key.raw);
    let (device, origin) = (allocator.open_device(), stream.id_here(allocator)?);
    stream.require_capturable()?;
    Event::record(device, raw)?.ok_or(Error::Capture("the stream is already in one"))?.wait()?;

    let _no_wait = allocator.between_device_waits();
    let mut executor = allocator.executor()?;
    let graph = graphs::open_capture(&mut executor, origin, pool.id())?;
    let begun = executor.unlocked(|_| begin_in_driver(device, raw));
    match begun {
        Ok(id) => graphs::identify_capture(&mut executor, graph, id),
        Err(_) => graphs::cancel_capture(&mut executor, graph),
    }
    drop(executor);
    let id = begun?;
    allocator.open_captures().fetch_add(1, Ordering::AcqRel);
    Ok((GraphMemory { stream: stream.clone(), graph: Some(graph) }, id))
}

fn begin_in_driver(device: &Arc<Device>, raw: RawStream) -> Outcome<CaptureId> {
    // Buffers count on its having no real work, and another thread may have just queued some.
    let late = Event::record(device, raw)?;
    device.begin_capture(raw)?;
    let broken = DriverError { call: "cuStreamBeginCapture", code: code::CAPTURE_INVALIDATED };
    let id = with_second_try(|| device.capture_id(raw)).and_then(|id| id.ok_or(broken));
    let id = id.and_then(|id| late.map_or(Ok(()), |late| late.wait()).map(|()| id));
    id.inspect_err(|_| end(device, raw).into_iter().for_each(|it| device.destroy_graph(it)))
}

/// A failed capture ends with an error too, so only one that is still open gets a second try.
fn end(device: &Device, raw: RawStream) -> Outcome<RawGraph> {
    let attempt = || device.end_capture(raw);
    attempt().or_else(|error| if is_left_open(device, raw, error) { attempt() } else { Err(error) })
}

fn is_left_open(device: &Device, raw: RawStream, error: DriverError) -> bool {
    !matches!(error.code, code::CAPTURE_INVALIDATED | code::CAPTURE_UNJOINED)
        && may_be_capturing(device, raw)
}

fn may_be_capturing(device: &Device, raw: RawStream) -> bool {
    with_second_try(|| device.is_capturing(raw)) != Ok(false)
}

/// Ends the capture when it is dropped, if nobody has.
struct OpenCapture<'a> {
    memory: &'a mut GraphMemory,
    id: Option<CaptureId>,
}

impl OpenCapture<'_> {
    fn end(&mut self) -> Result<RawGraph> {
        let taken_over = || Error::Capture("it was ended from inside, so its memory is kept");
        let (id, graph) = self.id.take().zip(self.memory.graph).ok_or_else(taken_over)?;
        let Stream { allocator, key, .. } = &self.memory.stream;
        let (device, raw) = (allocator.open_device(), key.raw);
        let mut executor = allocator.heap().executor();
        graphs::hold_reachable_blocks(&mut executor);
        let ended = executor.unlocked(|_| {
            let is_another = matches!(device.capture_id(raw), Ok(Some(other)) if other != id);
            (may_be_capturing(device, raw) && !is_another).then(|| end(device, raw))
        });
        graphs::close_capture(&mut executor, graph);
        drop(executor);
        allocator.open_captures().fetch_sub(1, Ordering::AcqRel);
        // Whoever else ends the capture has a graph over this memory, for who knows how long.
        if ended.is_none_or(|ended| ended.is_err_and(|error| is_left_open(device, raw, error))) {
            self.memory.graph = None;
        }
        Ok(ended.ok_or_else(taken_over)??)
    }
}

impl Drop for OpenCapture<'_> {
    fn drop(&mut self) {
        if let Ok(graph) = self.end() {
            self.memory.stream.allocator.open_device().destroy_graph(graph);
        }
    }
}
