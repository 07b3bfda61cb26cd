//! Buffers that grow in place, by their addresses. `tests/process` has the typed ones.

use std::sync::Arc;

use cuvmm::host::HostGrowable;
use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Contents, Error};
use proptest::prelude::*;
use proptest::sample::select;

use crate::model::config;
use crate::rig::*;

const STEP: usize = 4 * MIB;

fn growable(lane: &Lane, max_len: usize) -> Arc<HostGrowable> {
    HostGrowable::new(&lane.stream, None, max_len, STEP).unwrap()
}

/// Grows it, and writes all of it.
fn fill(growable: &HostGrowable, len: usize, lane: &Lane) {
    growable.resize(len).unwrap();
    lane.queue.write(growable.address(), len, 1);
}

#[test]
fn it_costs_only_addresses_and_grows_to_the_whole_limit_with_its_contents() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    let lane = rig.lane();
    let buffer = growable(&lane, 1 << 40);
    assert_eq!(rig.held(), 0);
    fill(&buffer, 5, &lane);
    rig.without_driver_calls(|| buffer.resize(STEP)).unwrap();
    buffer.resize(GIB).unwrap();
    let Err(Error::OutOfMemory(refusal)) = buffer.resize(GIB + 9 * MIB) else { panic!() };
    assert_eq!((refusal.requested, buffer.sizes()), (3 * STEP, [GIB, GIB, STEP]));
    lane.queue.check(buffer.address(), 5, 1);
    assert_eq!((rig.stats().allocated_bytes.all.current, rig.sim.ledger().copied_bytes), (GIB, 0));
}

#[test]
fn its_chunks_come_from_a_busy_cache_and_go_back_with_no_wait() {
    let rig = Rig::with(Allocator::builder().slack(cuvmm::Slack::Fraction(0.0)).chunk_size(STEP));
    let lane = rig.lane();
    rig.cycle(256 * MIB, &lane);
    let buffer = growable(&lane, GIB);
    fill(&buffer, 256 * MIB, &lane);
    buffer.resize(MIB).unwrap();
    rig.cycle(252 * MIB, &lane);
    assert_eq!((rig.peak(), rig.sim.ledger().waits), (256 * MIB, 0));
    fill(&buffer, 256 * MIB, &lane);
    assert_eq!(rig.peak(), 256 * MIB);
}

#[test]
fn a_step_that_two_slots_share_goes_with_the_second() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, live) = (rig.lane(), || rig.stats().allocated_bytes.all.current / STEP);
    let buffer = growable(&lane, GIB);
    let slots = [10 * MIB..17 * MIB, 17 * MIB..30 * MIB];
    slots.iter().for_each(|slot| buffer.back(slot.clone()).unwrap());
    assert_eq!(live(), 6);
    assert_eq!(slots.map(|slot| buffer.release(slot).map(|()| live()).unwrap()), [4, 0]);
}

#[test]
fn what_cannot_be_done_is_refused_and_changes_nothing() {
    let rig = Rig::on(Backend::Vmm);
    let lane = rig.lane();
    let buffer = growable(&lane, 10 * MIB);
    fill(&buffer, 5 * MIB, &lane);
    let (_graph, in_capture) =
        rig.graph_of(&lane, || (buffer.resize(6 * MIB), buffer.resize(9 * MIB)));
    assert!(matches!(in_capture, (Ok(()), Err(Error::Capture(_)))));
    for (refusal, cause) in [
        (buffer.resize(10 * MIB + 1), "maximum length of 10485760"),
        (buffer.back(MIB..usize::MAX), "maximum length"),
        (buffer.release(0..MIB), "within its length"),
        (HostGrowable::new(&lane.stream, None, usize::MAX, 0).map(drop), "no addresses"),
        (
            HostGrowable::new(
                &Rig::on(Backend::Fallback).into_allocator().unwrap().default_stream(),
                None,
                1,
                0,
            )
            .map(drop),
            "fallback",
        ),
    ] {
        assert!(refusal.unwrap_err().to_string().contains(cause), "{cause}");
    }
    assert_eq!(buffer.sizes(), [6 * MIB, 8 * MIB, STEP]);
}

#[test]
fn a_growth_that_fails_under_a_graph_leaves_its_steps_to_the_next() {
    let rig = Rig::new(SimConfig::default().device_bytes(GIB), Allocator::builder());
    let (lane, other) = (rig.lane(), Allocator::builder().simulated(&rig.sim).build().unwrap());
    let buffer = growable(&lane, GIB);
    fill(&buffer, STEP, &lane);
    let user = rig.lane();
    buffer.record_stream(&user.stream).unwrap();
    let _graph = rig.graph_of(&user, || user.queue.check(buffer.address(), STEP, 1));
    let outside = other.allocate(512 * MIB, &other.default_stream()).unwrap();
    assert!(matches!(buffer.resize(768 * MIB), Err(Error::OutOfMemory(_))));
    other.free(outside).and_then(|()| other.trim()).unwrap();
    assert_eq!(rig.stats().pending_bytes.current, 0);
    fill(&buffer, 256 * MIB, &lane);
}

#[test]
fn it_does_not_shrink_while_a_stream_that_uses_it_is_captured() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, user) = (rig.lane(), rig.lane());
    let buffer = growable(&lane, GIB);
    buffer.resize(STEP).and_then(|()| buffer.record_stream(&user.stream)).unwrap();
    let (_graph, shrinking) = rig.graph_of(&user, || buffer.resize(0));
    assert!(matches!(shrinking, Err(Error::Growable(_))) && buffer.sizes()[0] == STEP);
}

#[test]
fn it_sleeps_with_its_pool_and_overflows() {
    let rig = Rig::with(Allocator::builder().limit(64 * MIB).overflow(GIB));
    let (lane, pool) = (rig.lane(), rig.pool("a").build().unwrap());
    let buffer = HostGrowable::new(&lane.stream, Some(pool.clone()), GIB, STEP).unwrap();
    fill(&buffer, 100 * MIB, &lane);
    assert_eq!((rig.on_host(), pool.stats().allocated_bytes.current), (36 * MIB, 100 * MIB));
    sleep(&pool, Contents::Save).unwrap();
    assert!(matches!(buffer.resize(200 * MIB), Err(Error::Asleep(_))) && rig.held_anywhere() == 0);
    pool.wake().unwrap();
    lane.queue.check(buffer.address(), 100 * MIB, 1);
    buffer.resize(0).unwrap();
    rig.configure("limit:none").unwrap();
    fill(&buffer, 100 * MIB, &lane);
    assert_eq!(rig.sim.host_bytes_in(buffer.address(), 100 * MIB), 0);
}

#[derive(Clone, Debug)]
enum Step {
    Resize(usize, usize),
    Slot(usize, usize),
    Share(usize),
    Replace(usize),
    Cycle(usize, usize),
    Advance(usize),
    Trim,
    Rebalance,
    Fail(u64),
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..2usize, 0..40 * MIB).prop_map(|(which, len)| Step::Resize(which, len)),
        6 => (0..2usize, 0..4usize).prop_map(|(which, slot)| Step::Slot(which, slot)),
        2 => (0..2usize).prop_flat_map(|it| select(vec![Step::Share(it), Step::Replace(it)])),
        4 => (0..2usize, 1..30 * MIB).prop_map(|(lane, bytes)| Step::Cycle(lane, bytes)),
        3 => (0..2usize).prop_map(Step::Advance),
        1 => select(vec![Step::Trim, Step::Rebalance]),
        2 => (0..40u64).prop_map(Step::Fail),
    ]
}

/// Each byte that it has holds its own address.
struct Shadowed {
    buffer: Arc<HostGrowable>,
    slots: [bool; 4],
    is_shared: bool,
}

impl Shadowed {
    fn new(lane: &Lane) -> Option<Self> {
        let buffer = HostGrowable::new(&lane.stream, None, 69 * MIB, STEP).ok()?;
        Some(Self { buffer, slots: [false; 4], is_shared: false })
    }

    fn slot(number: usize) -> std::ops::Range<usize> {
        (41 + 7 * number) * MIB..(48 + 7 * number) * MIB
    }

    fn check(&self, lane: &Lane) {
        let slots = (0..4).filter(|&it| self.slots[it]).map(Self::slot);
        for range in slots.chain([0..self.buffer.sizes()[0]; 1]).filter(|it| !it.is_empty()) {
            lane.queue.check(
                self.buffer.address() + range.start as u64,
                range.len(),
                self.buffer.address(),
            );
        }
    }

    /// Bytes that stayed in a step may still be read by the other stream, which the program must order.
    fn write(&self, range: std::ops::Range<usize>, [lane, other]: [&Lane; 2]) {
        let shares_a_step = |edge: usize| !edge.is_multiple_of(STEP);
        if self.is_shared && (shares_a_step(range.start) || shares_a_step(range.end)) {
            lane.queue.wait_for(&other.queue);
        }
        lane.queue.write(
            self.buffer.address() + range.start as u64,
            range.len(),
            self.buffer.address(),
        );
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn model_of_two_growables_on_two_streams(
        steps in prop::collection::vec(steps(), 1..60),
        settings in select(vec!["slack:0", "limit:90MiB", "limit:60MiB,overflow:60MiB"]),
    ) {
        let rig = Rig::with(Allocator::builder().config(settings).history(40));
        let lanes = [rig.lane(), rig.lane()];
        let mut all = lanes.each_ref().map(|lane| Shadowed::new(lane).unwrap());
        for step in steps {
            let both = |which: usize| [&lanes[which], &lanes[1 - which]];
            match step {
                Step::Resize(which, len) => {
                    let (it, old) = (&all[which], all[which].buffer.sizes()[0]);
                    match it.buffer.resize(len) {
                        Ok(()) if len > old => it.write(old..len, both(which)),
                        outcome => prop_assert_eq!(it.buffer.sizes()[0], outcome.map_or(old, |()| len)),
                    }
                }
                Step::Slot(which, slot) if all[which].slots[slot] => {
                    all[which].slots[slot] = all[which].buffer.release(Shadowed::slot(slot)).is_err();
                }
                Step::Slot(which, slot) => {
                    if all[which].buffer.back(Shadowed::slot(slot)).is_ok() {
                        all[which].slots[slot] = true;
                        all[which].write(Shadowed::slot(slot), both(which));
                    }
                }
                Step::Share(which) => {
                    let [lane, other] = both(which);
                    all[which].buffer.record_stream(&other.stream).unwrap();
                    all[which].is_shared = true;
                    other.queue.wait_for(&lane.queue);
                    all[which].check(other);
                }
                Step::Replace(which) => Shadowed::new(&lanes[which]).into_iter().for_each(|new| all[which] = new),
                Step::Cycle(lane, bytes) => rig.try_take(bytes, &lanes[lane]).into_iter().for_each(|it| rig.give(it, &lanes[lane])),
                Step::Advance(lane) => lanes[lane].queue.advance(5),
                Step::Trim => drop(rig.trim()),
                Step::Rebalance => drop(rebalance(&rig)),
                Step::Fail(spared) => {
                    rig.sim.clear_faults();
                    rig.sim.inject(Fault::new(Calls::all() - Calls::SYNCHRONIZE, UNKNOWN).after(spared).once());
                }
            }
            all.iter().zip(&lanes).for_each(|(it, lane)| it.check(lane));
            rig.assert_sound();
        }
        rig.sim.clear_faults();
        drop(all);
        rig.trim().unwrap();
        prop_assert_eq!((rig.held_anywhere(), rig.sim.ledger().reservations), (0, 0));
    }
}
