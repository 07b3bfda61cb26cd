//! The pool table against a list of pools.

use super::choices::Choices;
use crate::driver::ChunkFlags;
use crate::tables::{PoolBytes, PoolTable};
use crate::types::{PoolId, PoolOptions};

const LIMIT: usize = 600;

#[derive(Default)]
struct Pool {
    is_closed: bool,
    is_kept: bool,
    is_used: bool,
    is_asleep: bool,
    /// By its ordinary part, and by its captured one.
    held: [isize; 2],
}

pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut table, mut pools) = (PoolTable::default(), Vec::<(PoolId, Pool)>::new());
    while let Some(operation) = choices.operation(6) {
        let (flag, bytes) = (choices.flag(), choices.below(256) as isize);
        match (operation, choices.pick(&mut pools)) {
            (1, Some((id, pool))) => {
                table.mark_used(*id);
                pool.is_used = true;
            }
            (2, Some((id, pool))) => {
                table.set_asleep(*id, flag);
                pool.is_asleep = flag;
            }
            (3, Some((id, pool))) => set_held(&mut table, *id, pool, flag, bytes),
            (4, Some((id, pool))) => {
                table.close(*id);
                (pool.is_closed, pool.is_kept) = (true, false);
            }
            (5, Some(&mut (id, ref mut pool))) if pool.is_closed => {
                [false, true].into_iter().for_each(|part| set_held(&mut table, id, pool, part, 0));
                table.remove(id);
                pools.retain(|it| it.0 != id);
            }
            (0, _) => {
                let options =
                    PoolOptions { is_kept: flag, limit: Some(LIMIT), ..PoolOptions::default() };
                let id = table.open(options, ChunkFlags::default());
                assert!(id != PoolId::GENERAL && pools.iter().all(|it| it.0 != id));
                pools.push((id, Pool { is_kept: flag, ..Pool::default() }));
            }
            _ => {}
        }
        check(&table, &pools);
    }
}

fn set_held(table: &mut PoolTable, id: PoolId, pool: &mut Pool, is_captured: bool, bytes: isize) {
    let held = bytes - std::mem::replace(&mut pool.held[usize::from(is_captured)], bytes);
    let part = if is_captured { id.captured() } else { id.ordinary() };
    table.change_bytes(part, PoolBytes { held, ..PoolBytes::default() });
}

fn check(table: &PoolTable, pools: &[(PoolId, Pool)]) {
    assert_eq!(table.audit(), Ok(()));
    let kept = pools.iter().map(|(_, it)| it.held[1] + if it.is_kept { it.held[0] } else { 0 });
    assert_eq!(table.kept().held, kept.sum::<isize>());
    for (id, pool) in pools {
        assert_eq!(table.allowance(*id), LIMIT - (pool.held[0] + pool.held[1]) as usize);
        assert_eq!(table.require_awake(*id).is_err(), pool.is_asleep);
        let is_releasable = pool.held[0] > 0 && !pool.is_kept && !pool.is_asleep;
        assert_eq!(table.releasable().any(|it| it.id() == *id), is_releasable);
        assert_eq!(table.stream_ordered().any(|it| it.id() == *id), pool.is_used);
        assert_eq!(table.ending().any(|it| it == *id), pool.is_closed);
    }
}
