//! What callers have given up, and can't go back to its allocator yet.

use std::sync::Mutex;
use std::{mem, ptr};

use allocator::host::{Captures, Hosted};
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
static ABANDONED: Mutex<Vec<(&'static Hosted, Captures)>> = Mutex::new(Vec::new());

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

pub(crate) fn abandon(allocator: &'static Hosted, pool: Captures) {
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
    let is_its = |(owner, _): &(&Hosted, Captures)| ptr::eq(*owner, allocator);
    // A second thread must not give up while the first is still waiting.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = locked(&TURN);
    let pools: Vec<_> = locked(&ABANDONED).extract_if(.., |pool| is_its(pool)).collect();
    let has_waited = if pools.is_empty() { Ok(false) } else { allocator.wait_for_device() };
    if matches!(has_waited, Ok(true)) {
        drop(pools);
    } else {
        locked(&ABANDONED).extend(pools);
    }
    Ok(free_parked() | has_waited?)
}
