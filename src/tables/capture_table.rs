//! The open captures, and the blocks that each graph holds.

use std::collections::{HashMap, HashSet};

use crate::driver::CaptureId;
use crate::error::{Error, Result};
use crate::streams::ThreadKey;
use crate::types::{BlockId, GraphId, PoolId, StreamId};

/// What a graph keeps, from the start of its capture.
pub(crate) struct GraphHolds {
    pub pool: PoolId,
    pub blocks: HashSet<BlockId>,
}

pub(crate) struct Capture {
    pub graph: GraphId,
    /// `None` until the driver has been seen to begin it.
    pub id: Option<CaptureId>,
    /// The captures of the bodies of its conditional nodes.
    nested: Vec<CaptureId>,
    pub pool: PoolId,
    pub thread: ThreadKey,
    /// The streams that are known to be in it, first the one that it began on.
    pub members: Vec<StreamId>,
    /// The blocks that it has allocated and not freed, which no real work has used yet.
    pub fresh: HashSet<BlockId>,
    /// The stream whose cache was made idle for it, and gets that back at its end.
    pub lender: Option<StreamId>,
}

/// Each open capture has a graph and a pool of its own. A graph holds a block at most once.
#[derive(Default)]
pub(crate) struct CaptureTable {
    open: Vec<Capture>,
    graphs: HashMap<GraphId, GraphHolds>,
    last_graph: u64,
}

impl CaptureTable {
    #[inline]
    pub fn open(&self) -> &[Capture] {
        &self.open
    }

    pub fn find(&self, is_chosen: impl Fn(&Capture) -> bool) -> Option<&Capture> {
        self.open.iter().find(|it| is_chosen(it))
    }

    pub fn with_id(&self, id: CaptureId) -> Option<&Capture> {
        self.find(|it| it.id == Some(id) || it.nested.contains(&id))
    }

    pub fn of_stream(&self, stream: StreamId) -> Option<&Capture> {
        self.find(|it| it.members.contains(&stream))
    }

    pub fn is_open_in(&self, pool: PoolId) -> bool {
        self.open.iter().any(|it| it.pool == pool)
    }

    pub fn graph(&self, graph: GraphId) -> Option<&GraphHolds> {
        self.graphs.get(&graph)
    }

    pub fn require_vacancy(&self, origin: StreamId, pool: PoolId) -> Result<()> {
        if self.of_stream(origin).is_some() {
            Err(Error::Capture("the stream is already in one"))
        } else if self.is_open_in(pool) {
            Err(Error::Capture("the pool is already in one"))
        } else {
            Ok(())
        }
    }

    pub fn begin(
        &mut self,
        origin: StreamId,
        pool: PoolId,
        lender: Option<StreamId>,
    ) -> Result<GraphId> {
        self.require_vacancy(origin, pool)?;
        self.last_graph += 1;
        let (graph, thread) = (GraphId(self.last_graph), ThreadKey::current());
        self.graphs.insert(graph, GraphHolds { pool, blocks: HashSet::new() });
        let (members, fresh) = (vec![origin], HashSet::new());
        self.open.push(Capture {
            lender,
            graph,
            id: None,
            nested: Vec::new(),
            pool,
            thread,
            members,
            fresh,
        });
        Ok(graph)
    }

    /// The graph stays.
    pub fn end(&mut self, graph: GraphId) -> Option<Capture> {
        self.open.extract_if(.., |it| it.graph == graph).next()
    }

    pub fn set_id(&mut self, graph: GraphId, id: Option<CaptureId>) {
        self.open_mut(graph).into_iter().for_each(|capture| capture.id = id);
    }

    pub fn nest(&mut self, graph: GraphId, id: CaptureId) {
        self.open_mut(graph).into_iter().for_each(|capture| capture.nested.push(id));
    }

    /// Says whether the stream is new to the capture.
    pub fn join(&mut self, graph: GraphId, stream: StreamId) -> bool {
        let capture = self.open_mut(graph).filter(|it| !it.members.contains(&stream));
        capture.map(|it| it.members.push(stream)).is_some()
    }

    pub fn add_fresh(&mut self, pool: PoolId, block: BlockId) {
        let capture = self.open.iter_mut().find(|it| it.pool == pool);
        capture.map(|it| it.fresh.insert(block));
    }

    /// Says whether an open capture had allocated it.
    pub fn remove_fresh(&mut self, block: BlockId) -> bool {
        self.open.iter_mut().any(|capture| capture.fresh.remove(&block))
    }

    /// Says whether that is a new hold.
    pub fn hold(&mut self, graph: GraphId, block: BlockId) -> bool {
        self.graphs.get_mut(&graph).is_some_and(|it| it.blocks.insert(block))
    }

    /// Ends the graph's holds on the chosen blocks, and gives those.
    pub fn release(&mut self, graph: GraphId, is_chosen: impl Fn(BlockId) -> bool) -> Vec<BlockId> {
        let holds = self.graphs.get_mut(&graph).into_iter();
        holds.flat_map(|it| it.blocks.extract_if(|&block| is_chosen(block))).collect()
    }

    /// Its capture has ended.
    pub fn remove_graph(&mut self, graph: GraphId) -> Option<GraphHolds> {
        self.graphs.remove(&graph)
    }

    pub fn graphs(&self) -> impl Iterator<Item = &GraphHolds> {
        self.graphs.values()
    }

    pub fn graphs_with(&self, block: BlockId) -> impl Iterator<Item = GraphId> {
        self.graphs
            .iter()
            .filter(move |(_, it)| it.blocks.contains(&block))
            .map(|(&graph, _)| graph)
    }

    fn open_mut(&mut self, graph: GraphId) -> Option<&mut Capture> {
        self.open.iter_mut().find(|it| it.graph == graph)
    }
}
