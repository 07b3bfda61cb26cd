//! The locking under a model checker, which may switch threads at every lock and driver call:
//! `RUSTFLAGS='--cfg shuttle' cargo test --features sim --test threads --target-dir target/shuttle`.
//!
//! `SCHEDULES` sets how many are tried of each kind. A deadlock is a failure too.

#![cfg(shuttle)]

// Other tests use the rest of these files.
#[allow(dead_code)]
#[path = "sim/rig.rs"]
mod rig;
#[allow(dead_code)]
#[path = "sim/watcher.rs"]
mod watcher;

use std::sync::Arc;
use std::time::Duration;

use cuvmm::sim::{Calls, Fault};
use cuvmm::{Allocator, Backend, Contents, Error, Remedy};
use shuttle::rand::{Rng, thread_rng};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::sync::Mutex;
use shuttle::{Config, MaxSteps, Runner, thread};

use self::rig::*;
use self::watcher::Watcher;

type Part = fn(&Rig);

/// Two gaps and a request that needs both, under queued work.
fn moves(rig: &Rig) {
    let lane = rig.lane();
    let [low, wall, high] = [0; 3].map(|_| unless_full(rig.try_take(4 * MIB, &lane)));
    let give = |block: Option<_>| block.into_iter().for_each(|block| rig.give(block, &lane));
    [low, high].into_iter().for_each(give);
    give(unless_full(rig.try_take(8 * MIB, &lane)));
    give(wall);
}

fn shares(rig: &Rig) {
    let (home, user) = (rig.thread_lane(), rig.lane());
    if let Some(block) = unless_full(rig.try_take(10 * MIB, &home)) {
        rig.share(&block, &home, &user);
        rig.give(block, &home);
    }
}

fn looks_and_trims(rig: &Rig) {
    let registration = rig.observe(Watcher::new(&rig.sim));
    for _ in 0..2 {
        let stats = rig.stats();
        assert!(stats.active_bytes.all.current <= stats.reserved_bytes.all.current);
        rig.trim().unwrap();
    }
    registration.check().unwrap();
}

fn captures(rig: &Rig) {
    let lane = rig.lane();
    let work = || unless_full(rig.try_take(4 * MIB, &lane)).map(|block| rig.give(block, &lane));
    launch(&rig.graph_of(&lane, work).0);
}

fn sleeps(rig: &Rig) {
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let Some(block) = unless_full(pool.allocate(4 * MIB, &lane.stream)) else { return };
    lane.queue.write(block.address(), block.len(), block.address());
    let slept = sleep(&pool, Contents::Save);
    assert!(matches!(slept, Ok(()) | Err(Error::Capture(_) | Error::Unsupported(_))));
    match unless_full(pool.wake()) {
        Some(()) => rig.give(block, &lane),
        None => rig.free(block).unwrap(),
    }
}

/// Cached blocks and short-lived streams, which go on beside another thread's growth.
fn churns(rig: &Rig) {
    let lane = rig.lane();
    let Some(neighbour) = unless_full(rig.try_take(8, &lane)) else { return };
    let last = [0; 6].map(|_| unless_full(rig.try_take(KIB, &rig.lane())));
    for block in last.into_iter().flatten() {
        unless_full(rig.try_take(KIB, &lane)).into_iter().for_each(|it| rig.give(it, &lane));
        rig.free(block).unwrap();
    }
    rig.give(neighbour, &lane);
}

/// Some growth has to give its claims back.
fn fails(rig: &Rig) {
    rig.sim
        .inject(Fault::new(Calls::MAP, OUT_OF_MEMORY).after(thread_rng().gen_range(0..8)).once());
}

fn unless_full<T>(outcome: cuvmm::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| assert!(matches!(error, Error::OutOfMemory(_)), "{error}")).ok()
}

/// Runs the parts at once, under a limit that they reach, with a callback that has a block to free.
fn run(backend: Backend, parts: &[Part]) {
    let rig = Arc::new(Rig::with(Allocator::builder().backend(backend).limit(24 * MIB)));
    let ballast = Arc::new(Mutex::new(Some(rig.take(8 * MIB, &rig.lane()))));
    let spare = ballast.clone();
    rig.on_out_of_memory(move |allocator, _| {
        let freed = spare.lock().unwrap().take().map(|block| allocator.free(block).unwrap());
        allocator.trim().unwrap();
        freed.map_or(Remedy::Fail, |()| Remedy::Retry)
    });
    let threads = parts.iter().map(|&part| (part, rig.clone()));
    let threads = Vec::from_iter(threads.map(|(part, rig)| {
        thread::spawn(move || {
            // Any step of one part must be able to meet any step of another.
            (0..thread_rng().gen_range(0..400)).for_each(|_| thread::sleep(Duration::ZERO));
            part(&rig);
        })
    }));
    threads.into_iter().for_each(|thread| thread.join().unwrap());

    ballast.lock().unwrap().take().into_iter().for_each(|block| rig.free(block).unwrap());
    rig.trim().unwrap();
    assert!(rig.held() == 0 && rig.peak() <= 24 * MIB);
}

/// It is one test because a few of the library's locks are the whole process's.
#[test]
fn no_schedule_deadlocks_corrupts_or_leaks() {
    const CASTS: [&[Part]; 3] = [
        &[moves, moves, shares, looks_and_trims],
        &[captures, sleeps, sleeps, moves],
        &[moves, churns, shares, fails],
    ];
    let count = std::env::var("SCHEDULES").map_or(300, |text| text.parse().unwrap());
    let mut config = Config::new();
    (config.stack_size, config.max_steps) = (1 << 20, MaxSteps::FailAfter(10_000_000));
    for (backend, parts) in BACKENDS.into_iter().flat_map(|it| CASTS.map(|parts| (it, parts))) {
        let case = move || run(backend, parts);
        Runner::new(RandomScheduler::new_from_seed(1, count), config.clone()).run(case);
        Runner::new(PctScheduler::new_from_seed(1, 4, count), config.clone()).run(case);
    }
}
