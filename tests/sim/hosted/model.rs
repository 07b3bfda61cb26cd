//! Random programs that are right under PyTorch's allocator, and record next to nothing.
//!
//! Such a program orders a block's stream after the block's other users only just before it writes
//! to something newly allocated there. The simulated driver reports any race or early unmap.

use cuvmm::host::Captures;
use cuvmm::sim::{SimConfig, SimStream};
use cuvmm::{Allocator, Backend, Block, Contents, Error, Pool};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::HostRig;
use crate::model::config;
use crate::rig::*;

const LANES: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        lane: usize,
        bytes: usize,
        in_pool: bool,
    },
    Read {
        block: Index,
        lane: usize,
        is_recorded: bool,
    },
    Free(Index),
    Advance {
        lane: usize,
        kernels: usize,
    },
    Forget {
        lane: usize,
    },
    Trim,
    /// The pool sleeps and wakes.
    Nap,
    /// `inside` happens on the other streams meanwhile.
    Capture {
        lane: usize,
        bytes: usize,
        inside: Vec<Step>,
    },
    /// Launches the graph on any stream, and drops it at once.
    DropGraph {
        which: Index,
        lane: usize,
    },
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![1..2 * MIB, 1..60 * MIB]
}

fn plain_steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => (0..LANES, sizes(), prop::bool::weighted(0.3))
            .prop_map(|(lane, bytes, in_pool)| Step::Allocate { lane, bytes, in_pool }),
        8 => (any::<Index>(), 0..LANES, prop::bool::weighted(0.2))
            .prop_map(|(block, lane, is_recorded)| Step::Read { block, lane, is_recorded }),
        9 => any::<Index>().prop_map(Step::Free),
        8 => (0..LANES, 0..20usize).prop_map(|(lane, kernels)| Step::Advance { lane, kernels }),
        1 => (0..LANES).prop_map(|lane| Step::Forget { lane }),
        2 => select(vec![Step::Trim, Step::Nap]),
        1 => (any::<Index>(), 0..LANES).prop_map(|(which, lane)| Step::DropGraph { which, lane }),
    ]
}

fn steps() -> impl Strategy<Value = Step> {
    let captures = (0..LANES, sizes(), prop::collection::vec(plain_steps(), 0..8))
        .prop_map(|(lane, bytes, inside)| Step::Capture { lane, bytes, inside });
    prop_oneof![30 => plain_steps(), 1 => captures]
}

struct Live {
    block: Block,
    /// The place and serial number of its lane, which may have been replaced.
    home: (usize, usize),
    /// A stream that has waited for the write and nothing else, like the next for each read.
    written: SimStream,
    unrecorded_reads: Vec<SimStream>,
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
    pool: Pool,
    rig: HostRig,
}

impl Program {
    fn perform(&mut self, step: Step) {
        let rig = &self.rig;
        let event_on = |lane: &Lane| {
            let marker = rig.sim.stream(0).unwrap();
            marker.wait_for(&lane.queue);
            marker
        };
        match step {
            Step::Allocate { lane, .. }
            | Step::Read { lane, .. }
            | Step::Forget { lane }
            | Step::DropGraph { lane, .. }
                if self.captured == Some(lane) => {}
            Step::Read { .. } | Step::Free(_) if self.live.is_empty() => {}
            Step::DropGraph { .. } if self.graphs.is_empty() => {}
            Step::Allocate { lane: at, bytes, in_pool } => {
                let lane = &self.lanes[at];
                let outcome = if in_pool {
                    self.pool.allocate(bytes, &lane.stream)
                } else {
                    rig.allocate(bytes, &lane.stream)
                };
                let Some(block) = unless_full(outcome) else { return };
                self.debts[at].drain(..).for_each(|read| lane.queue.wait_for(&read));
                lane.queue.write(block.address(), bytes, block.address());
                let (home, written) = ((at, self.serials[at]), event_on(lane));
                self.live.push(Live { block, home, written, unrecorded_reads: Vec::new() });
            }
            Step::Read { block, lane, is_recorded } => {
                let (Live { block, written, unrecorded_reads, .. }, user) =
                    (block.get_mut(&mut self.live), &self.lanes[lane]);
                user.queue.wait_for(written);
                user.queue.check(block.address(), block.len(), block.address());
                if is_recorded {
                    rig.record_stream(block, &user.stream).unwrap();
                } else {
                    unrecorded_reads.push(event_on(user));
                }
            }
            Step::Free(which) => {
                let Live { block, home: (at, serial), unrecorded_reads, .. } =
                    self.live.swap_remove(which.index(self.live.len()));
                if self.serials[at] == serial {
                    self.debts[at].extend(unrecorded_reads);
                }
                rig.free(block).unwrap();
            }
            Step::Advance { lane, kernels } => self.lanes[lane].queue.advance(kernels),
            Step::Forget { lane } => {
                forget(&rig.host, &self.lanes[lane]).unwrap();
                self.lanes[lane] = rig.lane();
                self.serials[lane] += 1;
                self.debts[lane].clear();
            }
            Step::Trim => drop(rig.trim().unwrap()),
            Step::Nap => {
                let is_possible = rig.backend() == Backend::Vmm && self.captured.is_none();
                assert_eq!(sleep(&self.pool, Contents::Save).is_ok(), is_possible);
                self.pool.wake().unwrap();
            }
            Step::Capture { lane, bytes, inside } => self.capture(lane, bytes, inside),
            Step::DropGraph { which, lane } => {
                let (_pool, address, bytes) =
                    self.graphs.swap_remove(which.index(self.graphs.len()));
                self.lanes[lane].queue.write(address, bytes, 0);
            }
        }
        self.rig.assert_sound();
    }

    fn capture(&mut self, at: usize, bytes: usize, inside: Vec<Step>) {
        let (lane, mut pool) = (self.lanes[at].clone(), self.rig.captures());
        pool.begin(&lane.stream).unwrap();
        lane.queue.begin_capture();
        self.captured = Some(at);
        let temporary = unless_full(self.rig.try_take(bytes, &lane));
        let address = temporary.as_ref().map(Block::address);
        temporary.into_iter().for_each(|block| self.rig.give(block, &lane));
        inside.into_iter().for_each(|step| self.perform(step));
        self.captured = None;
        assert!(lane.queue.end_capture());
        pool.end().unwrap();
        self.graphs.extend(address.map(|address| (pool, address, bytes)));
    }
}

fn unless_full(outcome: Result<Block, Error>) -> Option<Block> {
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
        let settings = Allocator::builder().backend(backend).limit(limit);
        let rig = HostRig::new(SimConfig::default(), settings);
        let (live, graphs, serials, debts) = Default::default();
        let lanes = [0; LANES].map(|_| rig.lane());
        let pool = rig.pool("a").build().unwrap();
        let mut program = Program { live, graphs, lanes, serials, debts, captured: None, pool, rig };
        steps.into_iter().for_each(|step| program.perform(step));

        program.graphs.clear();
        program.live.drain(..).for_each(|live| program.rig.free(live.block).unwrap());
        program.rig.trim().unwrap();
        prop_assert_eq!(program.rig.held(), 0);
    }
}
