//! The capture table against a list of graphs.

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::tables::CaptureTable;
use crate::types::{BlockId, GraphId, PoolId, StreamId};

struct Graph {
    id: GraphId,
    pool: PoolId,
    /// None once its capture has ended.
    members: Vec<StreamId>,
    held: Vec<BlockId>,
}

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut table, mut graphs, mut newest) = (CaptureTable::default(), Vec::<Graph>::new(), None);
    while let Some(operation) = choices.operation(6) {
        let [stream, pool, block] = [0; 3].map(|_| choices.below(4) as u32);
        let (stream, pool, block) = (StreamId(stream), PoolId(pool), IntervalId(block));
        let is_captured = graphs.iter().any(|it| it.members.contains(&stream));
        let is_pool_taken = graphs.iter().any(|it| it.pool == pool && !it.members.is_empty());
        match (operation, choices.pick(0..graphs.len())) {
            (0, _) => {
                let id = table.begin(stream, pool, None).ok();
                assert_eq!(id.is_none(), is_captured || is_pool_taken);
                assert!(id.is_none() || std::mem::replace(&mut newest, id) < id);
                graphs.extend(id.map(|id| Graph {
                    id,
                    pool,
                    members: vec![stream],
                    held: Vec::new(),
                }));
            }
            (1, Some(at)) if !is_captured || graphs[at].members.contains(&stream) => {
                let is_new = !is_captured && !graphs[at].members.is_empty();
                assert_eq!(table.join(graphs[at].id, stream), is_new);
                graphs[at].members.extend(is_new.then_some(stream));
            }
            (2, Some(at)) => {
                let members = table.end(graphs[at].id).map(|it| it.members).unwrap_or_default();
                assert_eq!(members, std::mem::take(&mut graphs[at].members));
            }
            (3, Some(at)) => {
                let is_new = !graphs[at].held.contains(&block);
                assert_eq!(table.hold(graphs[at].id, block), is_new);
                graphs[at].held.extend(is_new.then_some(block));
            }
            (4, Some(at)) => {
                let released = table.release(graphs[at].id, |it| it == block);
                assert!(graphs[at].held.extract_if(.., |it| *it == block).eq(released));
            }
            (5, Some(at)) if graphs[at].members.is_empty() => {
                let Graph { id, pool, held, .. } = graphs.swap_remove(at);
                let holds = table.remove_graph(id).unwrap();
                assert_eq!((holds.pool, holds.blocks), (pool, held.into_iter().collect()));
            }
            _ => {}
        }
        let own = graphs.iter().find(|it| it.members.contains(&stream)).map(|it| it.id);
        assert_eq!(table.of_stream(stream).map(|it| it.graph), own);
        assert_eq!(table.graphs().count(), graphs.len());
    }
}
