//! Blocks shared with another allocator, which stands for another process.

#![cfg(unix)]

use std::fs::File;
use std::os::fd::AsFd;

use cuvmm::sim::{Calls, Fault, SimConfig};
use cuvmm::{Allocator, Backend, Block, Contents, Error, Export, Import, Pool, Rdma, Slack};

use crate::rig::*;

fn exportable(allocator: &Allocator) -> Pool {
    allocator.pool("shared").exportable(true).build().unwrap()
}

pub fn import(rig: &Rig, export: &Export, lane: &Lane) -> Import {
    rig.import(export.description(), &export.descriptors(), &lane.stream).unwrap()
}

/// It starts inside a chunk, and its stream has finished writing it.
fn written(rig: &Rig, pool: &Pool, lane: &Lane) -> Block {
    let [padding, block] = [3 * MIB, 20 * MIB + 1].map(|bytes| rig.take_in(pool, bytes, lane));
    rig.give(padding, lane);
    lane.queue.finish();
    block
}

#[test]
fn an_importer_reads_and_writes_the_block_and_its_peers_can_too() {
    let rig = Rig::new(SimConfig::default().devices(3), Allocator::builder());
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let block = written(&rig, &pool, &lane);
    let (export, held) = (rig.export(&block).unwrap(), rig.held());
    rig.allow_peer(1).unwrap();
    let import = import(&rig, &export, &lane);
    rig.allow_peer(2).unwrap();
    assert_eq!((import.len(), rig.held()), (block.len(), held));
    for device in 0..3 {
        let user = rig.sim.stream(device).unwrap();
        user.check(import.address(), import.len(), block.address() + device as u64);
        user.write(import.address(), import.len(), block.address() + device as u64 + 1);
        user.finish();
    }
    lane.queue.check(block.address(), block.len(), block.address() + 3);
}

#[test]
fn a_block_that_was_not_made_exportable_is_refused() {
    let (rig, other) = (Rig::on(Backend::Vmm), Rig::on(Backend::Vmm));
    let (lane, plain) = (rig.lane(), rig.pool("plain").build().unwrap());
    let refused = [
        (rig.take(MIB, &lane), "it is not from a pool that was made exportable"),
        (rig.take_in(&plain, MIB, &lane), "it is not from a pool that was made exportable"),
        (exportable(&rig).allocate(0, &lane.stream).unwrap(), "it is empty"),
        (other.take(MIB, &other.lane()), "it belongs to another allocator"),
    ];
    for (block, why) in refused {
        assert_eq!(
            rig.export(&block).unwrap_err().to_string(),
            format!("the block can't be exported: {why}")
        );
    }
}

#[test]
fn the_setting_makes_new_chunks_exportable_and_they_still_move() {
    let rig = Rig::with(Allocator::builder().slack(Slack::Fraction(0.0)));
    let (lane, plain) = (rig.lane(), rig.pool("plain").build().unwrap());
    let early = rig.take(64 * MIB, &lane);
    rig.configure("exportable:true").unwrap();
    assert!(matches!(rig.export(&early), Err(Error::NotExportable(_))) && plain.is_rdma_capable());

    let block = rig.take(64 * MIB, &lane);
    lane.queue.finish();
    let import = import(&rig, &rig.export(&block).unwrap(), &lane);
    lane.queue.check(import.address(), import.len(), block.address());
    drop(import);
    rig.give(block, &lane);
    let moved = rig.take_in(&plain, 64 * MIB, &lane);
    assert_eq!((rig.held(), rig.stats().chunks.moved), (128 * MIB, 8));
    drop(rig.export(&moved).unwrap());
}

#[test]
fn under_the_setting_an_exportable_pool_still_has_chunks_of_its_own() {
    let rig = Rig::with(Allocator::builder().exportable(true).slack(Slack::Fraction(0.0)));
    let pool = rig.pool("shared").exportable(true).rdma(Rdma::Required).build().unwrap();
    let lane = rig.lane();
    for _ in 0..2 {
        rig.cycle(64 * MIB, &lane);
        lane.queue.finish();
        rig.give(rig.take_in(&pool, 64 * MIB, &lane), &lane);
        lane.queue.finish();
    }
    assert_eq!(rig.stats().chunks.moved, 0);
}

#[test]
fn the_setting_goes_without_what_the_device_lacks_or_refuses() {
    let settings = || Allocator::builder().exportable(true);
    let can_export = |rig: &Rig| rig.export(&rig.take(MIB, &rig.lane())).is_ok();
    assert!(!can_export(&Rig::with(settings().backend(Backend::Fallback))));
    assert!(!can_export(&Rig::new(SimConfig::default().handle_types(false, false), settings())));

    let rig = Rig::new(SimConfig::default().handle_types(true, true), settings());
    rig.sim.inject(Fault::new(Calls::FABRIC_CREATE | Calls::RDMA_ACCESS, NOT_SUPPORTED));
    assert!(can_export(&rig));
}

#[test]
fn a_full_device_is_not_tried_again_with_fewer_flags() {
    let calls = [false, true].map(|is_exportable| {
        let rig = Rig::with(Allocator::builder().exportable(is_exportable));
        let (lane, before) = (rig.lane(), rig.all_calls());
        rig.sim.inject(Fault::new(Calls::CREATE, OUT_OF_MEMORY));
        rig.refused(MIB, &lane);
        rig.all_calls() - before
    });
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn exported_memory_is_not_moved_reused_or_put_to_sleep_until_the_last_export_has_gone() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let block = rig.take_in(&pool, 600 * MIB, &lane);
    let (address, [first, second]) = (block.address(), [0; 2].map(|_| rig.export(&block).unwrap()));
    assert!(first.descriptors().len() <= 64);
    rig.give(block, &lane);
    drop(first);
    assert_eq!(rig.refused(600 * MIB, &lane).pending, 600 * MIB);
    assert!(matches!(pool.allocate(600 * MIB, &lane.stream), Err(Error::OutOfMemory(_))));
    let refusal = sleep(&pool, Contents::Save).unwrap_err().to_string();
    assert_eq!(refusal, "the pool \"shared\" can't sleep while one of its blocks is exported");
    drop(pool);
    rig.trim().unwrap();
    lane.queue.check(address, 600 * MIB, address);
    lane.queue.finish();
    drop(second);
    rig.cycle(GIB, &lane);
}

#[test]
fn either_side_can_go_first() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, exporter) = (rig.lane(), Allocator::builder().simulated(&rig.sim).build().unwrap());
    let block = exportable(&exporter).allocate(GIB, &exporter.default_stream()).unwrap();
    let export = exporter.export(&block).unwrap();
    drop(import(&rig, &export, &lane));
    lane.queue.write(block.address(), GIB, 7);
    lane.queue.finish();
    rig.trim().unwrap();

    let import = import(&rig, &export, &lane);
    drop((export, exporter));
    lane.queue.check(import.address(), GIB, 7);
    lane.queue.finish();
    assert_eq!(rig.held(), GIB);
    drop(import);
    assert_eq!(rig.held(), 0);
}

#[test]
fn an_import_stays_mapped_for_the_work_of_every_known_stream() {
    for is_trimmed in [true, false] {
        let rig = Rig::on(Backend::Vmm);
        let ([lane, other], pool) = ([0; 2].map(|_| rig.lane()), exportable(&rig));
        let block = written(&rig, &pool, &lane);
        rig.trim().unwrap();
        let (mappings, import) =
            (rig.sim.mappings(), import(&rig, &rig.export(&block).unwrap(), &lane));
        other.queue.check(import.address(), import.len(), block.address());
        drop(import);
        assert!(other.queue.queued() == 1 && rig.sim.mappings() != mappings);
        if is_trimmed {
            rig.trim_to(usize::MAX).unwrap();
            assert_eq!(rig.sim.mappings(), mappings);
        }
    }
}

#[test]
fn an_importer_refuses_what_is_not_the_whole_export_and_keeps_nothing_of_it() {
    let rig = Rig::new(SimConfig::default().devices(2), Allocator::builder().chunk_size(8 * MIB));
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let export = rig.export(&written(&rig, &pool, &lane)).unwrap();
    let (text, right, null) =
        (export.description(), export.descriptors(), File::open("/dev/null").unwrap());
    assert!(text.ends_with("offset=3145728 len=20971521 chunks=8388608,8388608,8388608"), "{text}");
    let with_last = |len: usize| format!("{}{len}", text.trim_end_matches("8388608"));
    let wrong = [
        ("hello".to_owned(), right.clone(), "its description doesn't start with `cuvmm-export`"),
        (
            text.replace("0 offset", "1 offset"),
            right.clone(),
            "it is on the device with the UUID 0",
        ),
        (text.into(), right[1..].into(), "it has 3 chunks, and 2 descriptors came with it"),
        (
            text.into(),
            vec![right[0], right[1], null.as_fd()],
            "descriptor 2 is not that of an exported",
        ),
        (with_last(10 * MIB), right.clone(), "descriptor 2 is for a chunk of another size"),
        (with_last(9 * MIB), right.clone(), "a chunk's size is not a multiple of 2097152"),
        (with_last(80 * GIB), right.clone(), "it is larger than the device"),
    ];
    let before = (rig.sim.mappings(), rig.sim.ledger().reservations);
    for (text, descriptors, why) in wrong {
        let refusal = rig.import(&text, &descriptors, &lane.stream).unwrap_err().to_string();
        assert!(refusal.starts_with(&format!("the export can't be imported: {why}")), "{refusal}");
        assert_eq!((rig.sim.mappings(), rig.sim.ledger().reservations), before);
    }
}

#[test]
fn no_failing_call_in_an_export_or_an_import_leaks() {
    for spared in 0.. {
        let rig = Rig::on(Backend::Vmm);
        let (lane, pool) = (rig.lane(), exportable(&rig));
        let (block, start) = (written(&rig, &pool, &lane), rig.all_calls());
        rig.sim.inject(Fault::new(Calls::all(), UNKNOWN).after(spared).once());
        let _ = rig
            .export(&block)
            .and_then(|it| rig.import(it.description(), &it.descriptors(), &lane.stream));
        let was_reached = spared < rig.all_calls() - start;
        rig.sim.clear_faults();
        rig.give(block, &lane);
        rig.trim().unwrap();
        assert_eq!((rig.held(), rig.sim.ledger().reservations), (0, 0));
        if !was_reached {
            assert!(spared > 20);
            break;
        }
    }
}

#[test]
fn an_allocator_that_has_only_an_import_waits_for_its_work_at_the_end() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let block = written(&rig, &pool, &lane);
    let (export, queue) = (rig.export(&block).unwrap(), rig.sim.stream(0).unwrap());
    let importer = Allocator::builder().simulated(&rig.sim).build().unwrap();
    let stream = importer.stream(&queue).unwrap();
    let import = importer.import(export.description(), &export.descriptors(), &stream).unwrap();
    queue.check(import.address(), import.len(), block.address());
    drop((import, stream, importer));
    assert_eq!(queue.queued(), 0);
}

#[test]
fn a_driver_that_is_short_or_lost_is_not_blamed_on_the_export() {
    let rig = Rig::on(Backend::Vmm);
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let export = rig.export(&written(&rig, &pool, &lane)).unwrap();
    for code in [OUT_OF_MEMORY, 700] {
        rig.sim.inject(Fault::new(Calls::SHARE, code).once());
        let outcome = rig.import(export.description(), &export.descriptors(), &lane.stream);
        assert!(matches!(outcome, Err(Error::Driver(error)) if error.code == code));
    }
}

#[test]
fn a_refusal_does_not_count_a_pool_that_ends_with_it() {
    let rig = Rig::with(Allocator::builder().limit(GIB));
    let (lane, pool) = (rig.lane(), exportable(&rig));
    let (_wall, block) = (rig.take(512 * MIB, &lane), written(&rig, &pool, &lane));
    let export = rig.export(&block).unwrap();
    rig.free(block).unwrap();
    rig.trim().unwrap();
    drop((pool, export));
    assert_eq!((rig.refused(GIB, &lane).held, rig.held()), (512 * MIB, 512 * MIB));
}
