//! The holds against a set of users and a count for each block.

use std::collections::BTreeSet;

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::tables::Holds;
use crate::types::StreamId;

const STREAMS: u32 = 3;

#[derive(Default)]
struct Block {
    users: BTreeSet<StreamId>,
    holds: usize,
    /// That of its stream, once it has been freed.
    handle: Option<u64>,
}

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut holds, mut blocks) = (Holds::default(), <[Block; 4]>::default());
    while let Some(operation) = choices.operation(6) {
        let (at, stream) =
            (choices.below(blocks.len()), StreamId(choices.below(STREAMS as usize) as u32));
        let (id, block) = (IntervalId(at as u32), &mut blocks[at]);
        match operation {
            0 if block.handle.is_none() => {
                holds.add_user(id, stream);
                block.users.insert(stream);
            }
            1 => {
                holds.add(id);
                block.holds += 1;
            }
            2 if block.handle.is_none() => {
                let handle = *block.handle.insert(choices.below(256) as u64);
                assert_eq!(
                    BTreeSet::from_iter(holds.free(id, handle)),
                    std::mem::take(&mut block.users)
                );
                block.holds += 1;
            }
            3 => {
                let held = holds.hold_uses_of(stream);
                for (id, block) in (0..).map(IntervalId).zip(&mut blocks) {
                    let was_user = block.users.remove(&stream);
                    assert_eq!(held.iter().filter(|&&it| it == id).count(), usize::from(was_user));
                    block.holds += usize::from(was_user);
                }
            }
            4 | 5 if block.holds > 0 => {
                block.holds -= 1;
                let is_last = block.holds == 0 && block.users.is_empty();
                assert_eq!(holds.release(id), is_last.then(|| block.handle.take().unwrap_or(0)));
            }
            _ => {}
        }
        for (id, block) in (0..).map(IntervalId).zip(&blocks) {
            let is_listed = block.holds > 0 || !block.users.is_empty();
            assert_eq!((holds.contains(id), holds.count(id)), (is_listed, block.holds));
        }
        for stream in (0..STREAMS).map(StreamId) {
            assert_eq!(holds.is_user(stream), blocks.iter().any(|it| it.users.contains(&stream)));
        }
    }
}
