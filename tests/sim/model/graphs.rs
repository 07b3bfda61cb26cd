//! Captures in the model.

use cuvmm::{Error, Graph};

use super::pools::Home;
use super::steps::{Inside, LANES, Script};
use super::{Live, Model, Origin};
use crate::rig::*;

pub struct Captured {
    pub graph: Graph,
    /// The sizes of the older blocks that it may keep: those that it reads, recorded ones, and
    /// workspaces.
    pub older: Vec<usize>,
    pub home: Home,
    lane: Lane,
}

/// A capture under way.
struct Open {
    origin: Lane,
    fork: Lane,
    outside: Lane,
    /// The addresses of the blocks that it has allocated and not freed.
    own: Vec<u64>,
    older: Vec<usize>,
    home: Home,
}

impl Model {
    pub fn capture(&mut self, Script { lane, sibling, pool, steps, is_broken }: Script) {
        let mut graphs = std::mem::take(&mut self.graphs);
        let sibling = sibling.filter(|_| !graphs.is_empty()).map(|which| which.get(&graphs));
        let named = pool.filter(|_| !self.pools.is_empty()).map(|which| which.get(&self.pools));
        let shared = sibling.map(|it| (it.graph.pool(), &it.home, &it.lane));
        let shared = shared.or(named.map(|it| (&it.pool, &it.home, &it.lane)));
        let origin = shared.map_or(&self.lanes[lane], |(.., lane)| lane).clone();
        let home = shared.map(|(_, home, _)| home.clone()).unwrap_or_default();
        let pool = shared.map(|(pool, ..)| pool.clone());
        let others = (1..=LANES).map(|step| &self.lanes[(lane + step) % LANES]);
        let mut others = others.filter(|other| other.queue != origin.queue).cloned();
        let [fork, outside] = [0; 2].map(|_| others.next().unwrap());
        let shared = self.live.iter().filter(|live| live.origin == Origin::Shared);
        let older =
            shared.map(|live| live.extent).chain(self.workspaces.iter().map(|it| it.extent));
        let older = older.map(|extent| extent.size).collect();
        let mut open = Open { origin, fork, outside, own: Vec::new(), older, home };

        let (allocator, stream) = (self.rig.clone(), open.origin.stream.clone());
        let work = || {
            open.fork.queue.wait_for(&open.origin.queue);
            for step in steps {
                self.perform_inside(&mut open, step);
                self.check();
            }
            // What a later graph of a pool leaves may be overwritten, so only the first leaves any.
            for address in open.own.clone() {
                if pool.is_some() || self.live[self.find(address)].lane.queue != open.origin.queue {
                    self.free_inside(&mut open, address);
                }
            }
            open.origin.queue.wait_for(&open.fork.queue);
            if is_broken {
                open.origin.queue.break_capture();
            }
            Ok::<_, Error>(())
        };
        let captured = match (sibling, &pool) {
            (Some(sibling), _) => sibling.graph.capture_in_same_pool(work),
            (None, Some(pool)) => pool.capture(&stream, work),
            (None, None) => allocator.capture(&stream, work),
        };
        assert!(
            matches!(captured, Err(Error::Asleep(_))) == open.home.is_asleep() || self.is_faulty
        );
        let launched = captured.and_then(|(graph, ())| try_launch(&graph).map(|()| graph));
        // It may keep a recorded block that is asleep.
        let is_excused = self.is_faulty || matches!(launched, Err(Error::Asleep(_)));
        assert!(launched.is_ok() != is_broken || launched.is_err() && is_excused);
        match launched {
            Ok(graph) => graphs.push(Captured {
                graph,
                older: open.older,
                home: open.home,
                lane: open.origin,
            }),
            Err(_) => open.own.into_iter().for_each(|address| {
                let never_written = self.remove(self.find(address));
                self.rig.free(never_written.block).unwrap();
            }),
        }
        self.graphs = graphs;
    }

    fn perform_inside(&mut self, open: &mut Open, step: Inside) {
        match step {
            Inside::Allocate { on_fork, bytes } => {
                let lane = if on_fork { &open.fork } else { &open.origin };
                open.own.extend(self.allocate_if_room(lane, bytes, Origin::Graph, &open.home));
            }
            Inside::Free { .. } if open.own.is_empty() => {}
            Inside::Free { block, is_shared } => {
                let address = *block.get(&open.own);
                let Live { block, lane, value, .. } = &self.live[self.find(address)];
                if is_shared {
                    let user =
                        if lane.queue == open.origin.queue { &open.fork } else { &open.origin };
                    self.rig.record_stream(block, &user.stream).unwrap();
                    user.queue.wait_for(&lane.queue);
                    user.queue.check(address, block.len(), *value);
                }
                self.free_inside(open, address);
            }
            Inside::Consume(which) => {
                let is_older =
                    |it: &&Live| it.origin != Origin::Graph && it.lane.queue == open.origin.queue;
                let candidates: Vec<_> = self.awake().filter(is_older).collect();
                if !candidates.is_empty() {
                    let extent = which.get(&candidates).extent;
                    open.older.push(extent.size);
                    self.free_inside(open, extent.address);
                }
            }
            Inside::AllocateOutside(bytes) => {
                self.allocate_if_room(&open.outside, bytes, Origin::Plain, &self.general.clone());
            }
            Inside::Trim => assert!(self.rig.trim().is_ok() || self.is_faulty),
        }
    }

    /// What a captured stream has cached can't be waited for, so any request may fail meanwhile.
    fn allocate_if_room(
        &mut self,
        lane: &Lane,
        bytes: usize,
        origin: Origin,
        home: &Home,
    ) -> Option<u64> {
        match self.request(bytes, 512, lane) {
            Ok(block) => Some(self.adopt(block, lane.clone(), origin, home.clone())),
            Err(Error::OutOfMemory(_)) => None,
            Err(error) => {
                assert!(self.is_faulty, "{error}");
                None
            }
        }
    }

    fn free_inside(&mut self, open: &mut Open, address: u64) {
        open.own.retain(|&own| own != address);
        let Live { block, lane, value, .. } = self.remove(self.find(address));
        lane.queue.check(address, block.len(), value);
        self.rig.free(block).unwrap();
    }

    fn find(&self, address: u64) -> usize {
        self.live.iter().position(|live| live.block.address() == address).unwrap()
    }
}
