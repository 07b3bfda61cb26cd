//! The workspaces against a grid of streams and handles.

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::tables::{CublasHandle, Workspaces};
use crate::types::{Allocation, StreamId};
use crate::units::Address;

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut table, mut grid) = (Workspaces::default(), [[None; 3]; 3]);
    while let Some(operation) = choices.operation(3) {
        let (row, column, id) =
            (choices.below(3), choices.below(3), IntervalId(choices.below(256) as u32));
        let (stream, handle) = (StreamId(row as u32), CublasHandle::Raw(column));
        if operation == 0 {
            let taken = table.take(|_, its| its == handle);
            let rows = (0..).map(StreamId).zip(&mut grid);
            assert!(rows.filter_map(|(stream, row)| Some((stream, row[column].take()?))).eq(taken));
        } else {
            let kept = table.insert(stream, handle, Allocation { id, address: Address(512) });
            assert_eq!(kept.id, *grid[row][column].get_or_insert(id));
        }
        assert_eq!(table.get(stream, handle).map(|it| it.id), grid[row][column]);
        assert_eq!(table.has_any(stream), grid[row] != [None; 3]);
    }
}
