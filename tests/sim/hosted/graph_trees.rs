//! A pool of graphs between its captures.

use cuvmm::host::{Captures, PoolBlock};
use cuvmm::{Allocator, Backend, Pool};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{HostRig, captured};
use crate::model::config;
use crate::rig::*;

/// One pool, whose graphs are all captured on `lane`.
struct Tree {
    graphs: Captures,
    pool: Pool,
    lane: Lane,
    rig: HostRig,
}

impl Tree {
    fn new(settings: cuvmm::Builder) -> Self {
        let rig = HostRig::new(settings);
        let pool = rig.pool("tree").build().unwrap();
        Self { graphs: Captures::new(pool.clone()), pool, lane: rig.lane(), rig }
    }

    /// Captures a graph that frees a temporary, and gives its outputs.
    fn record(&mut self, temporary: usize, outputs: &[usize]) -> Vec<u64> {
        let (rig, handle) = (&self.rig, self.lane.queue.handle());
        captured(&mut self.graphs, &self.lane, || {
            assert!(rig.free_at(rig.allocate_on(temporary, handle).unwrap()));
            outputs.iter().map(|&bytes| rig.allocate_on(bytes, handle).unwrap()).collect()
        })
    }

    /// Allocates as the host does, and queues a write.
    fn take(&self, bytes: usize, lane: &Lane) -> u64 {
        let is_origin = self.graphs.is_only_origin(&lane.stream);
        let address =
            self.rig.host().allocate_in(&self.pool, bytes, &lane.stream, is_origin).unwrap();
        lane.queue.write(address, bytes, address);
        address
    }

    fn checkpoint(&self) -> Vec<PoolBlock> {
        let mut blocks = self.rig.host().checkpoint(&self.graphs);
        blocks.sort_by_key(|block| block.address);
        blocks
    }

    fn restore(&self, checkpoint: &[PoolBlock]) -> Result<Vec<u64>, String> {
        self.rig.host().restore(&self.graphs, checkpoint).map_err(|error| error.to_string())
    }
}

#[test]
fn a_warm_up_that_runs_ahead_of_the_device_fits_in_the_graphs_memory() {
    for backend in BACKENDS {
        let mut tree = Tree::new(Allocator::builder().backend(backend));
        tree.record(GIB, &[]);
        for _ in 0..10 {
            assert!(tree.rig.free_at(tree.take(600 * MIB, &tree.lane)));
        }
        assert_eq!(tree.rig.peak(), GIB);
        tree.take(2 * GIB, &tree.lane);
        assert_eq!(tree.rig.peak(), if backend == Backend::Vmm { 2 * GIB } else { 3 * GIB });
    }
}

#[test]
fn what_is_allocated_between_captures_stays_for_the_graphs_and_is_in_their_checkpoints() {
    let mut tree = Tree::new(Allocator::builder());
    tree.record(1, &[]);
    let input = tree.take(GIB, &tree.lane);
    let checkpoint = tree.checkpoint();
    assert_eq!(Vec::from_iter(checkpoint.iter().map(|it| it.address)), [input]);
    assert!(tree.rig.free_at(input));
    assert_eq!(tree.rig.trim().unwrap(), 0);
    assert_eq!((tree.record(1, &[GIB]), tree.rig.peak()), (vec![input], GIB + 2 * MIB));
}

#[test]
fn only_the_one_stream_of_all_the_captures_gets_what_a_launch_writes() {
    let mut tree = Tree::new(Allocator::builder());
    let other = tree.rig.lane();
    tree.record(GIB, &[]);
    let address = tree.take(GIB, &other);
    assert_eq!(tree.rig.host().blocks_beside(&tree.graphs)[0].address, address);
    captured(&mut tree.graphs, &other, || {});
    tree.take(GIB, &tree.lane);
    assert_eq!((tree.checkpoint(), tree.rig.held()), (vec![], 3 * GIB));
}

#[test]
fn a_block_for_another_pool_stays_out_of_the_captures_and_lasts_as_long_as_its_graph() {
    let tree = Tree::new(Allocator::builder());
    let (rig, mut others) = (&tree.rig, tree.rig.captures());
    let temporary = captured(&mut others, &tree.lane, || rig.cycle(GIB, &tree.lane));
    let apart = captured(&mut others, &tree.lane, || tree.take(GIB, &tree.lane));
    assert!(apart != temporary && rig.free_at(apart));
    assert_eq!(rig.trim().unwrap(), 0);
    drop(others);
    assert_eq!(rig.trim().unwrap(), 2 * GIB);
}

#[test]
fn a_checkpoint_that_cannot_be_restored_changes_nothing() {
    let mut tree = Tree::new(Allocator::builder().exportable(true));
    let first = tree.record(1, &[GIB])[0];
    let checkpoint = tree.checkpoint();
    assert!(tree.rig.free_at(first));
    tree.lane.queue.finish();
    let later = tree.record(1, &[64 * MIB, 64 * MIB]);
    let (before, export) = (tree.checkpoint(), tree.rig.host().export_at(later[1]).unwrap());
    assert!(tree.restore(&checkpoint).unwrap_err().ends_with("a block that is in the way"));
    drop(export);

    let block = checkpoint[0];
    let wrong = [
        vec![block, block],
        vec![PoolBlock { address: 512, ..block }],
        vec![PoolBlock { address: u64::MAX, ..block }],
        vec![PoolBlock { address: block.address + 1, ..block }],
        vec![PoolBlock { size: 2 * GIB, ..block }],
        vec![PoolBlock { size: 0, ..block }],
        vec![PoolBlock { requested: 2 * GIB, ..block }],
    ];
    assert!(wrong.iter().all(|it| tree.restore(it).is_err()));
    let host = tree.rig.host();
    tree.graphs.begin(&tree.lane.stream).unwrap();
    assert!(host.restore(&tree.graphs, &checkpoint).is_err());
    tree.graphs.end().unwrap();
    assert_eq!(tree.checkpoint(), before);
    assert_eq!(tree.restore(&checkpoint), Ok(later));
}

#[derive(Clone, Debug)]
enum Step {
    Record {
        temporary: usize,
        outputs: Vec<usize>,
    },
    WarmUp(usize),
    /// Another stream reads a block, and is recorded for it.
    Read(Index),
    Free(Index),
    Restore(Index),
    Trim,
}

fn steps() -> impl Strategy<Value = Step> {
    let sizes = || prop_oneof![1..2 * MIB, 1..60 * MIB];
    prop_oneof![
        (sizes(), prop::collection::vec(sizes(), 0..4))
            .prop_map(|(temporary, outputs)| Step::Record { temporary, outputs }),
        sizes().prop_map(Step::WarmUp),
        any::<Index>().prop_map(Step::Read),
        any::<Index>().prop_map(Step::Free),
        any::<Index>().prop_map(Step::Restore),
        Just(Step::Trim),
    ]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_checkpoint_can_be_restored_at_any_time(
        backend in select(&[Backend::Vmm, Backend::Fallback]),
        steps in prop::collection::vec(steps(), 0..40),
    ) {
        let mut tree = Tree::new(Allocator::builder().backend(backend));
        let (reader, mut live, mut checkpoints) = (tree.rig.lane(), Vec::new(), vec![Vec::new()]);
        for step in steps {
            match step {
                Step::Record { temporary, outputs } => {
                    [&tree.lane, &reader].iter().for_each(|lane| lane.queue.finish());
                    live.extend(tree.record(temporary, &outputs));
                    checkpoints.push(tree.checkpoint());
                }
                Step::WarmUp(bytes) => live.push(tree.take(bytes, &tree.lane)),
                Step::Read(_) | Step::Free(_) if live.is_empty() => {}
                Step::Read(which) => {
                    let address = *which.get(&live);
                    tree.lane.queue.wait_for(&reader.queue);
                    tree.lane.queue.write(address, 1, 7);
                    reader.queue.wait_for(&tree.lane.queue);
                    reader.queue.check(address, 1, 7);
                    prop_assert!(tree.rig.host().record_stream_at(address, &reader.stream));
                }
                Step::Free(which) => {
                    prop_assert!(tree.rig.free_at(live.swap_remove(which.index(live.len()))));
                }
                Step::Restore(which) => {
                    let (wanted, earlier) = (which.get(&checkpoints), tree.checkpoint());
                    let mut ended = tree.restore(wanted).unwrap();
                    ended.sort_unstable();
                    prop_assert!(earlier.iter().map(|it| it.address).eq(ended.iter().copied()));
                    let spans = |all: &[PoolBlock]| Vec::from_iter(all.iter().map(|it| (it.address, it.size)));
                    prop_assert_eq!(spans(&tree.checkpoint()), spans(wanted));
                    live.retain(|address| !ended.contains(address));
                    live.extend(wanted.iter().map(|it| it.address));
                    wanted.iter().for_each(|it| tree.lane.queue.write(it.address, it.requested, 0));
                }
                Step::Trim => drop(tree.rig.trim().unwrap()),
            }
            tree.rig.assert_sound();
        }
        prop_assert!(live.into_iter().all(|address| tree.rig.free_at(address)));
        let Tree { graphs, pool, rig, lane } = tree;
        drop((graphs, pool, lane, reader));
        rig.trim().unwrap();
        prop_assert_eq!(rig.held(), 0);
    }
}
