//! A cached request, and looking, never wait for another thread's slow call.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use cuvmm::host::{Captures, Devices};
use cuvmm::sim::{SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, Contents, Pool};

use crate::rig::*;

/// Only a failure takes this long.
const PATIENCE: Duration = Duration::from_secs(20);

/// By backend.
const GETTING: [&str; 2] = ["cuMemCreate", "cuMemAlloc"];
const GIVING: [&str; 2] = ["cuMemUnmap", "cuMemFree"];

/// A stream with cached blocks in the general pool and in a named one.
struct Bystander {
    lane: Lane,
    pool: Pool,
}

impl Bystander {
    fn new(rig: &Rig) -> Self {
        let (lane, pool) = (rig.lane(), rig.pool("bystander").build().unwrap());
        // These keep the chunks from a trim.
        let _kept =
            [rig.allocate(8, &lane.stream).unwrap(), pool.allocate(8, &lane.stream).unwrap()];
        Self { lane, pool }
    }

    fn work(&self) {
        let (allocator, stream) = (self.pool.allocator(), &self.lane.stream);
        allocator.free(allocator.allocate(KIB, stream).unwrap()).unwrap();
        allocator.free(self.pool.allocate(KIB, stream).unwrap()).unwrap();
        assert_eq!(self.pool.stats().allocation.current, 1);
        assert!(allocator.stats().allocation.all.current >= 2);
        assert!(allocator.snapshot().segments.len() >= 2);
        allocator.configure("history:0").unwrap();
    }
}

/// Runs `quick` between `stall` and `resume`, which are about `slow`.
#[track_caller]
fn assert_overtakes(
    slow: impl FnOnce() + Send,
    stall: impl FnOnce(),
    quick: impl FnOnce() + Send,
    resume: impl FnOnce(),
) {
    let (was_served, was_stalled) = thread::scope(|scope| {
        let (slow, (done, is_done)) = (scope.spawn(slow), mpsc::channel());
        stall();
        scope.spawn(move || (quick(), done.send(())));
        let outcome = (is_done.recv_timeout(PATIENCE).is_ok(), !slow.is_finished());
        resume();
        outcome
    });
    assert!(was_served && was_stalled, "served: {was_served}, stalled: {was_stalled}");
}

#[track_caller]
fn assert_served_in(
    calls: [&'static str; 2],
    rig: &Rig,
    bystander: &Bystander,
    slow: impl FnOnce() + Send,
) {
    let ((reached, is_reached), (open, opened)) = (mpsc::channel(), mpsc::channel::<()>());
    let call = calls[usize::from(rig.backend() == Backend::Fallback)];
    rig.sim.before_next(call, move || _ = (reached.send(()), opened.recv()));
    let stall = || is_reached.recv_timeout(PATIENCE).unwrap();
    assert_overtakes(slow, stall, || bystander.work(), || drop(open));
}

#[track_caller]
fn assert_served_behind(stalled: &Lane, slow: impl FnOnce() + Send, quick: impl FnOnce() + Send) {
    stalled.queue.pause();
    let stall = || thread::sleep(Duration::from_millis(100));
    assert_overtakes(slow, stall, quick, || stalled.queue.resume());
}

#[test]
fn no_kind_of_growth_holds_up_a_cached_request() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (bystander, lane) = (Bystander::new(&rig), rig.lane());
        let shared =
            rig.pool("a").exportable(backend == Backend::Vmm && cfg!(unix)).build().unwrap();
        let growths: [&(dyn Fn() + Sync); 4] = [
            &|| _ = rig.take(GIB, &lane),
            &|| _ = rig.take_in(&shared, GIB, &lane),
            &|| _ = rig.cublas_workspace(HANDLE, &lane.stream).unwrap(),
            &|| _ = rig.graph_of(&lane, || rig.cycle(GIB, &lane)),
        ];
        growths.into_iter().for_each(|slow| assert_served_in(GETTING, &rig, &bystander, slow));
    }
}

#[test]
fn giving_memory_back_does_not_hold_up_a_cached_request() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (bystander, lane, pool) =
            (Bystander::new(&rig), rig.lane(), rig.pool("a").build().unwrap());
        rig.cycle(GIB, &lane);
        assert_served_in(GIVING, &rig, &bystander, || _ = rig.trim().unwrap());
        rig.give(rig.take_in(&pool, GIB, &lane), &lane);
        assert_served_in(GIVING, &rig, &bystander, || _ = pool.trim().unwrap());
        if backend == Backend::Vmm {
            let _block = rig.take_in(&pool, GIB, &lane);
            assert_served_in(GIVING, &rig, &bystander, || sleep(&pool, Contents::Save).unwrap());
            assert_served_in(GETTING, &rig, &bystander, || pool.wake().unwrap());
        }
    }
}

/// `cuMemFree` waits for the whole device.
#[test]
fn a_wait_for_the_gpu_does_not_hold_up_a_cached_request() {
    for backend in BACKENDS {
        let rig = Rig::with(Allocator::builder().backend(backend).limit(3 * GIB));
        let (bystander, [busy, other]) = (Bystander::new(&rig), [0; 2].map(|_| rig.lane()));
        rig.cycle(2 * GIB, &busy);
        assert_served_behind(&busy, || _ = rig.cycle(2 * GIB, &other), || bystander.work());
        assert_served_behind(&other, || _ = rig.trim().unwrap(), || bystander.work());
        if backend == Backend::Fallback {
            rig.cycle(GIB, &other);
            other.queue.finish();
            let _work = rig.take(8, &busy);
            assert_served_behind(&busy, || _ = rig.trim().unwrap(), || bystander.work());
        }
    }
}

#[test]
fn a_stream_that_keeps_reusing_its_cache_does_not_starve_another() {
    let rig = Rig::with(Allocator::builder().limit(3 * GIB));
    let (bystander, [busy, needy]) = (Bystander::new(&rig), [0; 2].map(|_| rig.lane()));
    rig.cycle(2 * GIB, &busy);
    busy.queue.pause();
    let mut waits = rig.sim.ledger().waits;
    let is_set_aside = thread::scope(|scope| {
        let needy = scope.spawn(|| rig.allocate(2 * GIB, &needy.stream).unwrap());
        // Each time that it waits, there is new work on the memory before the old has run.
        let is_set_aside = (0..1000).any(|_| {
            while rig.sim.ledger().waits == waits {
                thread::yield_now();
            }
            waits = rig.sim.ledger().waits;
            if rig
                .snapshot()
                .segments
                .iter()
                .flat_map(|it| &it.blocks)
                .all(|it| it.size < GIB || it.stream.is_none())
            {
                return true;
            }
            let older = busy.queue.queued();
            let block = rig.allocate(2 * GIB, &busy.stream).unwrap();
            busy.queue.write(block.address(), block.len(), 1);
            rig.free(block).unwrap();
            busy.queue.advance(older);
            false
        });
        bystander.work();
        busy.queue.resume();
        assert_eq!(needy.join().unwrap().len(), 2 * GIB);
        is_set_aside
    });
    assert!(is_set_aside);
}

#[test]
fn one_device_never_waits_for_another() {
    let (sim, devices) = (SimDriver::new(SimConfig::default().devices(2)), Devices::new());
    let [(near, lane), (far, far_lane)] = [0, 1].map(|ordinal| {
        let host = devices.open(ordinal, Allocator::builder().simulated(&sim)).unwrap();
        (host, introduce(host, sim.stream(ordinal).unwrap()).unwrap())
    });
    let abandon_graph = |host: &cuvmm::host::Hosted, lane: &Lane| {
        let mut graphs = Captures::new(host.pool("graph").build().unwrap());
        graphs.begin(&lane.stream).unwrap();
        lane.queue.begin_capture();
        let block = host.allocate(GIB, &lane.stream).unwrap();
        let address = block.address();
        assert!(host.free(block).is_ok() && lane.queue.end_capture());
        devices.end_capture(&mut graphs).unwrap();
        lane.queue.write(address, GIB, 1);
        devices.end_graphs(host, graphs, true);
    };
    abandon_graph(near, &lane);
    let quick = || {
        abandon_graph(far, &far_lane);
        assert_eq!(far.trim_to(0).unwrap(), GIB);
    };
    assert_served_behind(&lane, || assert_eq!(near.trim_to(0).unwrap(), GIB), quick);
    [(near, &lane), (far, &far_lane)]
        .into_iter()
        .for_each(|(host, lane)| forget(host, lane).unwrap());
    assert_eq!(sim.violations(), [""; 0]);
}
