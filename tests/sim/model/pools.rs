//! Pools, their sleep and their exports in the model.

use std::cell::Cell;
use std::rc::Rc;

use cuvmm::{Backend, Contents, Error, Export, Pool, PoolBuilder, Rdma, Registration, Snapshot};
use proptest::sample::Index;

use super::steps::{LANES, PoolStep, Terms};
use super::{Model, Origin};
use crate::rig::*;
use crate::watcher::Watcher;

/// What a pool's blocks share. The general pools have one that never changes.
#[derive(Clone, Default)]
pub struct Home(Rc<Facts>);

#[derive(Default)]
struct Facts {
    is_exportable: bool,
    is_asleep: Cell<bool>,
    has_lost_contents: Cell<bool>,
}

pub struct Named {
    pub pool: Pool,
    pub home: Home,
    pub terms: Terms,
    /// Its graphs must not run side by side.
    pub lane: Lane,
    observer: Option<(Watcher, Registration)>,
}

pub struct Exported {
    export: Export,
    home: Home,
    value: u64,
    pub size: usize,
}

impl Home {
    pub fn is_asleep(&self) -> bool {
        self.0.is_asleep.get()
    }

    pub fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Model {
    pub fn perform_on_pool(&mut self, which: Index, step: PoolStep) {
        let named = (!self.pools.is_empty()).then(|| which.index(self.pools.len()));
        let graphs = self.graphs.iter().map(|it| (it.graph.pool().clone(), it.home.clone()));
        let all = self.pools.iter().map(|it| (it.pool.clone(), it.home.clone())).chain(graphs);
        let all: Vec<_> = all.collect();
        let any = (!all.is_empty()).then(|| which.get(&all));
        match (step, named, any) {
            (PoolStep::Open(terms), ..) if self.pools.len() < 3 => self.open_pool(terms),
            (PoolStep::Close, Some(at), _) if self.may_drop(&self.pools[at].pool) => {
                self.pools.swap_remove(at);
            }
            (PoolStep::Allocate { lane, bytes }, Some(at), _) => self.allocate_in(at, lane, bytes),
            (PoolStep::Trim, _, Some((pool, _))) => assert!(pool.trim().is_ok() || self.is_faulty),
            (PoolStep::Sleep(contents), _, Some((pool, home))) => self.sleep(pool, home, contents),
            (PoolStep::Wake, _, Some((pool, home))) => self.wake(pool, home),
            (PoolStep::ReleaseHostMemory, _, Some((pool, home))) if self.may_drop(pool) => {
                let pinned = pool.stats().host_bytes.current;
                assert_eq!(pool.release_host_memory().ok(), (!home.is_asleep()).then_some(pinned));
                assert!(home.is_asleep() || pool.stats().host_bytes.current == 0);
            }
            (PoolStep::Observe, Some(at), _) => {
                let (Named { pool, observer, .. }, new) =
                    (&mut self.pools[at], Watcher::new(&self.rig.sim));
                match observer.take() {
                    Some((watcher, registration)) => {
                        drop(registration);
                        assert_eq!(watcher.picture(), []);
                    }
                    None => *observer = Some((new.clone(), pool.observe(new))),
                }
            }
            (PoolStep::Export, ..) => self.export(which),
            (PoolStep::Import, ..) if !self.exports.is_empty() && !self.is_faulty => {
                self.import(which)
            }
            (PoolStep::EndExport, ..) if !self.exports.is_empty() => {
                self.exports.swap_remove(which.index(self.exports.len()));
            }
            _ => {}
        }
    }

    /// Pinned memory is leaked if the driver won't say that its copies have run.
    pub fn may_drop(&self, pool: &Pool) -> bool {
        !self.is_faulty || pool.stats().host_bytes.current == 0
    }

    /// The next growth waits for the copies of a sleep or a waking whose own wait failed.
    pub fn may_owe_a_wait(&self) -> bool {
        self.was_faulty && self.rig.sim.ledger().copied_bytes > 0
    }

    pub fn read_from_peer(&mut self, which: Index) {
        let live = which.get(&self.live);
        if self.rig.allow_peer(1).inspect_err(|_| assert!(self.is_faulty)).is_ok()
            && !live.home.is_asleep()
        {
            let reader = self.rig.sim.stream(1).unwrap();
            self.rig.sim.finish_all();
            reader.check(live.block.address(), live.block.len(), live.value);
            reader.finish();
        }
    }

    pub fn check_pools(&self, Snapshot { segments, .. }: &Snapshot) {
        for Named { pool, home, terms, observer, .. } in &self.pools {
            let own = segments.iter().filter(|it| it.pool_name.as_deref() == Some(pool.name()));
            let live = self.live.iter().filter(|it| it.home.is(home) && !home.is_asleep());
            let (stats, held) = (pool.stats(), own.clone().map(|it| it.size).sum::<usize>());
            assert_eq!(stats.reserved_bytes.current, held);
            assert_eq!(stats.allocation.current, live.clone().count());
            assert_eq!(
                stats.allocated_bytes.current,
                live.clone().map(|it| it.extent.size).sum::<usize>()
            );
            assert!(stats.reserved_bytes.peak <= terms.limit.unwrap_or(usize::MAX));
            assert!(own.clone().all(|it| it.is_kept || !terms.is_kept));
            let is_own = |at: u64| {
                own.clone().any(|it| (it.address..it.address + it.size as u64).contains(&at))
            };
            assert!(live.clone().all(|it| is_own(it.block.address())));
            if let Some((watcher, registration)) = observer {
                registration.check().unwrap();
                let picture = watcher.picture();
                let is_heard = |at: u64| picture.iter().any(|chunk| chunk.contains(&at));
                assert!(segments.iter().all(|it| is_heard(it.address) == is_own(it.address)));
            }
        }
    }

    fn open_pool(&mut self, terms @ Terms { is_exportable, rdma, is_kept, limit }: Terms) {
        self.last_value += 1;
        let builder = self.rig.pool(&self.last_value.to_string());
        let builder = rdma.into_iter().fold(builder.exportable(is_exportable), PoolBuilder::rdma);
        let builder = limit.into_iter().fold(builder.keep_in_place(is_kept), PoolBuilder::limit);
        let is_possible =
            self.machine.backend == Backend::Vmm || !is_exportable && rdma != Some(Rdma::Required);
        match builder.build() {
            Ok(pool) => {
                assert!(is_possible);
                let home = Home(Rc::new(Facts { is_exportable, ..Facts::default() }));
                let lane = self.lanes[self.last_value as usize % LANES].clone();
                self.pools.push(Named { pool, home, terms, lane, observer: None });
            }
            Err(Error::Unsupported(_)) => assert!(!is_possible),
            Err(error) => assert!(self.is_faulty, "{error}"),
        }
    }

    fn allocate_in(&mut self, at: usize, lane: usize, bytes: usize) {
        let (Named { pool, home, terms, .. }, lane) = (&self.pools[at], self.lanes[lane].clone());
        let (pool, home, limit) = (pool.clone(), home.clone(), terms.limit);
        let may_be_isolated = terms.is_exportable || terms.rdma.is_some();
        match self.counted(|| pool.allocate(bytes, &lane.stream)) {
            Ok(block) => {
                assert!(!home.is_asleep());
                self.adopt(block, lane, Origin::Plain, home);
            }
            Err(Error::Asleep(_)) => assert!(home.is_asleep()),
            Err(Error::OutOfMemory(_) | Error::Driver(_)) if self.is_faulty => {}
            Err(Error::OutOfMemory(figures)) => {
                let needed = self.machine.rounded(bytes) + 2 * self.machine.granule;
                assert_eq!(figures.pool.as_ref().map(|it| it.limit), limit);
                let is_within =
                    limit.is_none_or(|it| pool.stats().reserved_bytes.current + needed <= it);
                if is_within && !(may_be_isolated && self.machine.overflow > 0) {
                    self.assert_truly_full(&figures, bytes, 512);
                }
            }
            Err(error) => panic!("{error}"),
        }
    }

    fn sleep(&mut self, pool: &Pool, home: &Home, contents: Contents) {
        // A graph would miss the older blocks that it reads.
        if contents == Contents::Discard && self.graphs.iter().any(|it| !it.older.is_empty()) {
            return;
        }
        let (held, outcome) = (pool.stats().reserved_bytes.current, sleep(pool, contents));
        let is_exported = self.exports.iter().any(|it| it.home.is(home));
        match outcome {
            Ok(()) => assert!(
                pool.stats().reserved_bytes.current == 0 && !is_exported && pool.is_asleep()
            ),
            Err(Error::Unsupported(_)) => assert_eq!(self.machine.backend, Backend::Fallback),
            Err(Error::Pool { .. }) => assert!(is_exported),
            Err(error) => assert!(self.is_faulty, "{error}"),
        }
        if contents == Contents::Discard && pool.stats().reserved_bytes.current < held {
            home.0.has_lost_contents.set(true);
        }
        self.note_state(pool, home);
    }

    fn wake(&mut self, pool: &Pool, home: &Home) {
        let (held, waited) =
            (pool.stats().reserved_bytes.current, self.shadow.requests_that_waited);
        let outcome = self.counted(|| pool.wake());
        // It waits for its own copies, short of memory or not.
        self.shadow.requests_that_waited = waited;
        assert_eq!(outcome.is_err(), pool.is_asleep());
        assert!(outcome.is_ok() || pool.stats().reserved_bytes.current == held);
        match outcome {
            Err(Error::OutOfMemory(figures)) if !self.is_faulty => {
                assert!(self.most_pinned() + figures.requested > self.machine.capacity());
            }
            outcome => assert!(outcome.is_ok() || self.is_faulty),
        }
        self.note_state(pool, home);
    }

    fn note_state(&mut self, pool: &Pool, home: &Home) {
        home.0.is_asleep.set(pool.is_asleep());
        self.shadow.accept_rises(&self.rig.stats());
        if !home.is_asleep() && home.0.has_lost_contents.take() {
            for live in self.live.iter().filter(|live| live.home.is(home)) {
                live.lane.queue.write(live.block.address(), live.block.len(), live.value);
            }
        }
    }

    fn export(&mut self, which: Index) {
        let mut candidates: Vec<_> =
            self.live.iter_mut().filter(|it| it.origin != Origin::Graph).collect();
        candidates.sort_by_key(|live| !live.home.0.is_exportable);
        let at = which.index(candidates.len().clamp(1, 4));
        let Some(live) = candidates.get_mut(at) else { return };
        match self.rig.export(&live.block) {
            Ok(export) => {
                assert!(
                    (live.home.0.is_exportable || self.was_exportable) && !live.home.is_asleep()
                );
                live.origin = Origin::Shared;
                let (home, value, size) = (live.home.clone(), live.value, live.extent.size);
                self.exports.push(Exported { export, home, value, size });
            }
            Err(Error::NotExportable(_) | Error::Unsupported(_)) => {
                assert!(!live.home.0.is_exportable)
            }
            Err(Error::Asleep(_)) => assert!(live.home.is_asleep()),
            Err(error) => assert!(self.is_faulty, "{error}"),
        }
    }

    /// The block may have been freed long ago, and must still hold its value.
    fn import(&mut self, which: Index) {
        let (Exported { export, value, .. }, lane) =
            (which.get(&self.exports), which.get(&self.lanes));
        self.rig.sim.finish_all();
        let import =
            self.rig.import(export.description(), &export.descriptors(), &lane.stream).unwrap();
        self.shadow.imported_chunks += export.descriptors().len() as u64;
        lane.queue.check(import.address(), import.len(), *value);
        lane.queue.finish();
        drop(import);
        // Only a trim or a shortage fences another thread's per-thread stream.
        if self.has_met_other_threads {
            self.rig.trim_to(usize::MAX).unwrap();
        }
    }
}
