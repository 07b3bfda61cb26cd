//! Undoing a snapshot's history, as PyTorch's viewer does.

use std::collections::BTreeMap;

use cuvmm::{Action, BlockState, Snapshot};

/// Each entry must fit the state after it, and every block lie in a segment at every step.
pub fn check(snapshot: &Snapshot) {
    let segments = snapshot.segments.iter();
    let mut mapped =
        Vec::from_iter(segments.clone().map(|it| it.address..it.address + it.size as u64));
    let blocks = segments.flat_map(|it| &it.blocks).filter(|it| it.state != BlockState::Free);
    let mut blocks =
        BTreeMap::from_iter(blocks.map(|it| (it.address, (it.requested_size, it.state))));
    for entry in snapshot.history.iter().rev() {
        let (start, end) = (entry.address, entry.address + entry.size as u64);
        let holder = mapped.iter().position(|range| range.start <= start && end <= range.end);
        let [allocated, pending] =
            [BlockState::Allocated, BlockState::PendingFree].map(|it| (entry.size, it));
        match entry.action {
            Action::Alloc => assert_eq!(blocks.remove(&start), Some(allocated)),
            Action::FreeRequested => assert_eq!(blocks.insert(start, allocated), Some(pending)),
            Action::FreeCompleted => {
                assert!(holder.is_some() && blocks.insert(start, pending).is_none())
            }
            Action::Map => {
                let below_end = blocks.range(..end).next_back();
                assert!(
                    below_end.is_none_or(|(address, (size, _))| address + *size as u64 <= start)
                );
                let around = mapped.swap_remove(holder.unwrap());
                mapped.extend(
                    [around.start..start, end..around.end].into_iter().filter(|it| !it.is_empty()),
                );
            }
            Action::Unmap => {
                let mut whole = start..end;
                for touching in
                    mapped.extract_if(.., |range| range.start <= end && start <= range.end)
                {
                    assert!(touching.start == end || touching.end == start);
                    whole = whole.start.min(touching.start)..whole.end.max(touching.end);
                }
                mapped.push(whole);
            }
            _ => {}
        }
    }
}
