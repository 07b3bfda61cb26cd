//! Random operations against a shadow model that shares no code with the allocator.
//!
//! The model knows which blocks are live. The simulated driver knows the physical bytes behind
//! them, and every block is written when it is allocated and read when it is freed.

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Block, Error, OutOfMemory, Slack};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::rig::*;

const LANES: usize = 3;

#[derive(Clone, Debug)]
enum Step {
    Allocate {
        lane: usize,
        bytes: usize,
        align: usize,
    },
    Free(Index),
    /// Frees a block and asks for its size again, which must need no driver.
    Recycle(Index),
    Advance {
        lane: usize,
        kernels: usize,
    },
    /// Drops a stream with its work queued, and makes another.
    Replace {
        lane: usize,
    },
    Trim {
        target: usize,
    },
    Inject(Fault),
    Heal,
}

#[derive(Clone, Debug)]
struct Machine {
    backend: Backend,
    granule: usize,
    device_bytes: usize,
    max_reservation: usize,
    limit: usize,
    slack: Slack,
    chunk_size: Option<usize>,
}

fn machines() -> impl Strategy<Value = Machine> {
    let sizes = (select(&[256 * MIB, 80 * GIB]), select(&[128 * MIB, usize::MAX]));
    let settings = (
        select(&[151 * MIB, 400 * MIB, usize::MAX]),
        select(&[Slack::Fraction(0.0), Slack::Fraction(0.01), Slack::Unlimited]),
        select(&[None, Some(6 * MIB), Some(32 * MIB)]),
    );
    let backends = select(&[Backend::Vmm, Backend::Vmm, Backend::Fallback]);
    (backends, select(&[64 * KIB, 2 * MIB, 2 * MIB]), sizes, settings).prop_map(
        |(backend, granule, (device_bytes, max_reservation), (limit, slack, chunk_size))| Machine {
            backend,
            granule,
            device_bytes,
            max_reservation,
            limit,
            slack,
            chunk_size,
        },
    )
}

fn steps() -> impl Strategy<Value = Step> {
    let sizes = prop_oneof![1..2 * KIB, 1..2 * MIB, 1..60 * MIB, (1..8usize).prop_map(|n| n << 22)];
    let aligns = prop_oneof![5 => Just(512), 1 => (0..26).prop_map(|power| 1usize << power)];
    // Events and contexts that the driver never takes back would count as leaks.
    let lasting = Calls::all() - Calls::CONTEXT - Calls::EVENT;
    let codes = select(&[OUT_OF_MEMORY, UNKNOWN]);
    let faults = (any::<u32>(), codes, 0..20u64, any::<bool>()).prop_map(
        move |(bits, code, spared, once)| {
            let calls = Calls::from_bits_truncate(bits);
            if once {
                Fault::new(calls, code).after(spared).once()
            } else {
                Fault::new(calls & lasting, code).after(spared)
            }
        },
    );
    prop_oneof![
        30 => (0..LANES, sizes, aligns)
            .prop_map(|(lane, bytes, align)| Step::Allocate { lane, bytes, align }),
        25 => any::<Index>().prop_map(Step::Free),
        3 => any::<Index>().prop_map(Step::Recycle),
        10 => (0..LANES, 0..12usize).prop_map(|(lane, kernels)| Step::Advance { lane, kernels }),
        2 => (0..LANES).prop_map(|lane| Step::Replace { lane }),
        1 => prop_oneof![Just(0), 0..300 * MIB].prop_map(|target| Step::Trim { target }),
        1 => faults.prop_map(Step::Inject),
        4 => Just(Step::Heal),
    ]
}

struct Live {
    block: Block,
    lane: Lane,
    /// What was written to it. No other block ever held the same.
    value: u64,
}

struct Model {
    live: Vec<Live>,
    lanes: [Lane; LANES],
    machine: Machine,
    last_value: u64,
    peak_requested: usize,
    peak_allocated: usize,
    is_faulty: bool,
    was_faulty: bool,
    rig: Rig,
}

impl Model {
    fn new(machine: Machine) -> Self {
        let device = SimConfig::default()
            .device_bytes(machine.device_bytes)
            .granularity(machine.granule, machine.granule)
            .max_reservation(machine.max_reservation);
        let settings =
            Allocator::builder().backend(machine.backend).limit(machine.limit).slack(machine.slack);
        let rig = Rig::new(
            device,
            machine.chunk_size.into_iter().fold(settings, |it, n| it.chunk_size(n)),
        );
        Self {
            live: Vec::new(),
            lanes: [0; LANES].map(|_| rig.lane()),
            machine,
            last_value: 0,
            peak_requested: 0,
            peak_allocated: 0,
            is_faulty: false,
            was_faulty: false,
            rig,
        }
    }

    fn perform(&mut self, step: Step) {
        match step {
            Step::Allocate { lane, bytes, align } => {
                let Lane { queue, stream } = &self.lanes[lane];
                self.allocate(Lane { queue: queue.clone(), stream: stream.clone() }, bytes, align);
            }
            Step::Free(_) | Step::Recycle(_) if self.live.is_empty() => {}
            Step::Free(which) => drop(self.free(which.index(self.live.len()))),
            Step::Recycle(which) => {
                let before = self.rig.stats().chunks;
                let (lane, bytes) = self.free(which.index(self.live.len()));
                // A small block that was lodged in the large pool is not asked for there again.
                let is_sure = bytes > MIB && !self.is_faulty;
                let is_served = self.allocate(lane, bytes, 512);
                assert!(!is_sure || is_served && self.rig.stats().chunks.mapped == before.mapped);
            }
            Step::Advance { lane, kernels } => self.lanes[lane].queue.advance(kernels),
            Step::Replace { lane } if !self.is_faulty => self.lanes[lane] = self.rig.lane(),
            Step::Replace { .. } => {}
            Step::Trim { target } => match self.rig.trim_to(target) {
                Ok(_) => assert!(self.rig.held() <= target.max(self.most_pinned())),
                Err(error) => assert!(self.is_faulty, "{error}"),
            },
            Step::Inject(fault) => {
                // Two faults at once could fail a clean-up and its second try.
                self.rig.sim.clear_faults();
                self.rig.sim.inject(fault);
                (self.is_faulty, self.was_faulty) = (true, true);
            }
            Step::Heal => {
                self.rig.sim.clear_faults();
                self.is_faulty = false;
            }
        }
    }

    fn allocate(&mut self, lane: Lane, bytes: usize, align: usize) -> bool {
        let waits = self.rig.sim.ledger().waits;
        // A `cuMemFree` that failed is made again before growing, and it waits for the device.
        let may_owe_a_free = self.was_faulty && self.machine.backend == Backend::Fallback;
        let is_roomy =
            self.rig.held() + 200 * MIB < self.capacity() && !self.is_faulty && !may_owe_a_free;
        let block = match self.rig.allocate_aligned(bytes, align, &lane.stream) {
            Ok(block) => block,
            Err(Error::OutOfMemory(_) | Error::Driver(_)) if self.is_faulty => return false,
            Err(Error::OutOfMemory(figures)) => {
                self.assert_truly_full(&figures, bytes, align);
                return false;
            }
            Err(error) => panic!("{error}"),
        };
        assert!(!is_roomy || self.rig.sim.ledger().waits == waits, "waited with room to grow");
        assert_eq!((block.address() % align.max(512) as u64, block.len()), (0, bytes));
        self.last_value += 1;
        lane.queue.write(block.address(), bytes, self.last_value);
        self.live.push(Live { block, lane, value: self.last_value });
        true
    }

    fn free(&mut self, which: usize) -> (Lane, usize) {
        let Live { block, lane, value } = self.live.swap_remove(which);
        let bytes = block.len();
        lane.queue.check(block.address(), bytes, value);
        self.rig.without_driver_calls(|| self.rig.free(block).unwrap());
        (lane, bytes)
    }

    fn assert_truly_full(&self, figures: &OutOfMemory, bytes: usize, align: usize) {
        let (live, held) = (self.allocated(), self.rig.held());
        assert_eq!((figures.requested, figures.live, figures.held), (bytes, live, held));
        assert_eq!(figures.live + figures.cached + figures.pending, held);
        if live + bytes.next_multiple_of(512) <= self.capacity() {
            let needed = match self.machine.backend {
                Backend::Vmm => bytes.next_multiple_of(self.machine.granule),
                _ => bytes + align + 1024,
            };
            assert!(held <= self.most_pinned() && held + needed > self.capacity(), "{figures}");
        }
    }

    /// The most that the live blocks can keep from being released.
    fn most_pinned(&self) -> usize {
        let beside_each = match self.machine.backend {
            Backend::Vmm => 2 * self.machine.chunk_size.unwrap_or(8 * MIB),
            _ => 96 * MIB,
        };
        self.allocated() + self.live.len() * beside_each
    }

    fn capacity(&self) -> usize {
        self.machine.limit.min(self.machine.device_bytes)
    }

    fn allocated(&self) -> usize {
        self.live.iter().map(|live| live.block.len().next_multiple_of(512)).sum()
    }

    fn check(&mut self) {
        self.rig.assert_sound();
        let mut extents: Vec<_> =
            self.live.iter().map(|it| (it.block.address(), it.block.len())).collect();
        extents.sort_unstable();
        assert!(extents.windows(2).all(|pair| pair[0].0 + pair[0].1 as u64 <= pair[1].0));

        let (requested, allocated) = (extents.iter().map(|it| it.1).sum(), self.allocated());
        self.peak_requested = self.peak_requested.max(requested);
        self.peak_allocated = self.peak_allocated.max(allocated);
        let stats = self.rig.stats();
        assert_eq!(
            (stats.requested.current, stats.requested.peak),
            (requested, self.peak_requested)
        );
        assert_eq!(
            (stats.allocated.current, stats.allocated.peak),
            (allocated, self.peak_allocated)
        );
        assert!(self.rig.peak() <= self.capacity());
        // The driver has also seen the trial of one granule that chose the backend.
        let trial = u64::from(self.machine.backend == Backend::Vmm);
        let [ours, theirs] = [stats.chunks, self.rig.sim.ledger().chunks]
            .map(|it| [it.created, it.mapped, it.unmapped, it.released]);
        assert_eq!(ours.map(|count| count + trial), theirs);
    }
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make the run longer or different.
fn config() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    match config.rng_seed {
        RngSeed::Random => ProptestConfig { rng_seed: RngSeed::Fixed(1), ..config },
        _ => config,
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn the_allocator_agrees_with_the_model(
        machine in machines(),
        steps in prop::collection::vec(steps(), 0..300),
        frees_at_the_end: bool,
    ) {
        let mut model = Model::new(machine);
        for step in steps.into_iter().chain([Step::Heal]) {
            model.perform(step);
            model.check();
        }
        if frees_at_the_end {
            while !model.live.is_empty() {
                model.free(0);
            }
            model.rig.trim().unwrap();
            let ledger = model.rig.sim.ledger();
            prop_assert_eq!((ledger.physical.current, ledger.reservations), (0, 0));
        }
    }
}
