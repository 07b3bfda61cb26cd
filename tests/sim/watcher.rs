//! An observer that keeps a picture of the mappings, and checks each piece of news as it comes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cuvmm::sim::SimDriver;
use cuvmm::{MappedRange, Observer, ObserverResult};

#[derive(Clone)]
pub struct Watcher {
    sim: SimDriver,
    /// The start and end of each chunk.
    chunks: Arc<Mutex<BTreeMap<u64, u64>>>,
}

impl Watcher {
    pub fn new(sim: &SimDriver) -> Self {
        Self { sim: sim.clone(), chunks: Arc::default() }
    }

    pub fn picture(&self) -> Vec<Range<u64>> {
        self.chunks.lock().unwrap().iter().map(|(&start, &end)| start..end).collect()
    }

    fn assert_mapped(&self, range: &MappedRange) {
        let mappings = self.sim.mappings();
        let is_mapped = |chunk: Range<u64>| {
            mappings
                .binary_search_by_key(&(chunk.start, chunk.end), |it| (it.start, it.end))
                .is_ok()
        };
        assert!(range.chunks().all(is_mapped), "it is not mapped now");
    }
}

impl Observer for Watcher {
    fn mapped(&mut self, range: &MappedRange) -> ObserverResult {
        self.assert_mapped(range);
        let mut chunks = self.chunks.lock().unwrap();
        assert!(range.chunks().all(|chunk| chunks.insert(chunk.start, chunk.end).is_none()));
        Ok(())
    }

    fn unmapping(&mut self, range: &MappedRange) -> ObserverResult {
        self.assert_mapped(range);
        let mut chunks = self.chunks.lock().unwrap();
        assert!(range.chunks().all(|chunk| chunks.remove(&chunk.start) == Some(chunk.end)));
        Ok(())
    }
}
