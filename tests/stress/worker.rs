//! One thread's part. Every block is written when it is allocated, and checked when it is freed.

use std::cell::Cell;
use std::rc::Rc;
use std::{ptr, thread};

use cuvmm::{Allocator, Block, Contents, Error, Export, Graph, Pool, PoolBuilder, Remedy, Result};
use proptest::sample::Index;

use crate::card::{Card, Filled, Lane};
use crate::steps::{HANDLES, Inside, LANES, PoolStep, Script, Step, Terms};

/// With more, an allocation first frees one. Together the threads then stay near the limit.
const MOST_BLOCKS: usize = 24;

// What the callback may free for this thread's request.
thread_local!(static VICTIM: Cell<Option<Block>> = const { Cell::new(None) });

pub fn evict(allocator: &Allocator) -> Remedy {
    let freed = VICTIM.take().map(|block| allocator.free(block).unwrap());
    freed.map_or(Remedy::Fail, |()| Remedy::Retry)
}

struct Live<'a> {
    filled: Filled,
    lane: Rc<Lane<'a>>,
    pool: Option<Rc<Named>>,
}

struct Named {
    pool: Pool,
    has_lost_contents: Cell<bool>,
}

pub struct Worker<'a> {
    card: &'a Card,
    allocator: &'a Allocator,
    lanes: [Rc<Lane<'a>>; LANES],
    live: Vec<Live<'a>>,
    pools: Vec<Rc<Named>>,
    graphs: Vec<Graph>,
    /// With the seed of the block's pattern.
    exports: Vec<(Export, u64)>,
    /// Their addresses stand for cuBLAS handles.
    handles: Box<[u8; HANDLES]>,
    pub operations: usize,
}

impl<'a> Worker<'a> {
    pub fn new(card: &'a Card, allocator: &'a Allocator) -> Self {
        let (live, pools, graphs, exports, handles, operations) = Default::default();
        let lanes = [0; LANES].map(|_| Rc::new(card.lane(allocator)));
        Self { card, allocator, lanes, live, pools, graphs, exports, handles, operations }
    }

    pub fn perform(&mut self, step: Step) {
        match step {
            Step::Allocate { lane, bytes, align } => {
                return self.allocate(lane, bytes, align, None);
            }
            Step::AllocatePerThread { bytes, is_elsewhere } => {
                let (card, allocator) = (self.card, self.allocator);
                let cycle = || {
                    let lane = card.lane_on(allocator, card.context.per_thread_stream());
                    unless_refused(lane.fill(scaled(bytes)))
                        .into_iter()
                        .for_each(|it| lane.check_and_free(it));
                };
                if is_elsewhere { thread::scope(|scope| drop(scope.spawn(cycle))) } else { cycle() }
            }
            Step::Multiply { handle, lane } => self.multiply(handle, lane),
            Step::ReleaseWorkspaces { handle } => {
                self.allocator.release_cublas_workspaces(&raw mut self.handles[handle]);
            }
            Step::CopyBuffer { lane, bytes } => _ = unless_refused(self.copy_buffer(lane, bytes)),
            Step::Free(_)
            | Step::Recycle(_)
            | Step::Share { .. }
            | Step::SetCold(..)
            | Step::AllocateOrEvict { .. }
                if self.live.is_empty() =>
            {
                return;
            }
            Step::AllocateOrEvict { lane, bytes, victim } => {
                VICTIM.set(Some(self.check_and_remove(victim.index(self.live.len()))));
                self.allocate(lane, bytes, 512, None);
                evict(self.allocator);
            }
            Step::Free(which) | Step::Recycle(which) => {
                return self.free(which.index(self.live.len()));
            }
            // Streams run by themselves here, so this holds one back instead.
            Step::Advance { lane, kernels: 0 } => self.lanes[lane].stall(1),
            Step::Replace { lane } => self.lanes[lane] = Rc::new(self.card.lane(self.allocator)),
            Step::Trim { target } if self.is_rare_turn() => {
                self.allocator.trim_to(target).unwrap();
            }
            Step::Share { block, lane } => {
                let (live, user) = (block.get(&self.live), &self.lanes[lane]);
                self.allocator.record_stream(&live.filled.block, &user.stream).unwrap();
                user.queue.join(&live.lane.queue).unwrap();
                if live.is_awake() {
                    user.check(&live.filled);
                }
            }
            Step::SetCold(which, is_cold) => {
                self.allocator.set_cold(&which.get(&self.live).filled.block, is_cold).unwrap()
            }
            Step::Capture(script) => self.capture(script),
            Step::Launch(_) | Step::DropGraph(_) if self.graphs.is_empty() => return,
            Step::Launch(which) => launch(which.get(&self.graphs)),
            Step::DropGraph(which) => drop(self.graphs.swap_remove(which.index(self.graphs.len()))),
            Step::Pool(which, step) => return self.perform_on_pool(which, step),
            // Faults, a second device and the checks of statistics and observers need the simulated driver.
            _ => return,
        }
        self.operations += 1;
    }

    pub fn finish(mut self) {
        (0..self.live.len()).for_each(|_| self.free(0));
        (0..HANDLES).for_each(|handle| self.perform(Step::ReleaseWorkspaces { handle }));
    }

    /// Trims and sleeps take milliseconds, so most are skipped.
    fn is_rare_turn(&self) -> bool {
        self.operations.is_multiple_of(16)
    }

    fn allocate(&mut self, lane: usize, bytes: usize, align: usize, pool: Option<Rc<Named>>) {
        if self.live.len() == MOST_BLOCKS {
            self.free(bytes % MOST_BLOCKS);
        }
        let (lane, bytes) = (self.lanes[lane].clone(), scaled(bytes));
        self.operations += 1;
        let block = match &pool {
            Some(named) => named.pool.allocate_aligned(bytes, align, &lane.stream),
            None => self.allocator.allocate_aligned(bytes, align, &lane.stream),
        };
        let filled = unless_refused(block).map(|block| self.card.write(&lane.queue, block));
        self.live.extend(filled.map(|filled| Live { filled, lane, pool }));
    }

    fn free(&mut self, at: usize) {
        self.operations += 1;
        self.allocator.free(self.check_and_remove(at)).unwrap();
    }

    fn check_and_remove(&mut self, at: usize) -> Block {
        let live = self.live.swap_remove(at);
        if live.is_awake() {
            live.lane.check(&live.filled);
        }
        live.filled.block
    }

    fn multiply(&mut self, handle: usize, lane: usize) {
        let (handle, lane) = (ptr::from_mut(&mut self.handles[handle]), &self.lanes[lane]);
        if let Some(it) = unless_refused(self.allocator.cublas_workspace(handle, &lane.stream)) {
            let seed = self.card.write_at(&lane.queue, it.address, it.bytes);
            self.card.check_at(&lane.queue, it.address, it.bytes, seed);
        }
    }

    /// Nothing but the buffers orders the copy after the write, and the reuse after the copy.
    fn copy_buffer(&self, lane: usize, bytes: usize) -> Result<()> {
        let ([home, other], bytes) =
            ([lane, (lane + 1) % LANES].map(|at| &self.lanes[at].queue), scaled(bytes));
        // SAFETY: each is written before it is read.
        let [source, copy] =
            [home, other].map(|it| unsafe { self.allocator.on(it)?.alloc::<u8>(bytes) });
        let (source, mut copy) = (source?, copy?);
        let seed = self.card.write_at(home, source.address(), bytes);
        other.memcpy_dtod(&source, &mut copy).unwrap();
        drop(source);
        self.card.check_at(other, copy.address(), bytes, seed);
        Ok(())
    }

    /// Its blocks are all temporaries, so each launch writes and checks them again.
    fn capture(&mut self, Script { lane, sibling, steps, .. }: Script) {
        let lane = &self.lanes[lane];
        let work = || {
            let mut own = Vec::new();
            for step in steps {
                match step {
                    Inside::Allocate { bytes, .. } => {
                        own.extend(unless_refused(lane.fill(scaled(bytes))))
                    }
                    Inside::Free { block, .. } if !own.is_empty() => {
                        lane.check_and_free(own.swap_remove(block.index(own.len())));
                    }
                    Inside::Trim if self.is_rare_turn() => drop(self.allocator.trim()?),
                    _ => {}
                }
            }
            own.into_iter().for_each(|filled| lane.check_and_free(filled));
            Ok::<_, Error>(())
        };
        let (graph, ()) = self.allocator.capture(&lane.stream, work).unwrap();
        launch(&graph);
        if sibling.is_some() && self.graphs.len() < 2 {
            self.graphs.push(graph);
        }
    }

    fn perform_on_pool(&mut self, which: Index, step: PoolStep) {
        let named = (!self.pools.is_empty()).then(|| which.get(&self.pools).clone());
        match (step, named) {
            (PoolStep::Open(terms), _) if self.pools.len() < 2 => self.open(terms),
            (PoolStep::Close, Some(_)) => {
                drop(self.pools.swap_remove(which.index(self.pools.len())))
            }
            (PoolStep::Allocate { lane, bytes }, named) => {
                return self.allocate(lane, bytes, 512, named);
            }
            (PoolStep::Trim, Some(named)) if self.is_rare_turn() => {
                named.pool.trim().unwrap();
            }
            (PoolStep::Sleep(contents), Some(named)) if self.is_rare_turn() => {
                let was_awake = !named.pool.is_asleep();
                // SAFETY: no other thread uses the pool, and lost contents are written again.
                if unless_refused(unsafe { named.pool.sleep(contents) }).is_some() && was_awake {
                    named.has_lost_contents.set(contents == Contents::Discard);
                }
            }
            (PoolStep::Wake, Some(named)) if named.pool.is_asleep() => self.wake(&named),
            (PoolStep::ReleaseHostMemory, Some(named)) if self.is_rare_turn() => {
                unless_refused(named.pool.release_host_memory());
            }
            (PoolStep::Export, _) if self.exports.len() < 2 => {
                let export = |live: &Live| {
                    live.lane.queue.synchronize().unwrap();
                    Some((
                        unless_refused(self.allocator.export(&live.filled.block))?,
                        live.filled.seed,
                    ))
                };
                let exported = self.live.iter().find(|live| live.pool.is_some()).and_then(export);
                self.exports.extend(exported);
            }
            (PoolStep::Import, _) if !self.exports.is_empty() => self.import(which),
            (PoolStep::EndExport, _) if !self.exports.is_empty() => drop(self.exports.pop()),
            _ => return,
        }
        self.operations += 1;
    }

    fn open(&mut self, Terms { is_exportable, rdma, is_kept, limit }: Terms) {
        let builder = self.allocator.pool("a").exportable(is_exportable).keep_in_place(is_kept);
        let builder = limit.into_iter().fold(builder, PoolBuilder::limit);
        let pool = rdma.into_iter().fold(builder, PoolBuilder::rdma).build().unwrap();
        self.pools.push(Rc::new(Named { pool, has_lost_contents: Cell::new(false) }));
    }

    fn wake(&mut self, named: &Rc<Named>) {
        if unless_refused(named.pool.wake()).is_some() && named.has_lost_contents.take() {
            let is_its =
                |live: &mut Live| live.pool.as_ref().is_some_and(|it| Rc::ptr_eq(it, named));
            for live in self.live.extract_if(.., is_its).collect::<Vec<_>>() {
                let filled = self.card.write(&live.lane.queue, live.filled.block);
                self.live.push(Live { filled, ..live });
            }
        }
    }

    /// The block may have been freed long ago, and must still have its pattern.
    fn import(&self, which: Index) {
        let ((export, seed), lane) = (which.get(&self.exports), which.get(&self.lanes));
        let import =
            self.allocator.import(export.description(), &export.descriptors(), &lane.stream);
        let import = import.unwrap();
        self.card.check_at(&lane.queue, import.address(), import.len(), *seed);
        drop(import);
        // The export may end next, and nothing else orders an importer's work.
        lane.queue.synchronize().unwrap();
    }
}

impl Live<'_> {
    fn is_awake(&self) -> bool {
        self.pool.as_ref().is_none_or(|named| !named.pool.is_asleep())
    }
}

/// The driver charges by the chunk.
fn scaled(bytes: usize) -> usize {
    (bytes / 4).max(8)
}

fn launch(graph: &Graph) {
    // SAFETY: the graph uses only its own pool, and the card's counter.
    unless_refused(unsafe { graph.launch() });
}

/// `None` for what a right program may be told under these conditions.
fn unless_refused<T>(outcome: Result<T>) -> Option<T> {
    use Error::{Asleep, Capture, NotExportable, OutOfMemory, Pool};
    match outcome {
        Err(OutOfMemory(_) | Asleep(_) | Capture(_) | Pool { .. } | NotExportable(_)) => None,
        other => Some(other.unwrap()),
    }
}
