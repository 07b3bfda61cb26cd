//! Random operations against a shadow model that shares no code with the allocator.
//!
//! The model knows which blocks are live. The simulated driver knows the physical bytes behind
//! them, and every block is written when it is allocated and read when it is freed.

mod figures;
mod graphs;
mod history;
mod overflow;
mod pools;
mod requests;
mod stats;
pub mod steps;

use cuvmm::{Backend, Block, Error, OutOfMemory, Registration, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::graphs::Captured;
use self::pools::{Exported, Home, Named};
use self::requests::Scratch;
use self::stats::{Extent, Shadow};
use self::steps::*;
use crate::rig::*;
use crate::watcher::Watcher;

struct Live {
    block: Block,
    lane: Lane,
    /// What was written to it. No other block ever held the same.
    value: u64,
    origin: Origin,
    extent: Extent,
    home: Home,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// Only its own stream has used it, so its free needs no fence.
    Plain,
    Shared,
    /// Each launch of a graph writes it again.
    Graph,
}

struct Model {
    live: Vec<Live>,
    graphs: Vec<Captured>,
    pools: Vec<Named>,
    exports: Vec<Exported>,
    workspaces: Vec<Scratch>,
    general: Home,
    lanes: [Lane; LANES],
    machine: Machine,
    last_value: u64,
    shadow: Shadow,
    watcher: Watcher,
    registration: Option<Registration>,
    is_faulty: bool,
    was_faulty: bool,
    /// Whether any block may have exportable chunks.
    was_exportable: bool,
    has_changed_flags: bool,
    has_met_other_threads: bool,
    /// Everything is checked at one in this many occasions.
    check_period: usize,
    occasions: usize,
    rig: Rig,
}

impl Model {
    fn new(machine: Machine, check_period: usize) -> Self {
        let (rig, mut shadow) = (machine.rig(), Shadow::default());
        // The driver has already seen the trial of one granule that chose the backend.
        shadow.reset_totals(rig.sim.ledger());
        let watcher = Watcher::new(&rig.sim);
        Self {
            live: Vec::new(),
            graphs: Vec::new(),
            pools: Vec::new(),
            exports: Vec::new(),
            workspaces: Vec::new(),
            general: Home::default(),
            lanes: [0; LANES].map(|_| rig.lane()),
            was_exportable: machine.is_exportable,
            machine,
            last_value: 0,
            shadow,
            registration: Some(rig.observe(watcher.clone())),
            has_changed_flags: false,
            watcher,
            is_faulty: false,
            was_faulty: false,
            has_met_other_threads: false,
            check_period,
            occasions: 0,
            rig,
        }
    }

    fn perform(&mut self, step: Step) {
        match step {
            Step::Allocate { lane, bytes, align } => {
                self.allocate(self.lanes[lane].clone(), bytes, align);
            }
            Step::AllocatePerThread { bytes, is_elsewhere } => {
                self.allocate_per_thread(bytes, is_elsewhere);
            }
            Step::Multiply { handle, lane } => self.multiply(handle, self.lanes[lane].clone()),
            Step::ReleaseWorkspaces { handle } => self.release_workspaces(handle),
            // cudarc's types need a real driver, so this does for the source what a buffer would.
            Step::CopyBuffer { lane, bytes } => {
                if self.allocate(self.lanes[lane].clone(), bytes, 512) {
                    self.share(self.live.len() - 1, (lane + 1) % LANES);
                    self.check();
                    self.free(self.live.len() - 1);
                }
            }
            Step::Free(_)
            | Step::Recycle(_)
            | Step::Share { .. }
            | Step::ReadFromPeer(_)
            | Step::SetCold(..)
            | Step::AllocateOrEvict { .. }
                if self.live.is_empty() => {}
            Step::AllocateOrEvict { lane, bytes, victim } => {
                self.allocate_or_evict(self.lanes[lane].clone(), bytes, victim);
            }
            Step::Free(which) => drop(self.free(which.index(self.live.len()))),
            Step::Recycle(which) => {
                let before = self.rig.stats();
                let which = which.index(self.live.len());
                let Live { origin, extent, .. } = self.live[which];
                let is_plain = origin == Origin::Plain
                    && self.live[which].home.is(&self.general)
                    && self.machine.rounded(extent.requested) <= extent.size
                    && self.machine.max_split_mib.is_none()
                    && self.rig.sim.host_bytes_in(extent.address, extent.size) == 0
                    && self.rig.held() <= self.machine.usable();
                let was_aliased = self.is_mapped_twice(extent.address);
                let (lane, bytes) = self.free(which);
                // A small block that was put in the large pool is not asked for there again.
                let is_sure = is_plain && bytes > MIB && !self.is_faulty;
                let lane = if origin == Origin::Plain { lane } else { self.lanes[0].clone() };
                let is_served = self.allocate(lane, bytes, 512);
                let after = self.rig.stats();
                // Where room is short, chunks are traded for smaller ones. An alias may have lost one.
                let may_map = after.chunks.released > before.chunks.released || was_aliased;
                let is_cached = after.chunks.mapped == before.chunks.mapped;
                assert!(!is_sure || is_served && (is_cached || may_map));
            }
            Step::Advance { lane, kernels } => self.lanes[lane].queue.advance(kernels),
            Step::Replace { lane } if !self.is_faulty => self.lanes[lane] = self.rig.lane(),
            Step::Replace { .. } => {}
            Step::Trim { target } => match self.rig.trim_to(target) {
                Ok(_) => assert!(self.rig.held_anywhere() <= target.max(self.most_pinned())),
                Err(error) => assert!(self.is_faulty, "{error}"),
            },
            Step::Share { block, lane } => self.share(block.index(self.live.len()), lane),
            Step::Capture(script) => self.capture(script),
            Step::Launch(_) | Step::DropGraph(_) if self.graphs.is_empty() => {}
            Step::Launch(which) => {
                let Captured { graph, home, older, .. } = which.get(&self.graphs);
                match try_launch(graph) {
                    Ok(()) => assert!(!home.is_asleep()),
                    Err(Error::Asleep(_)) => assert!(home.is_asleep() || !older.is_empty()),
                    Err(error) => assert!(self.is_faulty, "{error}"),
                }
            }
            Step::Pool(which, step) => self.perform_on_pool(which, step),
            Step::ReadFromPeer(which) => self.read_from_peer(which),
            Step::DropGraph(which) if !self.may_drop(which.get(&self.graphs).graph.pool()) => {}
            Step::DropGraph(which) => drop(self.graphs.swap_remove(which.index(self.graphs.len()))),
            Step::Configure(Machine {
                divisions,
                collects_garbage,
                max_split_mib,
                is_exportable,
                ..
            }) => {
                // Turning it on asks the driver.
                let is_exportable = is_exportable && !self.is_faulty;
                self.was_exportable |= is_exportable;
                self.has_changed_flags |= is_exportable != self.machine.is_exportable;
                let max_split_mib = max_split_mib.filter(|_| self.machine.backend != Backend::Vmm);
                self.machine =
                    Machine { divisions, collects_garbage, max_split_mib, ..self.machine };
                let threshold = if collects_garbage { "0.5" } else { "none" };
                let max_split = max_split_mib.map_or("none".into(), |mib| mib.to_string());
                let text = format!(
                    "roundup_power2_divisions:{divisions},max_split_size_mb:{max_split},\
                     garbage_collection_threshold:{threshold},exportable:{is_exportable}"
                );
                self.rig.configure(&text).unwrap();
            }
            Step::SetCold(which, is_cold) => {
                self.rig.set_cold(&which.get(&self.live).block, is_cold).unwrap()
            }
            Step::Rebalance { is_observed } => self.rebalance(is_observed),
            Step::ResetPeaks => {
                self.check_now();
                self.rig.reset_peak_stats();
                self.shadow.reset_peaks();
            }
            Step::ResetTotals => {
                self.check_now();
                self.rig.reset_accumulated_stats();
                self.shadow.reset_totals(self.rig.sim.ledger());
            }
            Step::SwapObserver => {
                let leaver = std::mem::replace(&mut self.watcher, Watcher::new(&self.rig.sim));
                self.registration = Some(self.rig.observe(self.watcher.clone()));
                assert_eq!(leaver.picture(), []);
            }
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
        // A `cuMemFree`, of garbage or one that failed before, waits for the device.
        let may_owe_a_free = (self.was_faulty || self.machine.collects_garbage)
            && self.machine.backend == Backend::Fallback;
        let is_roomy = self.rig.held() + 200 * MIB < self.machine.capacity()
            && !self.is_faulty
            && !may_owe_a_free
            && !self.may_owe_a_wait();
        let outcome = self.request(bytes, align, &lane);
        let Some(block) = self.unless_full(outcome, bytes, align) else { return false };
        assert!(!is_roomy || self.rig.sim.ledger().waits == waits, "waited with room to grow");
        assert_eq!((block.address() % align.max(512) as u64, block.len()), (0, bytes));
        self.check_device_came_first(block.address(), bytes);
        self.adopt(block, lane, Origin::Plain, self.general.clone());
        true
    }

    fn share(&mut self, which: usize, user: usize) {
        let (Live { block, lane, value, origin, home, .. }, user) =
            (&mut self.live[which], &self.lanes[user]);
        if *origin != Origin::Graph && !home.is_asleep() {
            *origin = Origin::Shared;
            self.rig.record_stream(block, &user.stream).unwrap();
            user.queue.wait_for(&lane.queue);
            user.queue.check(block.address(), block.len(), *value);
        }
    }

    /// A refusal needs a fault, or a device that is truly full.
    fn unless_full<T>(&self, outcome: Result<T>, bytes: usize, align: usize) -> Option<T> {
        match &outcome {
            Ok(_) => {}
            Err(Error::OutOfMemory(_) | Error::Driver(_)) if self.is_faulty => {}
            Err(Error::OutOfMemory(figures)) => self.assert_truly_full(figures, bytes, align),
            Err(error) => panic!("{error}"),
        }
        outcome.ok()
    }

    fn request(&mut self, bytes: usize, align: usize, lane: &Lane) -> Result<Block> {
        let allocator = self.rig.clone();
        self.counted(|| allocator.allocate_aligned(bytes, align, &lane.stream))
    }

    fn counted<T>(&mut self, request: impl FnOnce() -> Result<T>) -> Result<T> {
        let waits = self.rig.sim.ledger().waits;
        let outcome = self.rig.labelled(self.last_value, request);
        self.shadow.requests += 1;
        self.shadow.requests_that_waited += u64::from(self.rig.sim.ledger().waits > waits);
        self.shadow.ooms += u64::from(matches!(outcome, Err(Error::OutOfMemory(_))));
        outcome
    }

    /// Counts a block that has just been allocated.
    fn measure(&mut self, address: u64, requested: usize) -> Extent {
        let segment =
            self.rig.snapshot().segments.into_iter().rfind(|it| it.address <= address).unwrap();
        let shown = segment.blocks.iter().find(|it| it.address == address).unwrap();
        assert_eq!(shown.frames()[0].name, self.last_value.to_string());
        let is_unsplit = self.machine.max_split_mib.is_some_and(|mib| segment.size >= mib * MIB);
        let (size, rounded) = (shown.size, self.machine.rounded(requested));
        assert!(size == rounded || is_unsplit && size > rounded);
        let extent = Extent { address, size, requested, is_small: segment.is_small };
        self.shadow.pending.retain(|(completed, _)| completed.address != address);
        self.shadow.note_allocation(extent);
        extent
    }

    /// Writes a new block, and gives its address.
    fn adopt(&mut self, block: Block, lane: Lane, origin: Origin, home: Home) -> u64 {
        let extent @ Extent { address, .. } = self.measure(block.address(), block.len());
        self.last_value += 1;
        lane.queue.write(address, block.len(), self.last_value);
        self.live.push(Live { block, lane, value: self.last_value, origin, extent, home });
        address
    }

    fn remove(&mut self, which: usize) -> Live {
        self.shadow.pending.push((self.live[which].extent, self.live[which].home.clone()));
        self.live.swap_remove(which)
    }

    fn free(&mut self, which: usize) -> (Lane, usize) {
        let Live { block, lane, value, origin, home, .. } = self.remove(which);
        let bytes = block.len();
        if !home.is_asleep() {
            lane.queue.check(block.address(), bytes, value);
        }
        let (before, has_headroom) =
            (self.rig.all_calls(), self.rig.peak() <= self.machine.usable());
        self.rig.free(block).unwrap();
        assert!(origin != Origin::Plain || !has_headroom || self.rig.all_calls() == before);
        (lane, bytes)
    }

    fn assert_truly_full(&self, figures: &OutOfMemory, bytes: usize, align: usize) {
        let (live, held) = (self.allocated(), self.rig.held_anywhere());
        assert_eq!((figures.requested, figures.live, figures.held), (bytes, live, held));
        assert_eq!(figures.live + figures.cached + figures.pending + figures.kept_free, held);
        let bytes = self.machine.rounded(bytes);
        let capacity = self.machine.capacity() + self.machine.overflow;
        if live + bytes <= capacity {
            let needed = match self.machine.backend {
                Backend::Vmm => bytes.next_multiple_of(self.machine.granule),
                _ => bytes + align + 1024,
            };
            assert!(
                held <= self.most_pinned()
                    && held + needed + self.machine.overflow.min(self.machine.granule) > capacity,
                "{figures}"
            );
        }
    }

    /// The most that the live blocks, the graphs and the pools can keep from being released.
    fn most_pinned(&self) -> usize {
        let beside_each = match self.machine.backend {
            Backend::Vmm => 2 * self.machine.largest_chunk(),
            _ => 96 * MIB,
        };
        let older = self.graphs.iter().flat_map(|graph| &graph.older);
        let older = older.chain(self.exports.iter().map(|export| &export.size));
        let keeps = !self.graphs.is_empty() || self.pools.iter().any(|it| it.terms.is_kept);
        let mut pools = if keeps { self.rig.stats().kept_bytes.current } else { 0 };
        // A sleep that failed halfway has left the rest of its pool mapped.
        if self.was_faulty {
            let segments = self.rig.snapshot().segments.into_iter().filter(|it| it.pool != 0);
            pools += segments.map(|segment| segment.size).sum::<usize>();
        }
        let kept: usize = older.map(|bytes| bytes + beside_each).sum();
        self.allocated() + (self.live.len() + self.workspaces.len()) * beside_each + kept + pools
    }

    fn allocated(&self) -> usize {
        self.extents().map(|extent| extent.size).sum()
    }

    /// Of all that is allocated and awake.
    fn extents(&self) -> impl Iterator<Item = Extent> {
        self.awake().map(|live| live.extent).chain(self.workspaces.iter().map(|it| it.extent))
    }

    fn awake(&self) -> impl Iterator<Item = &Live> {
        self.live.iter().filter(|live| !live.home.is_asleep())
    }

    fn check(&mut self) {
        self.occasions += 1;
        if self.occasions.is_multiple_of(self.check_period) {
            self.check_now();
        }
    }

    fn check_now(&mut self) {
        self.rig.assert_sound();
        assert!(self.rig.peak() <= self.machine.capacity());
        assert!(self.rig.on_host() <= self.machine.overflow || self.was_faulty);
        let snapshot = self.rig.snapshot();
        self.check_stats(&snapshot);
        self.check_pools(&snapshot);
        history::check(&snapshot);

        self.registration.as_ref().unwrap().check().unwrap();
        let (picture, mappings) = (self.watcher.picture(), self.rig.sim.mappings());
        // It has been told of the mappings that the driver then refused to take back.
        let is_within = || picture.iter().all(|chunk| mappings.contains(chunk));
        assert!(picture == mappings || self.was_faulty && is_within());
    }
}

/// Each step checks its own outcome, and the simulated driver every access. The rest is recounted at
/// the end, and after one step in `check_period`.
pub fn run(machine: Machine, steps: Vec<Step>, frees_at_the_end: bool, check_period: usize) {
    let mut model = Model::new(machine, check_period);
    for step in steps.into_iter().chain([Step::Heal]) {
        model.perform(step);
        model.check();
    }
    model.check_now();
    if frees_at_the_end {
        model.graphs.clear();
        model.pools.clear();
        model.exports.clear();
        (0..HANDLES).for_each(|handle| model.release_workspaces(handle));
        while !model.live.is_empty() {
            model.free(0);
        }
        model.rig.trim().unwrap();
        let ledger = model.rig.sim.ledger();
        assert_eq!((model.rig.held_anywhere(), ledger.reservations), (0, 0));
    }
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make the run longer or different.
pub fn config() -> ProptestConfig {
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
        run(machine, steps, frees_at_the_end, 1);
    }
}
