//! A process's allocators, and the rules that span them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use super::captures::Captures;
use super::hosted::Hosted;
use super::unopened;
use crate::allocator::{Allocator, Builder, Import, Pool};
use crate::error::{Error, Result};
use crate::settings::{self, Change};
use crate::snapshot::Snapshot;
use crate::sync::locked;

/// A block has a bit for each device that uses it.
pub const MAX_DEVICES: usize = u64::BITS as usize;

/// The process's own, which all its hosts share. They are never dropped, so a free at exit is safe.
pub static DEVICES: Devices = Devices::new();

/// At most one allocator for each device. Memory is neither reused nor unmapped while a stream that
/// was recorded for it, on any device, has work on it. No lock here is held by one device while
/// another waits.
pub struct Devices {
    allocators: [OnceLock<Hosted>; MAX_DEVICES],
    making: [Mutex<()>; MAX_DEVICES],
    /// The ordinal of the allocator that was made first. Like the next, it is set before any can be had.
    first: AtomicUsize,
    has_several: AtomicBool,
    /// For every device, with no key twice.
    settings: Mutex<Vec<Change>>,
}

#[allow(unsafe_code)]
impl Devices {
    /// None is open.
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self {
            allocators: [const { OnceLock::new() }; MAX_DEVICES],
            making: [const { Mutex::new(()) }; MAX_DEVICES],
            first: AtomicUsize::new(MAX_DEVICES),
            has_several: AtomicBool::new(false),
            settings: Mutex::new(Vec::new()),
        }
    }

    /// The device's allocator, if it has been made.
    #[inline]
    pub fn get(&self, ordinal: usize) -> Option<&Hosted> {
        self.allocators.get(ordinal)?.get()
    }

    /// The same, and makes it with these settings if need be. `ordinal` is below [`MAX_DEVICES`].
    pub fn open(&self, ordinal: usize, settings: Builder) -> Result<&Hosted> {
        let _alone = self.get(ordinal).is_none().then(|| locked(&self.making[ordinal]));
        if let Some(allocator) = self.get(ordinal) {
            return Ok(allocator);
        }
        let allocator = Hosted::new(self.with_shared_settings(settings).device(ordinal))?;
        if self.first.compare_exchange(MAX_DEVICES, ordinal, Relaxed, Relaxed).is_err() {
            self.has_several.store(true, Relaxed);
        }
        Ok(self.allocators[ordinal].get_or_init(|| allocator))
    }

    /// Changes settings for all devices, open or not, and opens none. With `are_defaults`, the keys
    /// that `CUVMM_CONF` has are left out. A bad `CUVMM_CONF` is an error either way.
    pub fn configure(&self, text: &str, are_defaults: bool) -> Result<()> {
        let (mut changes, chosen) = (settings::parse(text)?, settings::from_environment()?);
        let is_among = |change: &Change, all: &[Change]| all.iter().any(|it| it.has_key_of(change));
        changes.retain(|change| !(are_defaults && is_among(change, &chosen)));
        let mut shared = locked(&self.settings);
        shared.retain(|earlier| !is_among(earlier, &changes));
        shared.extend(changes.iter().cloned());
        drop(shared);
        for (ordinal, making) in self.making.iter().enumerate() {
            // One that is being made may have missed them.
            drop(locked(making));
            self.get(ordinal).map_or(Ok(()), |allocator| allocator.apply(&changes))?;
        }
        Ok(())
    }

    /// The snapshot that the device's allocator would start with.
    pub fn empty_snapshot(&self, device: usize) -> Result<Snapshot> {
        unopened::empty_snapshot(device, self.with_shared_settings(Builder::default()))
    }

    /// The allocator that was made first.
    #[inline]
    pub fn first(&self) -> Option<&Hosted> {
        self.get(self.first.load(Relaxed))
    }

    /// Whether there is more than one.
    #[inline]
    pub fn has_several(&self) -> bool {
        self.has_several.load(Relaxed)
    }

    /// Those that have been made.
    pub fn all(&self) -> impl Iterator<Item = &Hosted> {
        self.allocators.iter().filter_map(OnceLock::get)
    }

    /// Frees the block that starts at the address, and says whether `owner` had one.
    #[inline]
    pub fn free(&self, owner: &Hosted, address: u64) -> bool {
        owner.free_at(address, |bits| {
            let peers = self.all().filter(|peer| bits >> peer.device() & 1 == 1);
            peers.map(|peer| Allocator::clone(peer)).collect()
        })
    }

    /// [`Captures::end`]. The frees that the capture has held up on other devices then go ahead.
    pub fn end_capture(&self, graphs: &mut Captures) -> Result<()> {
        graphs.end()?;
        self.all().for_each(Hosted::retry_deferred_frees);
        Ok(())
    }

    /// Ends graphs, and any capture that they have open. With `may_run_anywhere` they are
    /// [abandoned](Hosted::abandon).
    pub fn end_graphs(&self, owner: &Hosted, graphs: Captures, may_run_anywhere: bool) {
        if may_run_anywhere {
            owner.abandon(graphs)
        } else {
            drop(graphs)
        }
        self.all().for_each(Hosted::retry_deferred_frees);
    }

    /// Makes an import outlast the work that the known streams of the other devices have now.
    pub fn order_import(&self, import: &mut Import) -> Result<()> {
        for other in self.others(import.device()) {
            let fence = other.lock().fence_everything()?;
            let in_capture = Error::Capture("another device may be using the import");
            import.fences.push(fence.ok_or(in_capture)?);
        }
        Ok(())
    }

    /// [`Pool::sleep`], after the known streams of the other devices.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], but that those streams may have work on the pool.
    pub unsafe fn sleep(&self, pool: &Pool, saves: bool) -> Result<()> {
        pool.fall_asleep(saves, || {
            let has_waited = self.wait_for_others(pool.allocator().device())?;
            has_waited.then_some(()).ok_or_else(Error::sleep_in_capture)
        })
    }

    /// [`Allocator::rebalance`], after the known streams of the other devices.
    ///
    /// # Safety
    /// As for [`Allocator::rebalance`], but that those streams may have work on the memory.
    pub unsafe fn rebalance(&self, host: &Hosted) -> Result<()> {
        host.rebalance_after(|| {
            let has_waited = self.wait_for_others(host.device())?;
            has_waited.then_some(()).ok_or_else(Error::rebalance_in_capture)
        })
    }

    /// Waits for the whole of one device, and for the known streams of the others. It says no instead
    /// if a capture is in the way.
    pub(super) fn wait_for_all(&self, device: usize) -> Result<bool> {
        Ok(self.wait_for_others(device)?
            && self.get(device).map_or(Ok(true), |it| it.wait_for_device())?)
    }

    /// The same for the others alone.
    fn wait_for_others(&self, device: usize) -> Result<bool> {
        for other in self.others(device) {
            let Some(fence) = other.lock().fence_everything()? else { return Ok(false) };
            fence.wait()?;
        }
        Ok(true)
    }

    fn with_shared_settings(&self, settings: Builder) -> Builder {
        settings.starting_with(&locked(&self.settings))
    }

    pub(super) fn others(&self, device: usize) -> impl Iterator<Item = &Hosted> {
        self.all().filter(move |other| other.device() != device)
    }
}
