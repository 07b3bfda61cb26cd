//! Blocks that are shared by their handles. Both sides are in this process.

use std::sync::mpsc::{self, Receiver};

use cuvmm::host::ipc::{Exporter, Importer};
use cuvmm::sim::{Calls, Fault};
use cuvmm::{Allocator, Builder};

use super::{HostRig, captured};
use crate::rig::*;

struct Pair {
    importer: Importer,
    exporter: Exporter,
    receipts: Receiver<String>,
    lane: Lane,
    rig: HostRig,
}

impl Pair {
    fn new(settings: Builder) -> Self {
        let (rig, (sender, receipts)) = (HostRig::new(settings), mpsc::channel());
        let exporter = Exporter::start(move |receipt| drop(sender.send(receipt.into()))).unwrap();
        Self { importer: Importer::new(), exporter, receipts, lane: rig.lane(), rig }
    }

    fn exportable() -> Self {
        Self::new(Allocator::builder().exportable(true).chunk_size(2 * MIB))
    }

    /// The address and the handle of a new block, which holds 7.
    fn offered(&self, bytes: usize) -> (u64, String) {
        let address = self.rig.allocate_on(bytes, self.lane.queue.handle()).unwrap();
        self.lane.queue.write(address, bytes, 7);
        self.lane.queue.finish();
        (address, self.exporter.offer(self.rig.host(), address).unwrap().unwrap())
    }

    fn open(&self, handle: &str) -> Result<u64, String> {
        self.importer.open(self.rig.host(), handle).map_err(|error| error.to_string())
    }

    fn close(&self, address: u64) {
        self.importer.close(&self.rig.devices, address);
    }

    fn held_after_a_trim(&self) -> usize {
        self.rig.trim().unwrap();
        self.rig.held()
    }
}

#[test]
fn a_block_of_any_number_of_chunks_stays_until_its_importers_work_has_run() {
    for chunks in [1, 63, 64, 65, 128, 200] {
        let (pair, bytes) = (Pair::exportable(), chunks * 2 * MIB);
        let (address, handle) = pair.offered(bytes);
        let imported = pair.open(&handle).unwrap();
        assert!(pair.rig.free_at(address));
        assert_eq!(pair.held_after_a_trim(), bytes);

        let unknown = pair.rig.sim.stream(0).unwrap();
        unknown.check(imported, bytes, 7);
        pair.close(imported);
        assert_eq!((unknown.queued(), pair.held_after_a_trim()), (0, 0));
        assert!(pair.receipts.try_recv().is_err());
    }
}

#[test]
fn a_handle_is_good_for_its_own_block_alone() {
    let pair = Pair::exportable();
    let (address, handle) = pair.offered(MIB);
    let offer = |address| pair.exporter.offer(pair.rig.host(), address).unwrap();
    assert_eq!([offer(address), offer(address + 512)], [Some(handle.clone()), None]);
    let guess = format!("{} 1", handle.rsplit_once(' ').unwrap().0);
    assert!(pair.open(&guess).unwrap_err().ends_with("or its handle is wrong"));

    assert!(pair.rig.free_at(address));
    assert_eq!(pair.rig.allocate_on(MIB, pair.lane.queue.handle()).unwrap(), address);
    for _ in 0..2 {
        assert!(pair.open(&handle).unwrap_err().contains("has been freed"));
        assert_ne!(offer(address).unwrap(), handle);
    }
}

#[test]
fn offers_outlast_the_ends_of_others() {
    let pair = Pair::exportable();
    let mut kept = Vec::new();
    for count in 0..100 {
        let (address, handle) = pair.offered(KIB * (1 + count));
        if count % 3 == 0 { kept.push(handle) } else { assert!(pair.rig.free_at(address)) }
    }
    kept.iter().for_each(|handle| pair.close(pair.open(handle).unwrap()));
}

#[test]
fn what_cannot_be_shared_is_refused_with_its_cause() {
    let pair = Pair::new(Allocator::builder());
    let plain = pair.rig.allocate_on(MIB, pair.lane.queue.handle()).unwrap();
    for _ in 0..2 {
        assert!(pair.exporter.offer(pair.rig.host(), plain).is_err());
    }
    let long = format!("cuvmm-ipc 1 2 {}", "x".repeat(5000));
    for text in ["", "cuvmm-ipc", "cuvmm-ipc 1 x", "other 1 2", &long] {
        assert!(pair.open(text).unwrap_err().contains("not whole"));
    }
    let gone = Pair::exportable().offered(MIB).1;
    assert!(pair.open(&gone).unwrap_err().contains("has exited"));

    let pair = Pair::exportable();
    let refusal = pair.importer.open(pair.rig.far(), &pair.offered(MIB).1).unwrap_err();
    assert!(refusal.to_string().contains("it is on the device with the UUID"));
}

#[test]
fn a_capture_puts_off_the_end_of_a_lease() {
    let pair = Pair::exportable();
    let (address, handle) = pair.offered(2 * MIB);
    let imported = pair.open(&handle).unwrap();
    assert!(pair.rig.free_at(address));
    captured(&mut pair.rig.captures(), &pair.lane, || pair.close(imported));
    assert_eq!(pair.held_after_a_trim(), 2 * MIB);
    pair.close(0);
    assert_eq!(pair.held_after_a_trim(), 0);
}

#[test]
fn no_failing_call_keeps_a_lease() {
    for spared in 0.. {
        let pair = Pair::exportable();
        let (address, handle) = pair.offered(6 * MIB);
        let start = pair.rig.all_calls();
        pair.rig.sim.inject(Fault::new(Calls::all(), UNKNOWN).after(spared).once());
        pair.close(pair.open(&handle).unwrap_or(0));
        let was_reached = spared < pair.rig.all_calls() - start;
        pair.rig.sim.clear_faults();
        pair.close(0);
        assert!(pair.rig.free_at(address));
        assert_eq!(pair.held_after_a_trim(), 0);
        if !was_reached {
            assert!(spared > 20);
            break;
        }
    }
}
