//! What callers have given up, and can't go back to its allocator yet.

use std::sync::{Mutex, MutexGuard};
use std::{mem, ptr};

use allocator::host::{GraphPool, Hosted};
use allocator::{Block, Remedy};

use crate::devices;
use crate::status::{Result, locked};

pub(crate) struct Live {
    pub allocator: &'static Hosted,
    pub block: Block,
    /// A bit for each other device that has a stream recorded for it.
    pub far_devices: u64,
}

/// Freed while another device that uses them could not be fenced.
static PARKED: Mutex<Vec<Live>> = Mutex::new(Vec::new());

/// Their graphs' launches may be queued on any stream.
static ABANDONED: Mutex<Vec<(&'static Hosted, GraphPool)>> = Mutex::new(Vec::new());

/// Held to wait for a whole device, and to announce a capture, which that wait would break.
pub(crate) fn between_device_waits() -> MutexGuard<'static, ()> {
    static WAITING: Mutex<()> = Mutex::new(());
    locked(&WAITING)
}

pub(crate) fn free_after_far_devices(live: Live) {
    reclaim_when_short(live.allocator);
    locked(&PARKED).push(live);
    free_parked();
}

/// Says whether any could be freed.
pub(crate) fn free_parked() -> bool {
    let mut parked = locked(&PARKED);
    let count = parked.len();
    for Live { allocator, block, far_devices } in mem::take(&mut *parked) {
        let others = devices::all_open().filter(|it| far_devices >> it.device() & 1 == 1);
        let refused = allocator.free_after(block, others).err();
        parked.extend(refused.map(|block| Live { allocator, block, far_devices }));
    }
    parked.len() < count
}

pub(crate) fn abandon(allocator: &'static Hosted, pool: GraphPool) {
    reclaim_when_short(allocator);
    locked(&ABANDONED).push((allocator, pool));
}

fn reclaim_when_short(allocator: &'static Hosted) {
    allocator.on_out_of_memory(move |_, _| match reclaim(allocator) {
        Ok(true) => Remedy::Retry,
        _ => Remedy::Fail,
    });
}

/// For a trim or a shortage: it may wait for the device. Says whether anything came back.
#[cold]
pub(crate) fn reclaim(allocator: &Hosted) -> Result<bool> {
    let is_its = |(owner, _): &(&Hosted, GraphPool)| ptr::eq(*owner, allocator);
    let _no_capture_begins = between_device_waits();
    let pools: Vec<_> = locked(&ABANDONED).extract_if(.., |pool| is_its(pool)).collect();
    let has_waited = if pools.is_empty() { Ok(false) } else { allocator.wait_for_device() };
    if matches!(has_waited, Ok(true)) {
        drop(pools);
    } else {
        locked(&ABANDONED).extend(pools);
    }
    Ok(free_parked() | has_waited?)
}
