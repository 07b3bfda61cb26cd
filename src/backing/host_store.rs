//! Where a sleeping pool's contents are kept.

use std::collections::HashMap;
use std::sync::Arc;

use crate::driver::{CopyStream, Device, Direction, HostMemory, Outcome};
use crate::units::{Address, MIB, Span};

/// Pinning is slow and holds up the driver's other callers, so it is done in pieces.
const LARGEST_SLAB: usize = 256 * MIB;

/// Pinned slabs, used as one run of bytes. They stay for the next sleep.
pub(crate) struct HostStore {
    pub stream: Arc<CopyStream>,
    slabs: Vec<HostMemory>,
    /// Each saved chunk's offset in that run, by its address.
    offsets: HashMap<Address, usize>,
    used: usize,
}

impl HostStore {
    pub fn new(device: &Arc<Device>) -> Outcome<Self> {
        let stream = CopyStream::new(device)?;
        Ok(Self { stream, slabs: Vec::new(), offsets: HashMap::new(), used: 0 })
    }

    pub fn pinned_bytes(&self) -> usize {
        self.slabs.iter().map(HostMemory::len).sum()
    }

    /// Gives each chunk a place, and pins what is lacking for that. A failure pins nothing.
    pub fn make_room(&mut self, chunks: &[Span]) -> Outcome {
        for chunk in chunks {
            self.offsets.entry(chunk.start).or_insert_with(|| {
                self.used += chunk.len();
                self.used - chunk.len()
            });
        }
        let lacking = self.used.saturating_sub(self.pinned_bytes());
        let lens = (0..lacking).step_by(LARGEST_SLAB).map(|at| LARGEST_SLAB.min(lacking - at));
        let slabs: Outcome<Vec<_>> = lens.map(|len| HostMemory::new(&self.stream, len)).collect();
        self.slabs.extend(slabs?);
        Ok(())
    }

    /// Queues copies of those of the chunks that have a place.
    pub fn copy(&self, way: Direction, chunks: &[Span]) -> Outcome {
        let placed = chunks.iter().filter_map(|&it| Some((it, *self.offsets.get(&it.start)?)));
        let placed: Vec<_> = placed.collect();
        let runs = placed
            .chunk_by(|&(low, at), &(high, next)| low.end == high.start && at + low.len() == next);
        for run in runs {
            let ((first, offset), (last, _)) = (run[0], run[run.len() - 1]);
            self.copy_run(way, Span { end: last.end, ..first }, offset)?;
        }
        Ok(())
    }

    /// These chunks are not to be restored.
    pub fn forget(&mut self, chunks: &[Span]) {
        chunks.iter().for_each(|chunk| _ = self.offsets.remove(&chunk.start));
    }

    pub fn clear(&mut self) {
        self.offsets.clear();
        self.used = 0;
    }

    fn copy_run(&self, way: Direction, span: Span, offset: usize) -> Outcome {
        let mut slab_start = 0;
        for slab in &self.slabs {
            let start = offset.max(slab_start);
            let end = (offset + span.len()).min(slab_start + slab.len());
            if start < end {
                slab.copy(
                    way,
                    Span::at(span.start + (start - offset), end - start),
                    start - slab_start,
                )?;
            }
            slab_start += slab.len();
        }
        Ok(())
    }
}
