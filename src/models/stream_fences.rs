//! The streams' fences against counts of the kernels that each simulated stream has run.

use std::sync::Arc;

use super::choices::Choices;
use crate::driver::sim::{Calls, Fault, SimDriver};
use crate::driver::{Device, RawStream};
use crate::streams::{StreamFences, StreamKey};

const STREAMS: usize = 3;
const UNKNOWN: u32 = 999;

/// How many kernels each stream must have run before it may come back.
struct Item([usize; STREAMS]);

pub(super) fn run(choices: &mut Choices<'_>) {
    let sim = SimDriver::default();
    let device = Device::open(Arc::new(sim.clone()), 0).unwrap();
    let memory = device.call(|driver| driver.allocate_segment(STREAMS)).unwrap();
    let (queues, mut launched) = ([0; STREAMS].map(|_| sim.stream(0).unwrap()), [0; STREAMS]);
    let (mut fences, has_barriers) = (StreamFences::new(device), choices.flag());
    if has_barriers {
        fences.use_barriers();
    }
    let ids =
        queues.each_ref().map(|it| fences.open(StreamKey::here(RawStream(it.handle())), None));

    let (mut outstanding, mut passed) = (0, Vec::new());
    while let Some(operation) = choices.operation(10) {
        let at = choices.below(STREAMS);
        match operation {
            0 | 1 => {
                queues[at].write(memory.0 + at as u64, 1, 0);
                launched[at] += 1;
            }
            2 => queues[at].advance(choices.below(4)),
            3 | 4 => {
                let due = |other| if other == at || has_barriers { launched[other] } else { 0 };
                fences.defer_from_now(ids[at], Item(std::array::from_fn(due)));
                outstanding += 1;
            }
            5 => _ = fences.poll(ids[at], &mut passed),
            6 => _ = fences.poll_recorded(ids[at], &mut passed),
            7 => {
                sim.inject(Fault::new(Calls::EVENT, UNKNOWN).after(choices.below(4) as u64).once())
            }
            8 => fences.set_capture_open(choices.flag()),
            _ => sim.clear_faults(),
        }
        for Item(due) in passed.drain(..) {
            assert!(
                (0..STREAMS).all(|at| launched[at] - queues[at].queued() >= due[at]),
                "too early"
            );
            outstanding -= 1;
        }
        assert_eq!(
            ids.iter().map(|&id| fences.queue(id).items().count()).sum::<usize>(),
            outstanding
        );
    }

    sim.clear_faults();
    fences.set_capture_open(false);
    for id in ids {
        fences.final_fence(id).unwrap().into_iter().for_each(|fence| fence.wait().unwrap());
        fences.poll_recorded(id, &mut passed).unwrap();
    }
    assert_eq!((passed.len(), sim.violations()), (outstanding, Vec::new()));
}
