//! The epochs against lists of the frees that wait for a fence.

use std::collections::VecDeque;

use super::choices::Choices;
use crate::tables::Epochs;
use crate::types::{Epoch, StreamId};

pub(super) fn run(choices: &mut Choices<'_>) {
    let mut epochs = Epochs::default();
    let mut streams = <[(Option<Epoch>, VecDeque<Epoch>); 3]>::default();
    while let Some(operation) = choices.operation(3) {
        let at = choices.below(streams.len());
        let (stream, (unfenced, fenced)) = (StreamId(at as u32), &mut streams[at]);
        epochs.add_stream(stream);
        match operation {
            0 => {
                let epoch = epochs.note_free(stream);
                assert!(*unfenced.get_or_insert(epoch) == epoch && !fenced.contains(&epoch));
            }
            1 => {
                assert_eq!(epochs.end(stream), *unfenced);
                fenced.extend(unfenced.take());
            }
            _ => fenced.pop_front().into_iter().for_each(|_| epochs.note_passed(stream)),
        }
        assert_eq!((epochs.unfenced(stream), epochs.fenced(stream)), (*unfenced, fenced.len()));
    }
}
