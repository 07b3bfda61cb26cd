//! Registration hooks. The model checks the picture that they give after every kind of step.

use std::sync::{Arc, Mutex};

use cuvmm::sim::{Calls, Fault, SimConfig, SimDriver};
use cuvmm::{Allocator, Backend, MappedRange, Observer, ObserverResult};

use crate::moves::fragment;
use crate::rig::*;
use crate::watcher::Watcher;

/// Calls a closure, which is told whether the range is coming.
struct Hook<F>(F);

impl<F: FnMut(bool, &MappedRange) -> ObserverResult + Send + 'static> Observer for Hook<F> {
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
        self.0(true, range)
    }

    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
        self.0(false, range)
    }
}

type Log = Arc<Mutex<Vec<(bool, MappedRange)>>>;

fn logger() -> (impl Observer, Log) {
    let log = Log::default();
    let copy = log.clone();
    let hook = move |is_coming, range: &MappedRange| {
        copy.lock().unwrap().push((is_coming, range.clone()));
        Ok(())
    };
    (Hook(hook), log)
}

#[test]
fn a_range_comes_with_its_chunks_and_in_granules() {
    let device = SimConfig::default().granularity(MIB, 4 * MIB);
    let cases = [
        (device, Backend::Vmm, vec![8, 8, 8], vec![4; 6]),
        (device, Backend::Fallback, vec![18], vec![4, 4, 4, 4, 2]),
        (device.driver_version(10010), Backend::Fallback, vec![18], vec![18]),
    ];
    for (device, backend, chunks, granules) in cases {
        let (rig, (observer, log)) =
            (Rig::new(device, Allocator::builder().backend(backend).chunk_size(8 * MIB)), logger());
        let _registration = rig.observe(observer);
        let address = rig.cycle(18 * MIB, &rig.lane());
        rig.trim().unwrap();
        let log = log.lock().unwrap();
        assert_eq!(Vec::from_iter(log.iter().map(|(is_coming, _)| *is_coming)), [true, false]);
        for (_, range) in log.iter() {
            let mib = |piece: std::ops::Range<u64>| (piece.end - piece.start) as usize / MIB;
            assert_eq!(range.addresses().start, address);
            assert_eq!(range.granules().last().unwrap().end, range.addresses().end);
            assert_eq!(Vec::from_iter(range.chunks().map(mib)), chunks);
            assert_eq!(Vec::from_iter(range.granules().map(mib)), granules);
        }
    }
}

#[test]
fn the_old_addresses_of_a_move_go_only_after_the_work_on_them() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let walls = fragment(&rig, &lane);
    let (observer, log) = logger();
    let _registration = rig.observe(observer);
    let gone = || log.lock().unwrap().iter().filter(|(is_coming, _)| !is_coming).count();
    let pool = rig.pool("a").build().unwrap();
    let _moved = rig.take_in(&pool, 2 * GIB, &lane);
    assert_eq!(gone(), 0);
    lane.queue.finish();
    rig.cycle(512, &lane);
    assert_eq!(gone(), walls.len());
}

#[test]
fn one_that_joins_late_hears_of_all_and_one_that_leaves_drops_all() {
    for backend in BACKENDS {
        let rig = Rig::on(backend);
        let (lane, watcher) = (rig.lane(), Watcher::new(&rig.sim));
        let _walls = fragment(&rig, &lane);
        rig.cycle(GIB, &lane);
        let registration = rig.observe(watcher.clone());
        assert_eq!(watcher.picture(), rig.sim.mappings());
        registration.check().unwrap();
        drop(registration);
        rig.cycle(2 * GIB, &lane);
        assert_eq!(watcher.picture(), []);
    }
}

#[test]
fn one_that_outlives_the_allocator_drops_all_even_if_the_memory_is_leaked() {
    for (backend, is_leaked) in BACKENDS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let sim = SimDriver::default();
        let allocator = Allocator::builder().backend(backend).simulated(&sim).build().unwrap();
        let (watcher, (observer, log)) = (Watcher::new(&sim), logger());
        let registrations = [allocator.observe(watcher.clone()), allocator.observe(observer)];
        let _block = allocator.allocate(GIB, &allocator.default_stream()).unwrap();
        sim.inject(Fault::new(if is_leaked { Calls::EVENT } else { Calls::empty() }, UNKNOWN));
        drop(allocator);
        assert_eq!((watcher.picture(), sim.ledger().is_empty()), (vec![], !is_leaked));
        assert_eq!(Arc::strong_count(&log), 1, "the observer was not dropped");
        registrations.iter().for_each(|registration| registration.check().unwrap());
    }
}

#[test]
fn one_that_fails_panics_or_calls_back_corrupts_nothing() {
    type Mishap = fn(&Allocator) -> ObserverResult;
    let mishaps: [(Mishap, _); 4] = [
        (|_| Err("no more keys".into()), "no more keys"),
        (|_| std::panic::resume_unwind(Box::new("oops")), "it panicked: oops"),
        (|allocator| std::panic::resume_unwind(Box::new(allocator.backend())), "it panicked"),
        (|allocator| Ok(allocator.trim().map(drop)?), "it used the allocator that it observes"),
    ];
    for (backend, (mishap, words)) in
        BACKENDS.into_iter().flat_map(|it| mishaps.map(|how| (it, how)))
    {
        let rig = Rig::on(backend);
        let (lane, watcher, allocator) = (rig.lane(), Watcher::new(&rig.sim), rig.clone());
        let bad = rig.observe(Hook(move |_, _: &MappedRange| mishap(&allocator)));
        let good = rig.observe(watcher.clone());
        let walls = fragment(&rig, &lane);
        rig.cycle(GIB, &lane);
        let message = bad.check().unwrap_err().to_string();
        assert!(
            message.starts_with("an observer failed at 0x") && message.ends_with(words),
            "{message}"
        );
        bad.check().unwrap();

        rig.trim().unwrap();
        assert!(bad.check().is_err() && good.check().is_ok());
        assert_eq!(watcher.picture(), rig.sim.mappings());
        walls.into_iter().for_each(|wall| rig.give(wall, &lane));
    }
}

#[test]
fn one_may_own_a_stream_of_the_allocator_and_has_its_context() {
    let rig = Rig::on(Backend::Vmm);
    let (stream, sim) = (rig.default_stream(), rig.sim.clone());
    let registration = rig.observe(Hook(move |_, _: &MappedRange| {
        let _owned = &stream;
        assert_eq!(sim.current_context(), Some(0));
        Ok(())
    }));
    rig.cycle(8, &rig.lane());
    registration.check().unwrap();
}

#[test]
fn one_that_drops_pools_or_throws_one_only_leaks_them() {
    let sim = SimDriver::default();
    let allocator = Allocator::builder().simulated(&sim).build().unwrap();
    let mut pools = Vec::from([0; 3].map(|_| allocator.pool("doomed").build().unwrap()));
    let registration = allocator.observe(Hook(move |_, _: &MappedRange| {
        let thrown = pools.pop();
        pools.clear();
        std::panic::resume_unwind(Box::new(thrown))
    }));
    let block = allocator.allocate(GIB, &allocator.default_stream()).unwrap();
    assert!(registration.check().unwrap_err().to_string().ends_with("which is now leaked"));
    allocator.free(block).unwrap();
    assert_eq!((allocator.trim().unwrap(), allocator.audit()), (GIB, Ok(())));
}
