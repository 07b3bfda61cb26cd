//! Programs that keep the terms of the driver's allocating functions, or RMM's. The simulated driver
//! reports any race, early unmap, or use of a stream that has been destroyed.

#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use cuvmm::host::OutsideCapture;
use cuvmm::sim::SimStream;
use cuvmm::{Allocator, Backend, Error};
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::HostRig;
use crate::model::config;
use crate::rig::*;

const QUEUES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Terms {
    /// Of `cuMemAllocAsync`, where we hear of a stream's end.
    Ordered,
    /// The same, where we don't.
    Unseen,
    Plain,
}

#[derive(Clone, Debug)]
enum Step {
    Allocate(Terms, usize, usize),
    /// That stream reads the block, and then frees it.
    Free(Index, usize),
    Advance(usize, usize),
    Replace(Terms, usize),
    Trim,
    PrepareForReset,
}

fn steps() -> impl Strategy<Value = Step> {
    let terms = || select(vec![Terms::Ordered, Terms::Ordered, Terms::Unseen, Terms::Plain]);
    let sizes = prop_oneof![1..2 * MIB, 1..60 * MIB];
    prop_oneof![
        20 => (terms(), 0..QUEUES, sizes).prop_map(|(it, at, bytes)| Step::Allocate(it, at, bytes)),
        18 => (any::<Index>(), 0..QUEUES).prop_map(|(which, at)| Step::Free(which, at)),
        8 => (0..QUEUES, 0..9usize).prop_map(|(at, kernels)| Step::Advance(at, kernels)),
        3 => (terms(), 1..QUEUES).prop_map(|(terms, at)| Step::Replace(terms, at)),
        2 => select(vec![Step::Trim, Step::PrepareForReset]),
    ]
}

struct Live {
    terms: Terms,
    address: u64,
    bytes: usize,
    /// A stream that has waited for the write and nothing else.
    written: SimStream,
}

struct Program<'a> {
    rig: &'a HostRig,
    live: Vec<Live>,
    /// The streams whose ends we hear of, and the others. The first of each is the legacy stream.
    queues: [[SimStream; QUEUES]; 2],
}

impl<'a> Program<'a> {
    fn new(rig: &'a HostRig) -> Self {
        let new = |at| if at == 0 { rig.sim.default_stream(0) } else { rig.sim.stream(0) }.unwrap();
        Self { queues: [0; 2].map(|_| std::array::from_fn(new)), live: Vec::new(), rig }
    }

    fn queue(&self, terms: Terms, at: usize) -> &SimStream {
        &self.queues[usize::from(terms != Terms::Ordered)][at]
    }

    fn allocate(&mut self, terms: Terms, at: usize, bytes: usize) -> Option<u64> {
        let (host, queue) = (self.rig.host(), self.queue(terms, at));
        let address = match match terms {
            Terms::Ordered => unsafe { host.allocate_interposed(bytes, queue.handle()) },
            Terms::Unseen => unsafe { host.allocate_unseen(bytes, queue.handle()) },
            Terms::Plain => host.allocate_plain(bytes),
        } {
            Err(Error::OutOfMemory(_)) => return None,
            outcome => outcome.unwrap(),
        };
        queue.write(address, bytes, address);
        let written = self.rig.sim.stream(0).unwrap();
        written.wait_for(queue);
        self.live.push(Live { terms, address, bytes, written });
        Some(address)
    }

    fn free(&mut self, which: usize, at: usize) {
        let Live { terms, address, bytes, written } = self.live.swap_remove(which);
        let (host, queue) = (self.rig.host(), self.queue(terms, at));
        queue.wait_for(&written);
        queue.check(address, bytes, address);
        let was_found = match terms {
            Terms::Ordered => unsafe { host.free_interposed(address, queue.handle()) },
            Terms::Unseen => unsafe { host.free_unseen(address, queue.handle()) },
            Terms::Plain => self.rig.devices.free_plain(host, address),
        };
        assert!(was_found.unwrap());
    }

    fn perform(&mut self, step: Step) {
        match step {
            Step::Allocate(terms, at, bytes) => drop(self.allocate(terms, at, bytes)),
            Step::Free(..) if self.live.is_empty() => {}
            Step::Free(which, at) => self.free(which.index(self.live.len()), at),
            Step::Advance(at, kernels) => self.queues.iter().for_each(|it| it[at].advance(kernels)),
            Step::Replace(terms, at) => {
                if terms == Terms::Ordered {
                    unsafe { self.rig.host().forget(self.queue(terms, at).handle()) }.unwrap();
                }
                self.queues[usize::from(terms != Terms::Ordered)][at] =
                    self.rig.sim.stream(0).unwrap();
            }
            Step::Trim => drop(self.rig.host().trim_to(0).unwrap()),
            Step::PrepareForReset => {
                unsafe { self.rig.devices.prepare_for_reset(0) };
                self.live.retain(|it| it.terms != Terms::Plain);
                assert_eq!(self.rig.sim.ledger().events, 0);
            }
        }
        self.rig.assert_sound();
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        self.queues[0].iter().for_each(|it| _ = unsafe { self.rig.host().forget(it.handle()) });
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn model_of_the_drivers_terms(
        steps in prop::collection::vec(steps(), 1..80),
        limit in select(vec![160 * MIB, 8 * GIB]),
    ) {
        let rig = HostRig::new(Allocator::builder().limit(limit));
        let mut program = Program::new(&rig);
        steps.into_iter().for_each(|step| program.perform(step));
        (0..program.live.len()).for_each(|_| program.free(0, 0));
        program.rig.host().trim_to(0).unwrap();
        prop_assert_eq!(program.rig.held(), 0);
    }
}

#[test]
fn the_stream_that_frees_a_block_reuses_it_at_once() {
    for terms in [Terms::Ordered, Terms::Unseen] {
        let rig = HostRig::on(Backend::Vmm);
        let mut program = Program::new(&rig);
        let address = program.allocate(terms, 1, GIB);
        program.free(0, 2);
        assert_eq!(program.allocate(terms, 2, GIB), address);
        assert_eq!(program.rig.sim.ledger().waits, 0);
        program.free(0, 0);
    }
}

#[test]
fn a_hosts_own_block_is_not_taken_for_an_interposed_one() {
    let rig = HostRig::on(Backend::Vmm);
    let address = rig.allocate_on(MIB, super::LEGACY).unwrap();
    assert!(!unsafe { rig.host().free_interposed(address, super::LEGACY) }.unwrap());
    assert!(!rig.devices.free_plain(rig.host(), address).unwrap());
    assert!(rig.devices.interposed_range(address).is_none() && rig.free_at(address));
}

#[test]
fn a_programs_capture_survives_all_that_goes_on_beside_it() {
    let rig = HostRig::on(Backend::Vmm);
    let mut program = Program::new(&rig);
    let (host, captured) = (rig.host(), program.queues[0][1].clone());
    program.allocate(Terms::Ordered, 1, GIB);
    program.free(0, 1);
    program.allocate(Terms::Plain, 2, GIB);

    let capture = OutsideCapture::new(host);
    capture.at_edge(|| captured.begin_capture());
    let refusals = unsafe {
        [
            host.allocate_interposed(MIB, captured.handle()),
            host.allocate_unseen(MIB, captured.handle()),
        ]
    };
    assert!(refusals.iter().all(|it| matches!(it, Err(Error::Capture(_)))));
    program.free(0, 2);
    program.allocate(Terms::Ordered, 2, 2 * GIB);
    program.free(0, 2);
    program.perform(Step::Trim);
    assert_eq!(program.rig.stats().requested_bytes.all.current, GIB, "the plain block must wait");
    assert!(capture.at_edge(|| captured.end_capture()));
    drop(capture);

    program.allocate(Terms::Plain, 2, MIB);
    program.free(0, 2);
    program.perform(Step::Trim);
    assert_eq!(program.rig.held(), 0);
}

#[test]
fn a_pipeline_that_waits_for_each_step_reuses_what_its_second_stream_has_freed() {
    let rig = HostRig::on(Backend::Vmm);
    let mut program = Program::new(&rig);
    let mut step = |count: usize, bytes| {
        (0..count).for_each(|_| _ = program.allocate(Terms::Ordered, 1, bytes));
        (0..count).for_each(|_| program.free(0, 2));
        rig.sim.finish_all();
    };
    // Each size leaves scraps of the other, with which the first stream is busy before it misses.
    let mut steps = || [(100, MIB), (3, 50 * MIB), (70, MIB / 2)].map(|it| step(it.0, it.1));
    steps();
    let chunks = rig.stats().chunks;
    (0..5).for_each(|_| _ = steps());
    assert_eq!(rig.stats().chunks, chunks);
}
