//! The live blocks, grouped by where they were allocated.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::{BlockState, Frame, Origin, Snapshot};
use crate::error::Group;

const MOST_GROUPS: usize = 5;

impl Snapshot {
    /// By the place that `named` gives for a block's address, or else by the innermost label or function.
    /// There are none if no block has a place.
    pub(crate) fn largest_groups(&self, named: impl Fn(u64) -> Option<String>) -> Vec<Group> {
        let blocks = self.segments.iter().flat_map(|segment| &segment.blocks);
        let (mut places, mut functions) = (HashMap::<&Origin, _>::new(), HashMap::new());
        let live = blocks.filter(|block| block.state == BlockState::Allocated).map(|block| {
            let first = || block.origin.frames_with(&mut functions).first().map(describe_frame);
            let own = || places.entry(&block.origin).or_insert_with(first).clone();
            (named(block.address).or_else(own), block.size)
        });
        largest_groups(live)
    }
}

/// Each block comes with its place, if that is known, and its bytes.
pub(crate) fn largest_groups(blocks: impl Iterator<Item = (Option<String>, usize)>) -> Vec<Group> {
    let mut sums = BTreeMap::<_, (usize, usize)>::new();
    for (place, bytes) in blocks {
        let sum = sums.entry(place).or_default();
        *sum = (sum.0 + 1, sum.1.saturating_add(bytes));
    }
    if sums.keys().all(Option::is_none) {
        return Vec::new();
    }
    let mut groups = Vec::from_iter(sums.into_iter().map(|(place, (blocks, bytes))| Group {
        place: place.unwrap_or("an unknown place".into()),
        blocks,
        bytes,
    }));
    groups.sort_by_key(|group| Reverse(group.bytes));
    groups.truncate(MOST_GROUPS);
    groups
}

pub(crate) fn describe_frame(Frame { name, file, line }: &Frame) -> String {
    if file.is_empty() {
        format!("{name:?}")
    } else {
        format!("{name:?} at {}:{line}", file.escape_debug())
    }
}
