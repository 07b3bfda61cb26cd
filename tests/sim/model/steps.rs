//! The machines and the operations that the model is tried on. The fuzzer and the GPU's stress test
//! speak the same language.

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Builder, Contents, Rdma, Slack};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::rig::*;

pub const LANES: usize = 3;
pub const HANDLES: usize = 2;

#[derive(Clone, Debug)]
pub enum Step {
    Allocate {
        lane: usize,
        bytes: usize,
        align: usize,
    },
    Free(Index),
    /// Frees a block and asks for its size again, which must need no driver in the same pool.
    Recycle(Index),
    /// Allocates on the per-thread stream of this thread, or of one that then exits.
    AllocatePerThread {
        bytes: usize,
        is_elsewhere: bool,
    },
    /// Allocates under a callback that frees `victim` if memory runs out.
    AllocateOrEvict {
        lane: usize,
        bytes: usize,
        victim: Index,
    },
    /// Writes all over the workspace of a cuBLAS handle.
    Multiply {
        handle: usize,
        lane: usize,
    },
    ReleaseWorkspaces {
        handle: usize,
    },
    /// Copies one new buffer into another on the next lane, and drops both.
    CopyBuffer {
        lane: usize,
        bytes: usize,
    },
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
    /// Reads a block on another stream, which is recorded.
    Share {
        block: Index,
        lane: usize,
    },
    Capture(Script),
    Launch(Index),
    DropGraph(Index),
    Pool(Index, PoolStep),
    /// Reads a block on the other device, which is given access first.
    ReadFromPeer(Index),
    /// Changes the settings that came from PyTorch, and `exportable`.
    Configure(Machine),
    SetCold(Index, bool),
    /// With an observer of all the memory, it must change nothing.
    Rebalance {
        is_observed: bool,
    },
    ResetPeaks,
    ResetTotals,
    /// One observer leaves, and another joins.
    SwapObserver,
    Inject(Fault),
    Heal,
}

/// The index that goes with it picks a pool, a block or an export.
#[derive(Clone, Debug)]
pub enum PoolStep {
    Open(Terms),
    Close,
    Allocate {
        lane: usize,
        bytes: usize,
    },
    Trim,
    Sleep(Contents),
    Wake,
    ReleaseHostMemory,
    /// Its observer leaves, or one joins.
    Observe,
    Export,
    Import,
    EndExport,
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub is_exportable: bool,
    pub rdma: Option<Rdma>,
    pub is_kept: bool,
    pub limit: Option<usize>,
}

/// A capture on `lane`, or on the stream of the graph or the named pool whose memory it shares.
/// The next lane is forked into it, and the one after that stays outside.
#[derive(Clone, Debug)]
pub struct Script {
    pub lane: usize,
    pub sibling: Option<Index>,
    pub pool: Option<Index>,
    pub steps: Vec<Inside>,
    pub is_broken: bool,
}

#[derive(Clone, Debug)]
pub enum Inside {
    Allocate {
        on_fork: bool,
        bytes: usize,
    },
    /// Frees a block of the capture. With `is_shared` its other stream reads it first.
    Free {
        block: Index,
        is_shared: bool,
    },
    /// Reads an older block of the captured stream, and frees it.
    Consume(Index),
    AllocateOutside(usize),
    Trim,
}

#[derive(Clone, Debug)]
pub struct Machine {
    pub backend: Backend,
    pub granule: usize,
    pub device_bytes: usize,
    pub max_reservation: usize,
    pub limit: usize,
    pub overflow: usize,
    pub slack: Slack,
    pub chunk_size: Option<usize>,
    pub divisions: usize,
    pub collects_garbage: bool,
    pub max_split_mib: Option<usize>,
    pub is_exportable: bool,
}

pub fn machines() -> impl Strategy<Value = Machine> {
    let sizes = (select(&[256 * MIB, 80 * GIB]), select(&[128 * MIB, usize::MAX]));
    let settings = (
        select(&[151 * MIB, 400 * MIB, usize::MAX]),
        select(&[Slack::Fraction(0.0), Slack::Fraction(0.01), Slack::Unlimited]),
        select(&[None, Some(6 * MIB), Some(32 * MIB)]),
    );
    let backends = select(&[Backend::Vmm, Backend::Vmm, Backend::Fallback]);
    let pytorchs = (select(&[1, 1, 4]), prop::bool::weighted(0.2), select(&[None, Some(20)]));
    let granules = select(&[64 * KIB, 2 * MIB, 2 * MIB]);
    let overflows = select(&[0, 0, 64 * MIB, GIB]);
    (backends, granules, sizes, settings, pytorchs, any::<bool>(), overflows).prop_map(
        |(backend, granule, sizes, settings, pytorchs, is_exportable, overflow)| {
            let ((device_bytes, max_reservation), (limit, slack, chunk_size)) = (sizes, settings);
            let (divisions, collects_garbage, max_split_mib) = pytorchs;
            let is_vmm = backend == Backend::Vmm;
            Machine {
                backend,
                granule,
                device_bytes,
                max_reservation,
                limit,
                overflow: if is_vmm { overflow } else { 0 },
                slack: if is_vmm { slack } else { Slack::default() },
                chunk_size: chunk_size.filter(|_| is_vmm),
                divisions,
                collects_garbage,
                max_split_mib: max_split_mib.filter(|_| !is_vmm),
                is_exportable,
            }
        },
    )
}

impl Machine {
    pub fn rig(&self) -> Rig {
        let device = SimConfig::default()
            .devices(2)
            .compute_major(8)
            .handle_types(true, true)
            .device_bytes(self.device_bytes)
            .granularity(self.granule, self.granule)
            .max_reservation(self.max_reservation);
        let mut settings =
            Allocator::builder().backend(self.backend).limit(self.limit).slack(self.slack);
        settings = self.chunk_size.into_iter().fold(settings, Builder::chunk_size);
        settings = self.max_split_mib.into_iter().fold(settings, Builder::max_split_size_mb);
        if self.collects_garbage {
            settings = settings.garbage_collection_threshold(0.5);
        }
        settings = settings.exportable(self.is_exportable).overflow(self.overflow);
        Rig::new(device, settings.roundup_power2_divisions(self.divisions).history(40))
    }

    pub fn rounded(&self, bytes: usize) -> usize {
        let step = if self.divisions > 1 {
            (bytes + 1).next_power_of_two() / 2 / self.divisions
        } else {
            0
        };
        bytes.next_multiple_of(step.max(512))
    }

    pub fn capacity(&self) -> usize {
        self.limit.min(self.device_bytes)
    }

    /// That, without the headroom for other libraries.
    pub fn usable(&self) -> usize {
        self.limit.min(self.device_bytes - (384 * MIB).min(self.device_bytes / 32))
    }

    pub fn largest_chunk(&self) -> usize {
        self.chunk_size.unwrap_or(8 * MIB)
    }
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![1..2 * KIB, 1..2 * MIB, 1..60 * MIB, (1..8usize).prop_map(|n| n << 22)]
}

fn scripts() -> impl Strategy<Value = Script> {
    let inside = prop_oneof![
        6 => (any::<bool>(), sizes())
            .prop_map(|(on_fork, bytes)| Inside::Allocate { on_fork, bytes }),
        5 => any::<(Index, bool)>()
            .prop_map(|(block, is_shared)| Inside::Free { block, is_shared }),
        1 => any::<Index>().prop_map(Inside::Consume),
        2 => sizes().prop_map(Inside::AllocateOutside),
        1 => Just(Inside::Trim),
    ];
    (
        0..LANES,
        any::<[Option<Index>; 2]>(),
        prop::collection::vec(inside, 0..12),
        prop::bool::weighted(0.2),
    )
        .prop_map(|(lane, [sibling, pool], steps, is_broken)| Script {
            lane,
            sibling,
            pool,
            steps,
            is_broken,
        })
}

fn pool_steps() -> impl Strategy<Value = PoolStep> {
    let rdma = select(&[None, None, Some(Rdma::Preferred), Some(Rdma::Required)]);
    let terms =
        (any::<bool>(), rdma, prop::bool::weighted(0.3), select(&[None, None, Some(70 * MIB)]))
            .prop_map(|(is_exportable, rdma, is_kept, limit)| Terms {
                is_exportable,
                rdma,
                is_kept,
                limit,
            });
    prop_oneof![
        4 => terms.prop_map(PoolStep::Open),
        2 => select(vec![PoolStep::Close, PoolStep::Trim]),
        2 => select(vec![PoolStep::ReleaseHostMemory, PoolStep::Observe]),
        16 => (0..LANES, sizes()).prop_map(|(lane, bytes)| PoolStep::Allocate { lane, bytes }),
        3 => select(&[Contents::Save, Contents::Save, Contents::Discard]).prop_map(PoolStep::Sleep),
        6 => Just(PoolStep::Wake),
        6 => select(vec![PoolStep::Export, PoolStep::Import, PoolStep::EndExport]),
    ]
}

pub fn steps() -> impl Strategy<Value = Step> {
    let aligns = prop_oneof![5 => Just(512), 1 => (0..26).prop_map(|power| 1usize << power)];
    let codes = select(&[OUT_OF_MEMORY, UNKNOWN]);
    let faults = (any::<u32>(), codes, 0..20u64, any::<bool>()).prop_map(
        move |(bits, code, spared, once)| {
            let calls = Calls::from_bits_truncate(bits.into());
            if once {
                Fault::new(calls, code).after(spared).once()
            } else {
                Fault::new(calls & lasting_faults(), code).after(spared)
            }
        },
    );
    prop_oneof![
        30 => (0..LANES, sizes(), aligns)
            .prop_map(|(lane, bytes, align)| Step::Allocate { lane, bytes, align }),
        3 => (sizes(), any::<bool>())
            .prop_map(|(bytes, is_elsewhere)| Step::AllocatePerThread { bytes, is_elsewhere }),
        3 => (0..LANES, sizes(), any::<Index>())
            .prop_map(|(lane, bytes, victim)| Step::AllocateOrEvict { lane, bytes, victim }),
        2 => (0..HANDLES, 0..LANES).prop_map(|(handle, lane)| Step::Multiply { handle, lane }),
        1 => (0..HANDLES).prop_map(|handle| Step::ReleaseWorkspaces { handle }),
        2 => (0..LANES, sizes()).prop_map(|(lane, bytes)| Step::CopyBuffer { lane, bytes }),
        28 => any::<Index>().prop_map(Step::Free),
        3 => any::<Index>().prop_map(Step::Recycle),
        10 => (0..LANES, 0..12usize).prop_map(|(lane, kernels)| Step::Advance { lane, kernels }),
        2 => (0..LANES).prop_map(|lane| Step::Replace { lane }),
        1 => prop_oneof![Just(0), 0..300 * MIB].prop_map(|target| Step::Trim { target }),
        6 => (any::<Index>(), 0..LANES).prop_map(|(block, lane)| Step::Share { block, lane }),
        2 => scripts().prop_map(Step::Capture),
        3 => any::<Index>().prop_map(Step::Launch),
        3 => any::<Index>().prop_map(Step::DropGraph),
        2 => select(vec![Step::ResetPeaks, Step::ResetTotals, Step::SwapObserver]),
        30 => (any::<Index>(), pool_steps()).prop_map(|(which, step)| Step::Pool(which, step)),
        1 => any::<Index>().prop_map(Step::ReadFromPeer),
        3 => (any::<Index>(), prop::bool::weighted(0.8)).prop_map(|(it, is_cold)| Step::SetCold(it, is_cold)),
        2 => prop::bool::weighted(0.1).prop_map(|is_observed| Step::Rebalance { is_observed }),
        1 => machines().prop_map(Step::Configure),
        1 => faults.prop_map(Step::Inject),
        4 => Just(Step::Heal),
    ]
}
