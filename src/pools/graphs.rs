//! Captures, and what their graphs keep from the rest of the program.
//!
//! What is allocated in a capture comes from the part of a private pool whose chunks neither move
//! nor go. Any other block that the capture uses is held for the graph.

use std::collections::{HashMap, HashSet};

use super::fences::Cargo;
use super::labels::{PoolId, PoolNumber};
use super::{Pools, Progress, Request};
use crate::driver::{CaptureId, Outcome};
use crate::error::{Error, Result};
use crate::interval_map::IntervalId;
use crate::streams::{StreamId, StreamKey, ThreadKey};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GraphId(u64);

/// What a graph keeps, from the start of its capture.
struct Lease {
    pool: PoolId,
    held: HashSet<IntervalId>,
}

struct Capture {
    graph: GraphId,
    /// `None` for one that was announced, until the driver has been seen to begin it.
    id: Option<CaptureId>,
    pool: PoolId,
    thread: ThreadKey,
    /// The streams that we know to be in it, first the one that it began on. It is a user of each.
    members: Vec<StreamId>,
    /// The blocks that it has allocated and not freed, which no real work has used yet.
    fresh: HashSet<IntervalId>,
}

#[derive(Default)]
pub(super) struct Graphs {
    leases: HashMap<GraphId, Lease>,
    captures: Vec<Capture>,
    last_id: u64,
}

impl Graphs {
    pub fn has_member(&self, stream: StreamId) -> bool {
        self.captures.iter().any(|capture| capture.members.contains(&stream))
    }

    fn index_of(&self, id: CaptureId) -> Option<usize> {
        self.captures.iter().position(|capture| capture.id == Some(id))
    }

    fn of_this_thread(&self) -> Vec<usize> {
        let is_ours = |&index: &usize| self.captures[index].thread == ThreadKey::current();
        (0..self.captures.len()).filter(is_ours).collect()
    }
}

#[cfg(feature = "sim")]
impl Graphs {
    pub fn is_capturing_into(&self, pool: PoolId, stream: StreamId) -> bool {
        self.captures.iter().any(|it| it.pool == pool && it.members.contains(&stream))
    }

    pub fn held_blocks(&self) -> impl Iterator<Item = &IntervalId> {
        self.leases.values().flat_map(|lease| &lease.held)
    }

    pub fn count_in(&self, pool: PoolId) -> usize {
        self.leases.values().filter(|lease| lease.pool == pool).count()
    }
}

impl Pools {
    /// Opens a capture that `begin` starts on `origin`.
    /// If it gives no id, the capture is the next that someone else starts there.
    pub fn open_capture<Id: Copy + Into<Option<CaptureId>>>(
        &mut self,
        origin: StreamId,
        number: PoolNumber,
        begin: impl FnOnce() -> Outcome<Id>,
    ) -> Result<(GraphId, Id)> {
        if self.graphs.has_member(origin) {
            return Err(Error::Capture("the stream is already in one"));
        }
        let pool = PoolId::captured(number);
        if self.graphs.captures.iter().any(|capture| capture.pool == pool) {
            return Err(Error::Capture("the pool is already in one"));
        }
        self.require_awake(number)?;
        // No fence can be recorded on a stream in the capture, so this is the last chance for one.
        self.collect_all(None)?;
        self.streams.ids().for_each(|stream| self.fence_frees(stream));
        let id = begin()?;

        let graphs = &mut self.graphs;
        graphs.last_id += 1;
        let (graph, thread) = (GraphId(graphs.last_id), ThreadKey::current());
        self.private[number].graphs += 1;
        graphs.leases.insert(graph, Lease { pool, held: HashSet::new() });
        let (members, fresh) = Default::default();
        graphs.captures.push(Capture { graph, id: id.into(), pool, thread, members, fresh });
        self.streams.is_capture_open = true;
        self.enrol(self.graphs.captures.len() - 1, origin);
        Ok((graph, id))
    }

    /// Closes a capture, which `end` ends.
    pub fn close_capture<T>(&mut self, graph: GraphId, end: impl FnOnce() -> T) -> T {
        // Nobody says when a workspace or a recorded block is used, so the stream's being here must
        // do.
        let mut in_reach = self.workspaces.blocks();
        for (&id, ties) in &self.ties {
            in_reach.extend(ties.streams.iter().map(|&user| (user, id)));
        }
        for (stream, id) in in_reach {
            self.hold_if_captured(id, stream);
        }
        let ending = end();
        let index = self.graphs.captures.iter().position(|capture| capture.graph == graph);
        let capture = index.map(|index| self.graphs.captures.remove(index));
        self.streams.is_capture_open = !self.graphs.captures.is_empty();
        let Some(Capture { pool, members, fresh, .. }) = capture else { return ending };
        let outputs = fresh.into_iter().map(|block| self.blocks.map().span(block));
        let chunks = outputs.flat_map(|span| self.backing.units_under(span));
        self.private[pool.number()].outputs.extend(chunks);

        // The pool's graphs run one at a time, so the next may use all that this one has freed.
        let is_own = |&block: &IntervalId| self.blocks.map().value(block).pool.id() == pool;
        let lease = self.graphs.leases.get_mut(&graph).into_iter();
        let own: Vec<_> = lease.flat_map(|lease| lease.held.extract_if(is_own)).collect();
        own.into_iter().for_each(|block| self.release_hold(block));
        for stream in members {
            pool.both().into_iter().for_each(|pool| self.make_idle_in(pool, stream, None));
            self.leave_stream(stream);
        }
        ending
    }

    /// Notes that the stream is in the capture `id`, which must be one that was opened here.
    pub fn join_capture(&mut self, stream: StreamId, id: CaptureId) -> Result<usize> {
        let index = self.find_capture(id)?.ok_or_else(Error::unknown_capture)?;
        self.enrol(index, stream);
        Ok(index)
    }

    /// Whether the stream began an open capture, and so has no real work.
    pub fn is_origin(&self, key: StreamKey) -> bool {
        let stream = self.streams.find(key);
        self.graphs.captures.iter().any(|capture| capture.members.first() == stream.as_ref())
    }

    pub fn is_thread_capturing(&self) -> bool {
        !self.graphs.of_this_thread().is_empty()
    }

    /// Whether the stream is in a capture that this thread began, or neither has to do with any.
    pub fn is_in_step_with_thread(&mut self, stream: StreamId) -> Outcome<bool> {
        let of_stream = self.capture_of(stream)?;
        let of_thread = self.graphs.of_this_thread();
        Ok(of_stream.map_or(of_thread.is_empty(), |own| of_thread.contains(&own)))
    }

    /// Serves a request whose stream is in the capture `id`, which must be into any pool `wanted`.
    pub fn allocate_captured(
        &mut self,
        request: Request,
        id: CaptureId,
        wanted: Option<PoolNumber>,
    ) -> Result<Progress> {
        let index = self.join_capture(request.stream, id)?;
        let request = Request { pools: self.graphs.captures[index].pool, ..request };
        if wanted.is_some_and(|wanted| wanted != request.pools.number()) {
            return Err(Error::Capture("the stream is being captured into another pool"));
        }
        let progress = self.allocate_somehow(request)?;
        if let Progress::Done(grant) = progress {
            self.graphs.captures[index].fresh.insert(grant.id);
        }
        Ok(progress)
    }

    /// Holds a block for the graph of the capture `id`, where a stream other than its own uses it.
    pub fn lend_to_capture(&mut self, block: IntervalId, id: CaptureId) {
        if let Some(index) = self.graphs.index_of(id) {
            self.hold_in_any_pool(block, index);
        }
    }

    /// Holds a block for the graphs that this thread is capturing. Says whether there are any.
    pub fn hold_for_this_thread(&mut self, block: IntervalId) -> bool {
        let indexes = self.graphs.of_this_thread();
        indexes.iter().for_each(|&index| self.hold(block, index));
        !indexes.is_empty()
    }

    /// Makes `heir`, of the same pool, keep all that `graph` does.
    pub fn merge_graph(&mut self, graph: GraphId, heir: GraphId) {
        let held = self.graphs.leases.get_mut(&graph).map(|lease| std::mem::take(&mut lease.held));
        for block in held.into_iter().flatten() {
            if !self.graphs.leases.get_mut(&heir).is_some_and(|lease| lease.held.insert(block)) {
                self.release_hold(block);
            }
        }
        self.forget_graph(graph);
    }

    /// The graph will not be launched again. Its launches were on `stream`.
    pub fn drop_graph(&mut self, graph: GraphId, stream: StreamId) {
        self.fence_now(stream, Cargo::Graph(graph));
        // What the driver won't say now, the slow path asks again.
        let _ = self.pass_recorded_fences(stream);
    }

    /// If the stream is in a capture, holds the block for its graph, and gives the capture.
    pub fn hold_if_captured(&mut self, block: IntervalId, stream: StreamId) -> Option<usize> {
        let Ok(capture) = self.capture_of(stream) else {
            (0..self.graphs.captures.len()).for_each(|index| self.hold(block, index));
            return None;
        };
        capture.inspect(|&index| self.hold(block, index))
    }

    /// Like [`Self::hold_if_captured`], at a free. Says whether the block's stream may reuse it in
    /// the capture: it is of that pool, and no real work on the stream can still use it.
    pub(super) fn free_in_capture(&mut self, block: IntervalId, owner: StreamId) -> bool {
        let (index, pool) =
            (self.hold_if_captured(block, owner), self.blocks.map().value(block).pool);
        let was_fresh = self.graphs.captures.iter_mut().any(|capture| capture.fresh.remove(&block));
        let capture = index.map(|index| &self.graphs.captures[index]);
        capture.is_some_and(|it| it.pool == pool.id() && (was_fresh || it.members[0] == owner))
    }

    /// The graph's launches have run.
    pub(super) fn forget_graph(&mut self, graph: GraphId) {
        let Some(Lease { pool, held }) = self.graphs.leases.remove(&graph) else { return };
        held.into_iter().for_each(|block| self.release_hold(block));
        self.leave_pool(pool.number());
    }

    /// A launch uses the graph's pool, and the blocks that are held for it.
    pub fn require_graph_awake(&self, graph: GraphId) -> Result<()> {
        let lease = self.graphs.leases.get(&graph).filter(|_| self.private.sleepers > 0);
        let Some(Lease { pool, held }) = lease else { return Ok(()) };
        self.require_awake(pool.number())?;
        held.iter().try_for_each(|&block| self.require_block_awake(block))
    }

    /// A block of the graph's own pool needs no hold: the pool outlives the graph.
    fn hold(&mut self, block: IntervalId, capture: usize) {
        if self.blocks.map().value(block).pool.id() != self.graphs.captures[capture].pool {
            self.hold_in_any_pool(block, capture);
        }
    }

    fn hold_in_any_pool(&mut self, block: IntervalId, capture: usize) {
        let lease = self.graphs.leases.get_mut(&self.graphs.captures[capture].graph);
        if lease.is_some_and(|lease| lease.held.insert(block)) {
            self.tie(block).holds += 1;
        }
    }

    /// A stream joins a capture by waiting for one of its events, which only the driver sees.
    fn capture_of(&mut self, stream: StreamId) -> Outcome<Option<usize>> {
        let captures = &self.graphs.captures;
        let known = captures.iter().position(|capture| capture.members.contains(&stream));
        let key = self.streams.key(stream).filter(|key| key.is_here());
        let Some(key) = key.filter(|_| known.is_none() && !captures.is_empty()) else {
            return Ok(known);
        };
        let id = self.backing.device.capture_id(key.raw)?;
        let index = id.map_or(Ok(None), |id| self.find_capture(id))?;
        index.inspect(|&index| self.enrol(index, stream));
        Ok(index)
    }

    fn find_capture(&mut self, id: CaptureId) -> Outcome<Option<usize>> {
        for capture in self.graphs.captures.iter_mut().filter(|capture| capture.id.is_none()) {
            if let Some(origin) = self.streams.key(capture.members[0]).filter(|key| key.is_here()) {
                capture.id = self.backing.device.capture_id(origin.raw)?;
            }
        }
        Ok(self.graphs.index_of(id))
    }

    fn enrol(&mut self, capture: usize, stream: StreamId) {
        let Capture { pool, members, .. } = &mut self.graphs.captures[capture];
        if !members.contains(&stream) {
            members.push(stream);
            self.streams.add_user(stream);
            self.blocks.add_stream(*pool, stream);
        }
    }
}
