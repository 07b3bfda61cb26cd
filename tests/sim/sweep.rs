//! Scripts that together make every driver call, with each call failing in turn.
//!
//! The simulated driver checks the contents of every block at its free.

use std::collections::BTreeSet;

use cuvmm::host::{Captures, Hosted};
use cuvmm::sim::{Calls, Fault, SimConfig, SimDriver, SimStream};
use cuvmm::{Allocator, Backend, Block, Builder, Contents, Error, Rdma};

use crate::rig::*;

const LIMIT: usize = 24 * MIB;
const ILLEGAL_ADDRESS: u32 = 700;

/// Any of its calls may fail. What it returns must wait for the end of the fault.
type Script = fn(&Stage) -> Leftovers;
type Leftovers = Option<(cuvmm::Pool, Vec<Block>)>;

/// Each with its settings.
const SCRIPTS: [(Script, &str); 5] = [
    (streams_and_graphs, ""),
    (sleep_and_sharing, ""),
    (a_hosts_graphs, ""),
    (thread_streams, ""),
    (overflow_and_rebalance, "overflow:16MiB,chunk_size:4MiB"),
];

struct Stage {
    a: Lane,
    b: Lane,
    host: Option<Hosted>,
    /// The host may fail to forget it, so it outlives the host.
    passing: SimStream,
    rig: Rig,
}

impl Stage {
    fn new(settings: &Builder, is_hosted: bool) -> Self {
        let sim = SimDriver::new(SimConfig::default().devices(2).compute_major(8));
        let settings = settings.clone().simulated(&sim);
        let host = is_hosted.then(|| Hosted::new(settings.clone()).unwrap());
        let allocator = host.as_deref().cloned().unwrap_or_else(|| settings.build().unwrap());
        let rig = Rig::around(sim, allocator);
        Self { a: rig.lane(), b: rig.lane(), host, passing: rig.sim.stream(0).unwrap(), rig }
    }

    fn take<'a>(&self, mib: usize, lane: &'a Lane) -> Option<(Block, &'a Lane)> {
        self.rig.try_take(mib * MIB, lane).ok().map(|block| (block, lane))
    }

    fn give(&self, taken: Option<(Block, &Lane)>) {
        taken.into_iter().for_each(|(block, lane)| self.rig.give(block, lane));
    }
}

fn settings(backend: Backend) -> Builder {
    Allocator::builder().backend(backend).limit(LIMIT)
}

/// Growth, a move, a second stream, a wait at the limit, a graph and a trim.
fn streams_and_graphs(stage @ Stage { a, b, rig, .. }: &Stage) -> Leftovers {
    let [gap, mut wall, small] = [8, 4, 1].map(|mib| stage.take(mib, a));
    stage.give(gap);
    stage.give(stage.take(12, a));
    stage.give(stage.take(16, b));
    b.queue.finish();
    stage.give(stage.take(4, a).inspect(|(block, _)| rig.share(block, a, b)));
    let captured = rig.capture(&a.stream, || {
        stage.give(wall.take());
        stage.give(stage.take(4, a));
        rig.cublas_workspace(HANDLE, &a.stream)
    });
    rig.release_cublas_workspaces(HANDLE);
    let _ = rig.trim();
    stage.give(stage.take(8, b));
    let _ = captured.map(|(graph, _)| try_launch(&graph));
    [wall, small].into_iter().for_each(|taken| stage.give(taken));
    None
}

fn sleep_and_sharing(stage @ Stage { a, b, rig, .. }: &Stage) -> Leftovers {
    let is_vmm = rig.backend() == Backend::Vmm;
    let pool = rig.pool("a").exportable(is_vmm).rdma(Rdma::Preferred).build().ok()?;
    let blocks = [1, 6].into_iter().flat_map(|mib| pool.allocate(mib * MIB, &a.stream));
    let blocks = Vec::from_iter(blocks);
    blocks.iter().for_each(|it| a.queue.write(it.address(), it.len(), it.address()));
    let _ = rig.allow_peer(1);
    for block in blocks.iter().filter(|_| cfg!(unix)) {
        let export = rig.export(block);
        let import =
            export.and_then(|it| rig.import(it.description(), &it.descriptors(), &b.stream));
        b.queue.wait_for(&a.queue);
        let _ = import.map(|it| b.queue.check(it.address(), it.len(), block.address()));
    }
    let _ = sleep(&pool, Contents::Save);
    let rival = stage.take(20, b);
    let _ = pool.wake();
    stage.give(rival);
    let _ = (pool.wake(), pool.trim());
    Some((pool, blocks))
}

/// Blocks on both sides and across them, a cold one, stranded granules, and a waking that overflows.
fn overflow_and_rebalance(Stage { a, rig, .. }: &Stage) -> Leftovers {
    let pool = rig.pool("a").build().ok()?;
    let take = |mib| {
        let block = pool.allocate(mib * MIB, &a.stream).ok();
        block.inspect(|it| a.queue.write(it.address(), it.len(), it.address()))
    };
    let [cold, gap, wall, other_gap] = [6, 6, 4, 8].map(take);
    [gap, other_gap].into_iter().flatten().for_each(|block| rig.give(block, a));
    let across = take(18);
    cold.iter().for_each(|block| rig.set_cold(block, true).unwrap());
    let blocks = Vec::from_iter([cold, wall, across].into_iter().flatten());
    if !matches!(rebalance(rig), Err(Error::Unmapped(_))) {
        // A copy whose wait has failed may still read, and is then thrown away.
        rig.sim.finish_all();
        // A write that went to an old chunk would be lost.
        for block in &blocks {
            a.queue.check(block.address(), block.len(), block.address());
            a.queue.write(block.address(), block.len(), block.address());
        }
        let _ = sleep(&pool, Contents::Save).and_then(|()| pool.wake());
    }
    Some((pool, blocks))
}

fn a_hosts_graphs(stage @ Stage { a, b, host, passing, rig }: &Stage) -> Leftovers {
    let (host, mut captures) = (host.as_ref()?, Captures::new(rig.pool("a").build().ok()?));
    stage.give(stage.take(16, b));
    captures.begin(&a.stream).ok()?;
    a.queue.begin_capture();
    stage.give(stage.take(4, a));
    a.queue.end_capture();
    captures.end().unwrap();
    host.abandon(captures);
    let _ = host.trim_to(usize::MAX);
    let passing = introduce(host, passing.clone()).ok()?;
    stage.give(stage.take(8, &passing));
    let _ = forget(host, &passing);
    None
}

fn thread_streams(stage @ Stage { a, rig, .. }: &Stage) -> Leftovers {
    let visit = || stage.give(stage.take(16, &rig.thread_lane()));
    elsewhere(visit);
    stage.give(stage.take(16, a));
    visit();
    None
}

fn every_case() -> impl Iterator<Item = (Script, Builder, bool)> {
    let pairs = SCRIPTS.into_iter().flat_map(|(script, text)| {
        let backends = BACKENDS.into_iter().filter(|&it| it == Backend::Vmm || text.is_empty());
        backends.map(move |backend| (script, settings(backend).config(text)))
    });
    pairs.flat_map(|(script, settings)| [false, true].map(|it| (script, settings.clone(), it)))
}

/// Runs the script under a fault, and checks the recovery. Says how many calls the script made.
fn survive(stage: Stage, script: Script, fault: Fault) -> u64 {
    let (Stage { a, rig, .. }, before) = (&stage, stage.rig.all_calls());
    rig.sim.inject(fault);
    let leftovers = script(&stage);
    let calls = rig.all_calls() - before;
    rig.assert_sound();

    rig.sim.clear_faults();
    if let Some((pool, blocks)) = leftovers {
        pool.wake().unwrap();
        rebalance(rig).unwrap();
        blocks.into_iter().for_each(|block| rig.give(block, a));
    }
    rig.cycle(LIMIT, a);
    stage.host.as_ref().map_or_else(|| rig.trim(), |host| host.trim_to(0)).unwrap();
    assert_eq!((rig.held_anywhere(), rig.sim.ledger().reservations), (0, 0));
    calls
}

fn no_fault() -> Fault {
    Fault::new(Calls::empty(), UNKNOWN)
}

#[test]
fn each_call_can_fail_in_turn_once_or_for_good() {
    for (script, settings, is_hosted) in every_case() {
        let run = |fault| survive(Stage::new(&settings, is_hosted), script, fault);
        for spared in 0..run(no_fault()) {
            for code in [UNKNOWN, OUT_OF_MEMORY] {
                run(Fault::new(Calls::all(), code).after(spared).once());
                run(Fault::new(lasting_faults(), code).after(spared));
            }
        }
    }
}

#[test]
fn each_call_that_builds_an_allocator_can_fail_and_leaks_nothing() {
    for (backend, calls) in
        BACKENDS.into_iter().flat_map(|it| [(it, None), (it, Some(lasting_faults()))])
    {
        for spared in 0.. {
            let sim = SimDriver::default();
            let fault = Fault::new(calls.unwrap_or(Calls::all()), UNKNOWN).after(spared);
            sim.inject(if calls.is_some() { fault } else { fault.once() });
            drop(settings(backend).simulated(&sim).build());
            let ledger = sim.ledger();
            // What the driver will never take back, it keeps: the one granule of the trial.
            assert!(
                ledger.is_empty()
                    || calls.is_some()
                        && ledger.contexts == 0
                        && ledger.physical.current <= 2 * MIB
            );
            assert_eq!(sim.violations(), [""; 0]);
            if spared > ledger.calls {
                break;
            }
        }
    }
}

#[test]
fn a_lost_context_at_any_call_makes_nothing_hang_or_panic() {
    for (script, settings, is_hosted) in every_case() {
        for spared in 0..survive(Stage::new(&settings, is_hosted), script, no_fault()) {
            let stage = Stage::new(&settings, is_hosted);
            stage
                .rig
                .sim
                .inject(Fault::new(Calls::all() - Calls::CONTEXT, ILLEGAL_ADDRESS).after(spared));
            drop(script(&stage));
            let Stage { a, b, host, rig, .. } = stage;
            rig.sim.inject(Fault::new(Calls::all() - Calls::CONTEXT, ILLEGAL_ADDRESS));
            assert!(rig.allocate(2 * LIMIT, &a.stream).is_err());
            let _ = rig.trim();
            assert_eq!(rig.audit(), Ok(()));
            drop((a, b, host, rig.into_allocator()));
        }
    }
}

#[test]
#[cfg(unix)]
fn the_scripts_make_every_call_that_the_library_has() {
    let source = include_str!("../../src/driver/sim/calls.rs");
    let mut uncalled: BTreeSet<_> = source.split('"').filter(|it| it.starts_with("cu")).collect();
    for (script, settings, is_hosted) in every_case() {
        let stage = Stage::new(&settings, is_hosted);
        let sim = stage.rig.sim.clone();
        survive(stage, script, no_fault());
        sim.functions_called().into_iter().for_each(|name| _ = uncalled.remove(name));
    }
    // The C interface, the command and buffers make these, each in one place.
    assert_eq!(
        Vec::from_iter(uncalled),
        ["cuCtxGetDevice", "cuDeviceGetName", "cuStreamWaitEvent"]
    );
}
