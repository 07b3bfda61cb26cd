//! The alias table against a list of aliases.

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::tables::{AliasTable, Slot};
use crate::types::{AliasId, ChunkId};
use crate::units::{Address, Span};

const CHUNKS: u32 = 8;

struct Alias {
    id: AliasId,
    span: Span,
    chunks: Vec<ChunkId>,
    has_block: bool,
    is_broken: bool,
    is_retired: bool,
}

pub(super) fn run(choices: &mut Choices<'_>) {
    // The list is in the order of use.
    let (mut table, mut all, mut start) = (AliasTable::default(), Vec::<Alias>::new(), Address(0));
    while let Some(operation) = choices.operation(7) {
        let (chunk, at) =
            (ChunkId(choices.below(CHUNKS as usize) as u32), choices.below(all.len() + 1));
        let is_needed = all.iter().any(|it| it.has_block && it.chunks == [chunk]);
        match (operation, all.get_mut(at)) {
            (0 | 1, _) => {
                let chunks =
                    (0..CHUNKS).map(ChunkId).filter(|&it| it == chunk || choices.below(4) == 0);
                let (chunks, whole) = (Vec::from_iter(chunks), start);
                let slot = |(index, &chunk)| Slot { span: Span::at(whole + index, 1), chunk };
                let span = Span::at(whole, chunks.len());
                let id = table.insert(
                    span,
                    IntervalId(0),
                    chunks.iter().enumerate().map(slot).collect(),
                );
                table.occupy(id, vec![IntervalId(0)]);
                all.push(Alias {
                    id,
                    span,
                    chunks,
                    has_block: true,
                    is_broken: false,
                    is_retired: false,
                });
                start = span.end;
            }
            (2 | 3, Some(alias)) if alias.has_block => {
                assert_eq!(table.vacate(alias.id, None), [IntervalId(0)]);
                alias.has_block = false;
            }
            (2, Some(alias)) if !alias.is_broken && !alias.is_retired => {
                table.occupy(alias.id, vec![IntervalId(0)]);
                alias.has_block = true;
                all[at..].rotate_left(1);
            }
            (4, Some(alias)) if alias.is_retired => _ = table.remove(all.remove(at).id),
            (4, Some(alias)) if !alias.has_block => {
                table.retire(alias.id);
                alias.is_retired = true;
            }
            (5, _) => {
                table.break_all_of(chunk);
                all.iter_mut().for_each(|it| it.is_broken |= it.chunks.contains(&chunk));
            }
            (6, _) if !is_needed => {
                table.remove_chunk(chunk).into_iter().for_each(|id| _ = table.remove(id));
                all.iter_mut().for_each(|it| {
                    it.is_broken |= it.chunks.extract_if(.., |c| *c == chunk).count() > 0
                });
                all.retain(|it| it.is_retired || !it.chunks.is_empty());
            }
            _ => {}
        }
        check(&table, &all, chunk);
    }
}

fn check(table: &AliasTable, all: &[Alias], chunk: ChunkId) {
    assert_eq!((table.audit(), table.ids().count()), (Ok(()), all.len()));
    assert!(all.iter().all(|it| table.at(it.span.end - 1) == it.id));
    assert_eq!(
        table.of_chunk(chunk).count(),
        all.iter().filter(|it| it.chunks.contains(&chunk)).count()
    );
    assert_eq!(
        table.bytes(),
        all.iter().filter(|it| !it.is_retired).map(|it| it.span.len()).sum::<usize>()
    );

    let unused = all.iter().filter(|it| !it.has_block && !it.is_retired);
    let (broken, mut whole): (Vec<_>, Vec<_>) = unused.partition(|it| it.is_broken);
    assert!(table.unused().skip(broken.len()).eq(whole.iter().map(|it| (it.id, false))));
    whole.sort_by_key(|it| (it.span.len(), it.id));
    assert!(table.at_least(2).eq(whole.iter().filter(|it| it.span.len() >= 2).map(|it| it.id)));
}
