//! What the model asks of overflow and of a rebalance.

use std::ops::Range;

use cuvmm::{Backend, BlockState, Error};

use super::Model;
use crate::rig::*;
use crate::watcher::Watcher;

impl Model {
    /// For a new block. A chunk's worth may be left on the device, where an older alias has served.
    pub fn check_device_came_first(&self, address: u64, len: usize) {
        let (sim, snapshot) = (&self.rig.sim, self.rig.snapshot());
        if sim.host_bytes_in(address, len) == 0 || self.was_faulty || self.has_changed_flags {
            return;
        }
        let segments = snapshot.segments.iter().filter(|it| !it.is_kept);
        let runs = segments.flat_map(|it| it.blocks.chunk_by(|low, high| low.state == high.state));
        let free = runs.filter(|run| run[0].state == BlockState::Free).map(|run| {
            run[0].address..run[0].address + run.iter().map(|it| it.size as u64).sum::<u64>()
        });
        let (free, mappings) = (Vec::from_iter(free), sim.mappings());
        let is_free =
            |it: &&Range<u64>| free.iter().any(|run| run.start <= it.start && it.end <= run.end);
        let on_device =
            mappings.iter().filter(is_free).filter(|it| sim.host_bytes_in(it.start, 1) == 0);
        let idle = on_device.map(|it| (it.end - it.start) as usize).sum::<usize>();
        let unused = (idle + self.machine.usable()).saturating_sub(self.rig.held());
        assert!(unused <= self.machine.largest_chunk() + self.machine.granule, "{unused}");
    }

    pub fn rebalance(&mut self, is_observed: bool) {
        let before = self.rig.sim.physical_starts();
        if !is_observed {
            self.registration = None;
        }
        self.shadow.has_rebalanced = true;
        match rebalance(&self.rig) {
            Ok(()) if is_observed => {
                assert!(self.rig.sim.physical_starts().iter().all(|it| before.contains(it)));
            }
            Ok(()) => self.check_stranded(),
            Err(Error::Unmapped(_)) => {
                assert!(std::mem::take(&mut self.is_faulty));
                self.rig.sim.clear_faults();
                rebalance(&self.rig).unwrap();
            }
            Err(error) => assert!(self.is_faulty, "{error}"),
        }
        // A copy whose wait has failed may still read, and is then thrown away.
        self.rig.sim.finish_all();
        if !is_observed {
            self.watcher = Watcher::new(&self.rig.sim);
            self.registration = Some(self.rig.observe(self.watcher.clone()));
        }
        for live in self.awake().filter(|it| it.origin != super::Origin::Graph) {
            live.lane.queue.check(live.block.address(), live.block.len(), live.value);
        }
    }

    /// Each end of a block strands less than a granule.
    fn check_stranded(&self) {
        let snapshot = self.rig.snapshot();
        let is_plain = snapshot.segments.iter().all(|it| it.pool == 0) && self.exports.is_empty();
        if is_plain && self.machine.backend == Backend::Vmm && !self.was_faulty {
            let stats = self.rig.stats();
            let most = 2 * stats.active.all.current * self.machine.granule;
            assert!(stats.inactive_split_bytes.all.current <= most);
        }
    }
}
