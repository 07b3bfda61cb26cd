use cuvmm::host::Captures;
use cuvmm::sim::{Calls, Fault};
use cuvmm::{Backend, Error};

use super::{HostRig, PER_THREAD};
use crate::rig::*;

#[test]
fn memory_leaves_its_stream_only_after_the_work_of_every_stream() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let [home, user, third] = [0; 3].map(|_| rig.lane());
        let block = rig.lent(GIB, &home, &user);
        let address = block.address();
        rig.free(block).unwrap();

        let early = rig.take(GIB, &third);
        assert_ne!(early.address(), address);
        user.queue.finish();
        assert_eq!(rig.cycle(GIB, &third), address, "later work must not hold it back");
    }
}

#[test]
fn a_stream_still_reuses_its_own_memory_at_once() {
    let rig = HostRig::on(Backend::Vmm);
    let [home, busy] = [0; 2].map(|_| rig.lane());
    let _work = rig.take(MIB, &busy);
    let address = rig.cycle(GIB, &home);
    assert_eq!(rig.without_driver_calls(|| rig.cycle(GIB, &home)), address);
}

#[test]
fn a_streams_own_work_keeps_no_memory_from_it() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let [home, user] = [0; 2].map(|_| rig.lane());
        let block = rig.lent(GIB, &home, &user);
        let address = block.address();
        rig.free(block).unwrap();
        assert_eq!(rig.cycle(GIB, &user), address);
        assert_ne!(rig.cycle(GIB, &home), address);
    }
}

#[test]
fn a_trim_waits_for_a_stream_that_was_not_recorded() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let [home, user] = [0; 2].map(|_| rig.lane());
        rig.free(rig.lent(GIB, &home, &user)).unwrap();
        rig.trim().unwrap();
        assert_eq!((rig.held(), user.queue.queued()), (0, 0));
    }
}

#[test]
fn the_old_addresses_of_a_move_outlast_a_stream_that_was_not_recorded() {
    let rig = HostRig::on(Backend::Vmm);
    let [home, user] = [0; 2].map(|_| rig.lane());
    let (gap, _wall) = (rig.lent(GIB, &home, &user), rig.take(GIB, &home));
    rig.free(gap).unwrap();
    home.queue.finish();
    let pool = rig.pool("a").build().unwrap();
    let _untouched = pool.allocate(2 * GIB, &home.stream).unwrap();
    assert!(rig.stats().chunks.moved > 0);
    assert_eq!(user.queue.queued(), 1);
}

#[test]
fn the_end_of_the_allocator_waits_for_a_stream_that_was_not_recorded() {
    let rig = HostRig::on(Backend::Vmm);
    let [home, user] = [0; 2].map(|_| rig.lane());
    rig.free(rig.lent(GIB, &home, &user)).unwrap();
    let _reused = rig.allocate(GIB, &home.stream).unwrap();
    let queue = user.queue.clone();
    drop((user, home, rig));
    assert_eq!(queue.queued(), 0);
}

#[test]
fn a_forgotten_stream_keeps_its_blocks_and_its_queued_work_counts() {
    for backend in BACKENDS {
        let rig = HostRig::on(backend);
        let [leaver, other] = [0; 2].map(|_| rig.lane());
        let (own, borrowed) = (rig.take(GIB, &leaver), rig.lent(GIB, &other, &leaver));
        let addresses = [own.address(), borrowed.address()];
        rig.forget(&leaver).unwrap();
        drop(leaver);
        assert_eq!(rig.sim.ledger().streams, 1);

        let heir = rig.lane();
        [own, borrowed].into_iter().for_each(|block| rig.free(block).unwrap());
        let early = rig.take(GIB, &heir);
        assert!(!addresses.contains(&early.address()));
        rig.sim.finish_all();
        assert!(addresses.contains(&rig.cycle(GIB, &heir)));
    }
}

#[test]
fn a_new_stream_is_not_taken_for_the_forgotten_one_that_was_busy() {
    let rig = HostRig::on(Backend::Vmm);
    let [home, leaver] = [0; 2].map(|_| rig.lane());
    let recorded = rig.take(MIB, &home);
    rig.record_stream(&recorded, &leaver.stream).unwrap();
    let block = rig.lent(GIB, &home, &leaver);
    let address = block.address();
    [block, recorded].into_iter().for_each(|block| rig.free(block).unwrap());
    rig.forget(&leaver).unwrap();
    drop(leaver);
    assert_ne!(rig.cycle(GIB, &rig.lane()), address);
}

#[test]
fn streams_that_are_forgotten_leave_nothing_behind() {
    let rig = HostRig::on(Backend::Vmm);
    for _ in 0..200 {
        let lane = rig.lane();
        let block = rig.take(64 * MIB, &lane);
        rig.forget(&lane).unwrap();
        drop(lane);
        rig.free(block).unwrap();
        rig.sim.finish_all();
    }
    assert_eq!(rig.peak(), 64 * MIB);
    assert!(rig.sim.ledger().events <= 2 + PROBE);
}

#[test]
fn a_stream_that_cant_be_fenced_is_not_forgotten() {
    let rig = HostRig::on(Backend::Vmm);
    let lane = rig.lane();
    lane.queue.begin_capture();
    assert!(matches!(rig.forget(&lane), Err(Error::Capture(_))));
    assert!(lane.queue.end_capture());
    rig.sim.inject(Fault::new(Calls::EVENT, UNKNOWN));
    assert!(matches!(rig.forget(&lane), Err(Error::Driver(_))));
    rig.sim.clear_faults();
    rig.cycle(MIB, &lane);
}

#[test]
fn a_per_thread_stream_is_fenced_beside_the_others() {
    let rig = HostRig::on(Backend::Vmm);
    let [user, third] = [0; 2].map(|_| rig.lane());
    let address = elsewhere(|| {
        let home = rig.thread_lane();
        let block = rig.lent(GIB, &home, &user);
        let address = block.address();
        rig.give(block, &home);
        address
    });
    user.queue.finish();
    let early = rig.take(GIB, &third);
    assert_ne!(early.address(), address);
    rig.sim.finish_all();
    assert_eq!(rig.cycle(GIB, &third), address);
}

#[test]
fn a_block_that_another_device_reads_waits_for_that_device() {
    let rig = HostRig::on(Backend::Vmm);
    let (home, reader) = (rig.lane(), rig.lane_on(rig.far()));
    rig.allow_peer(1).unwrap();
    let address = rig.allocate_on(GIB, home.queue.handle()).unwrap();
    home.queue.write(address, GIB, 1);
    home.queue.finish();
    reader.queue.check(address, GIB, 1);
    assert!(rig.host().record_stream_at(address, &reader.stream));

    let mut graphs = Captures::new(rig.far().pool("graph").build().unwrap());
    graphs.begin(&reader.stream).unwrap();
    reader.queue.begin_capture();
    assert!(rig.free_at(address) && !rig.free_at(address));
    assert_eq!(rig.stats().allocated_bytes.all.current, GIB, "the reader can't be fenced yet");
    assert!(reader.queue.end_capture());
    rig.devices.end_capture(&mut graphs).unwrap();
    assert_eq!(rig.stats().allocated_bytes.all.current, 0);

    let early = rig.take(GIB, &home);
    assert_ne!(early.address(), address);
    reader.queue.finish();
    home.queue.finish();
    assert_eq!(rig.cycle(GIB, &home), address);
}

#[test]
#[cfg(unix)]
fn the_end_of_an_import_takes_one_barrier() {
    let rig = HostRig::on(cuvmm::Backend::Vmm);
    let (lanes, pool) =
        ([0; 64].map(|_| rig.lane()), rig.pool("a").exportable(true).build().unwrap());
    let export = rig.export(&rig.take_in(&pool, MIB, &lanes[0])).unwrap();
    let import = rig.import(export.description(), &export.descriptors(), &lanes[0].stream).unwrap();
    let before = rig.all_calls();
    drop(import);
    assert!(rig.all_calls() - before < 20 * lanes.len() as u64);
}

#[test]
fn a_default_stream_is_never_forgotten() {
    let rig = HostRig::on(Backend::Vmm);
    for lane in [rig.legacy_lane(), rig.thread_lane()] {
        let address = rig.cycle(GIB, &lane);
        rig.without_driver_calls(|| rig.forget(&lane)).unwrap();
        assert_eq!(rig.cycle(GIB, &lane), address);
    }
}

#[test]
fn a_per_thread_stream_is_known_until_its_thread_exits() {
    let rig = HostRig::on(Backend::Vmm);
    for _ in 0..50 {
        elsewhere(|| {
            let address = rig.allocate_on(64 * MIB, PER_THREAD).unwrap();
            rig.sim.per_thread_stream(0).unwrap().write(address, 64 * MIB, 1);
            assert!(rig.free_at(address));
            assert_eq!(rig.allocate_on(64 * MIB, PER_THREAD).unwrap(), address);
            assert!(rig.free_at(address));
        });
        rig.sim.finish_all();
    }
    assert_eq!(rig.peak(), 64 * MIB);
    assert!(rig.sim.ledger().events <= 3 + PROBE);
}
