//! Random programs that are right under PyTorch's allocator, and record next to nothing. They use
//! handles, addresses and scopes, as the C interface does.
//!
//! Such a program orders a block's stream after the block's other users only just before it writes
//! to something newly allocated there. The simulated driver reports any race, early unmap, or use of
//! a stream that has been destroyed.

use std::sync::Arc;

use cuvmm::host::{Captures, Extent, Scope};
use cuvmm::sim::SimStream;
use cuvmm::{Allocator, Backend, Error, Pool};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::HostRig;
use super::scopes::{RUNNING_TASK, TASKS};
use crate::model::config;
use crate::rig::*;

const LANES: usize = 3;
/// The last is of the other device.
const POOLS: [&str; 3] = ["a", "b", "far"];
const TASK_COUNT: usize = 2;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        lane: usize,
        bytes: usize,
    },
    Read {
        block: Index,
        lane: usize,
        is_recorded: bool,
    },
    /// A stream of the other device reads the block, and is recorded for it.
    ReadFromPeer(Index),
    Free(Index),
    Advance {
        lane: usize,
        kernels: usize,
    },
    AdvancePeer,
    Forget {
        lane: usize,
    },
    Trim,
    /// The first pool sleeps and wakes.
    Sleep,
    /// With no pool it is for the general ones.
    BeginScope {
        pool: Option<usize>,
        is_of_task: bool,
    },
    EndScope(Index),
    SwitchTask(usize),
    /// `inside` happens on the other streams meanwhile.
    Capture {
        lane: usize,
        bytes: usize,
        inside: Vec<Step>,
    },
    /// The other device begins a capture, or ends it.
    TogglePeerCapture,
    /// Launches the graph and ends it at once. With no lane, that is on an unknown stream.
    DropGraph {
        which: Index,
        lane: Option<usize>,
    },
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![1..2 * MIB, 1..60 * MIB]
}

fn plain_steps() -> impl Strategy<Value = Step> {
    let pools = prop::option::weighted(0.8, 0..POOLS.len());
    let others = [Step::Trim, Step::Sleep, Step::AdvancePeer, Step::TogglePeerCapture];
    prop_oneof![
        10 => (0..LANES, sizes()).prop_map(|(lane, bytes)| Step::Allocate { lane, bytes }),
        8 => (any::<Index>(), 0..LANES, prop::bool::weighted(0.2))
            .prop_map(|(block, lane, is_recorded)| Step::Read { block, lane, is_recorded }),
        3 => any::<Index>().prop_map(Step::ReadFromPeer),
        9 => any::<Index>().prop_map(Step::Free),
        8 => (0..LANES, 0..20usize).prop_map(|(lane, kernels)| Step::Advance { lane, kernels }),
        1 => (0..LANES).prop_map(|lane| Step::Forget { lane }),
        4 => select(others.to_vec()),
        2 => (pools, any::<bool>())
            .prop_map(|(pool, is_of_task)| Step::BeginScope { pool, is_of_task }),
        2 => any::<Index>().prop_map(Step::EndScope),
        2 => (0..TASK_COUNT).prop_map(Step::SwitchTask),
        1 => (any::<Index>(), prop::option::of(0..LANES))
            .prop_map(|(which, lane)| Step::DropGraph { which, lane }),
    ]
}

fn steps() -> impl Strategy<Value = Step> {
    let captures = (0..LANES, sizes(), prop::collection::vec(plain_steps(), 0..8))
        .prop_map(|(lane, bytes, inside)| Step::Capture { lane, bytes, inside });
    prop_oneof![30 => plain_steps(), 1 => captures]
}

struct Live {
    address: u64,
    bytes: usize,
    /// The place and serial number of its lane, which may have been replaced.
    home: (usize, usize),
    /// A stream that has waited for the write and nothing else, like the next for each read.
    written: SimStream,
    unrecorded_reads: Vec<SimStream>,
}

struct Chosen {
    scope: Scope,
    pool: Option<usize>,
    task: Option<usize>,
}

struct Program {
    live: Vec<Live>,
    /// Each with the address and size of its temporary.
    graphs: Vec<(Captures, u64, usize)>,
    lanes: [Lane; LANES],
    serials: [usize; LANES],
    /// The reads of each lane's freed blocks that it has not waited for.
    debts: [Vec<SimStream>; LANES],
    captured: Option<usize>,
    peer: Lane,
    peer_capture: Option<Captures>,
    /// Oldest first.
    scopes: Vec<Chosen>,
    task: usize,
    pools: [Arc<Pool>; POOLS.len()],
    rig: HostRig,
}

impl Program {
    fn new(rig: HostRig) -> Self {
        let (live, graphs, serials, debts, captured, peer_capture, scopes, task) =
            Default::default();
        let (lanes, peer) = ([0; LANES].map(|_| rig.lane()), rig.lane_on(rig.far()));
        rig.allow_peer(1).unwrap();
        let pools = POOLS.map(|name| {
            let owner = if name == "far" { rig.far() } else { rig.host() };
            Arc::new(owner.pool(name).build().unwrap())
        });
        Self {
            live,
            graphs,
            lanes,
            serials,
            debts,
            captured,
            peer,
            peer_capture,
            scopes,
            task,
            pools,
            rig,
        }
    }

    fn perform(&mut self, step: Step) {
        let rig = &self.rig;
        match step {
            Step::Allocate { lane, .. }
            | Step::Read { lane, .. }
            | Step::Forget { lane }
            | Step::DropGraph { lane: Some(lane), .. }
                if self.captured == Some(lane) => {}
            Step::Read { .. } | Step::ReadFromPeer(_) | Step::Free(_) if self.live.is_empty() => {}
            Step::ReadFromPeer(_) if self.peer_capture.is_some() => {}
            Step::DropGraph { .. } if self.graphs.is_empty() => {}
            Step::EndScope(_) if self.scopes.is_empty() => {}
            Step::Allocate { lane, bytes } => self.allocate(lane, bytes),
            Step::Read { block, lane, is_recorded } => {
                let (live, user) = (block.get_mut(&mut self.live), &self.lanes[lane]);
                read(rig, live, user, is_recorded);
            }
            Step::ReadFromPeer(block) => read(rig, block.get_mut(&mut self.live), &self.peer, true),
            Step::Free(which) => {
                let Live { address, home: (at, serial), unrecorded_reads, .. } =
                    self.live.swap_remove(which.index(self.live.len()));
                if self.serials[at] == serial {
                    self.debts[at].extend(unrecorded_reads);
                }
                assert!(rig.free_at(address));
            }
            Step::Advance { lane, kernels } => self.lanes[lane].queue.advance(kernels),
            Step::AdvancePeer => self.peer.queue.advance(3),
            Step::Forget { lane } => {
                rig.forget(&self.lanes[lane]).unwrap();
                self.lanes[lane] = rig.lane();
                self.serials[lane] += 1;
                self.debts[lane].clear();
            }
            Step::Trim => drop(rig.host().trim_to(0).unwrap()),
            Step::Sleep => {
                let has_memory = self.pools[0].stats().reserved_bytes.current > 0;
                let is_capturing =
                    self.captured.is_some() || has_memory && self.peer_capture.is_some();
                let is_possible = rig.backend() == Backend::Vmm && !is_capturing;
                assert_eq!(rig.sleep(&self.pools[0]).is_ok(), is_possible);
                self.pools[0].wake().unwrap();
            }
            Step::BeginScope { pool, is_of_task } => {
                let extent = if is_of_task { TASKS } else { Extent::Thread };
                let scope = Scope::of_pool(pool.map(|at| &self.pools[at]), extent).unwrap();
                self.scopes.push(Chosen { scope, pool, task: is_of_task.then_some(self.task) });
            }
            Step::EndScope(which) => drop(self.scopes.remove(which.index(self.scopes.len()))),
            Step::SwitchTask(task) => self.task = task,
            Step::Capture { lane, bytes, inside } => self.capture(lane, bytes, inside),
            Step::TogglePeerCapture => self.toggle_peer_capture(),
            Step::DropGraph { which, lane } => {
                let (graphs, address, bytes) =
                    self.graphs.swap_remove(which.index(self.graphs.len()));
                let unknown = || rig.sim.stream(0).unwrap();
                lane.map_or_else(unknown, |at| self.lanes[at].queue.clone())
                    .write(address, bytes, 0);
                rig.devices.end_graphs(rig.host(), graphs, lane.is_none());
            }
        }
        let own = self.scopes.iter().filter(|it| it.task == Some(self.task));
        RUNNING_TASK.set(own.map(|it| it.scope.id()).collect());
        self.rig.assert_sound();
    }

    fn allocate(&mut self, at: usize, bytes: usize) {
        let (rig, queue) = (&self.rig, &self.lanes[at].queue);
        let Some(address) = unless_full(rig.allocate_on(bytes, queue.handle())) else { return };
        let applies = |it: &&Chosen| {
            it.task.is_none_or(|task| task == self.task)
                && it.pool.is_none_or(|at| POOLS[at] != "far")
        };
        let chosen = self.scopes.iter().rfind(applies).and_then(|it| it.pool);
        assert_eq!(self.pool_at(address).as_deref(), chosen.map(|at| POOLS[at]));

        self.debts[at].drain(..).for_each(|read| queue.wait_for(&read));
        queue.write(address, bytes, address);
        let (home, written) = ((at, self.serials[at]), event_on(rig, queue));
        self.live.push(Live { address, bytes, home, written, unrecorded_reads: Vec::new() });
    }

    fn capture(&mut self, at: usize, bytes: usize, inside: Vec<Step>) {
        let (lane, mut graphs) = (self.lanes[at].clone(), self.rig.captures());
        graphs.begin(&lane.stream).unwrap();
        lane.queue.begin_capture();
        self.captured = Some(at);
        let temporary = unless_full(self.rig.allocate_on(bytes, lane.queue.handle()));
        if let Some(address) = temporary {
            assert_eq!(self.pool_at(address).as_deref(), Some("graph"));
            lane.queue.write(address, bytes, 0);
            assert!(self.rig.free_at(address));
        }
        inside.into_iter().for_each(|step| self.perform(step));
        self.captured = None;
        assert!(lane.queue.end_capture());
        self.rig.devices.end_capture(&mut graphs).unwrap();
        self.graphs.extend(temporary.map(|address| (graphs, address, bytes)));
    }

    fn toggle_peer_capture(&mut self) {
        if let Some(mut graphs) = self.peer_capture.take() {
            assert!(self.peer.queue.end_capture());
            self.rig.devices.end_capture(&mut graphs).unwrap();
            let requested: usize = self.live.iter().map(|it| it.bytes).sum();
            assert_eq!(self.rig.stats().breakdown.requested, requested, "a free is still deferred");
        } else {
            let graphs = Captures::new(Pool::clone(&self.pools[2]));
            self.peer_capture.insert(graphs).begin(&self.peer.stream).unwrap();
            self.peer.queue.begin_capture();
        }
    }

    fn pool_at(&self, address: u64) -> Option<String> {
        self.rig.snapshot().segments.into_iter().rfind(|it| it.address <= address)?.pool_name
    }
}

fn read(rig: &HostRig, live: &mut Live, user: &Lane, is_recorded: bool) {
    user.queue.wait_for(&live.written);
    user.queue.check(live.address, live.bytes, live.address);
    if is_recorded {
        assert!(rig.host().record_stream_at(live.address, &user.stream));
    } else {
        live.unrecorded_reads.push(event_on(rig, &user.queue));
    }
}

fn event_on(rig: &HostRig, queue: &SimStream) -> SimStream {
    let marker = rig.sim.stream(0).unwrap();
    marker.wait_for(queue);
    marker
}

fn unless_full(outcome: Result<u64, Error>) -> Option<u64> {
    outcome.inspect_err(|error| assert!(matches!(error, Error::OutOfMemory(_)), "{error}")).ok()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn unrecorded_use_is_safe_and_all_the_memory_comes_back(
        backend in select(&BACKENDS),
        limit in select(&[200 * MIB, usize::MAX]),
        steps in prop::collection::vec(steps(), 0..200),
    ) {
        let mut program = Program::new(HostRig::new(Allocator::builder().backend(backend).limit(limit)));
        steps.into_iter().for_each(|step| program.perform(step));

        if program.peer_capture.is_some() {
            program.toggle_peer_capture();
        }
        program.graphs.clear();
        program.live.drain(..).for_each(|live| assert!(program.rig.free_at(live.address)));
        program.rig.host().trim_to(0).unwrap();
        prop_assert_eq!(program.rig.held(), 0);
    }
}
