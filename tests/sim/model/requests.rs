//! The less usual ways to ask for memory: per-thread streams, the callback, and workspaces.

use std::sync::{Arc, Mutex};

use cuvmm::Remedy;
use proptest::sample::Index;

use super::stats::Extent;
use super::{Live, Model, Origin};
use crate::rig::*;

/// For the model's compute capability.
const WORKSPACE_BYTES: usize = 4 * MIB;

/// A workspace. It keeps its lane, so it goes only when it is released.
pub struct Scratch {
    handle: usize,
    lane: Lane,
    pub extent: Extent,
}

impl Model {
    pub fn allocate_per_thread(&mut self, bytes: usize, is_elsewhere: bool) {
        if self.is_faulty {
            return;
        }
        self.has_met_other_threads |= is_elsewhere;
        let (allocator, sim, label) = (self.rig.clone(), self.rig.sim.clone(), self.last_value);
        let request = || {
            let queue = sim.per_thread_stream(0).unwrap();
            let lane = Lane { stream: allocator.stream(&queue).unwrap(), queue };
            Ok((allocator.labelled(label, || allocator.allocate(bytes, &lane.stream))?, lane))
        };
        let outcome = self.counted(|| if is_elsewhere { elsewhere(request) } else { request() });
        if let Some((block, lane)) = self.unless_full(outcome, bytes, 512) {
            self.adopt(block, lane, Origin::Shared, self.general.clone());
        }
    }

    pub fn allocate_or_evict(&mut self, lane: Lane, bytes: usize, victim: Index) {
        let victim = self.live.swap_remove(victim.index(self.live.len()));
        if !victim.home.is_asleep() {
            victim.lane.queue.check(victim.extent.address, victim.block.len(), victim.value);
        }
        let offered = Arc::new(Mutex::new(Some(victim.block)));
        let offer = offered.clone();
        self.rig.on_out_of_memory(move |allocator, _| {
            let freed = offer.lock().unwrap().take().map(|block| allocator.free(block).unwrap());
            freed.map_or(Remedy::Fail, |()| Remedy::Retry)
        });
        let outcome = self.request(bytes, 512, &lane);
        match offered.lock().unwrap().take() {
            Some(block) => self.live.push(Live { block, ..victim }),
            None => {
                self.shadow.pending.push((victim.extent, victim.home));
                // The try that the callback asked for is counted too.
                self.shadow.requests += 1;
            }
        }
        if let Some(block) = self.unless_full(outcome, bytes, 512) {
            self.adopt(block, lane, Origin::Plain, self.general.clone());
        }
    }

    pub fn multiply(&mut self, handle: usize, lane: Lane) {
        let allocator = self.rig.clone();
        let outcome =
            self.counted(|| allocator.cublas_workspace(HANDLE.wrapping_add(handle), &lane.stream));
        let Some(workspace) = self.unless_full(outcome, WORKSPACE_BYTES, 512) else { return };
        lane.queue.write(workspace.address, workspace.bytes, 0);
        match self.workspaces.iter().find(|it| it.handle == handle && it.lane.queue == lane.queue) {
            Some(known) => assert_eq!(known.extent.address, workspace.address),
            None => {
                let extent = self.measure(workspace.address, WORKSPACE_BYTES);
                self.workspaces.push(Scratch { handle, lane, extent });
            }
        }
    }

    pub fn release_workspaces(&mut self, handle: usize) {
        let released = self.rig.release_cublas_workspaces(HANDLE.wrapping_add(handle));
        let gone = Vec::from_iter(self.workspaces.extract_if(.., |it| it.handle == handle));
        assert_eq!(released, gone.len() * WORKSPACE_BYTES);
        self.shadow.pending.extend(gone.iter().map(|it| (it.extent, self.general.clone())));
    }
}
