//! The devices' default pools, for which we stand in. Each call is made on the real pool as well, since
//! that still serves the program's own contexts.

use std::ffi::{c_int, c_uint, c_void};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use allocator::Gauge;
use allocator::host::{DEVICES, Hosted, MAX_DEVICES};

use crate::contexts;
use crate::driver::{self, Call, Code, Forward, Handle, INVALID_VALUE, SUCCESS, answer};

const RESERVED_NOW: c_uint = 5;
const RESERVED_HIGH: c_uint = 6;
const USED_NOW: c_uint = 7;
const USED_HIGH: c_uint = 8;

/// `CUmemAccessDesc`.
#[repr(C)]
pub(crate) struct Access {
    kind: c_uint,
    device: c_int,
    flags: c_uint,
}

const DEVICE_LOCATION: c_uint = 1;

/// Until the program chooses a device's pool, nobody need ask which that is.
static HAS_CHOSEN: AtomicBool = AtomicBool::new(false);

/// By device, the reserved and the used bytes. The library resets its peaks together, and a pool one at a time.
static EARLIER_HIGHS: [[AtomicU64; 2]; MAX_DEVICES] =
    [const { [const { AtomicU64::new(0) }; 2] }; MAX_DEVICES];

pub(crate) fn choose(call: Call<impl Forward>) -> Code {
    HAS_CHOSEN.store(true, Relaxed);
    (call.forward)()
}

/// Whether `pool`, or else the device's current one, is its default pool.
#[inline]
pub(crate) fn is_default(device: usize, pool: Option<Handle>) -> bool {
    if pool.is_none() && !HAS_CHOSEN.load(Relaxed) {
        return true;
    }
    // SAFETY: both write to a local.
    unsafe {
        let pool = pool.or_else(|| answer(|it| driver::cuDeviceGetMemPool(it, device as c_int)));
        pool == answer(|it| driver::cuDeviceGetDefaultMemPool(it, device as c_int))
    }
}

/// # Safety
/// As for `cuMemPoolGetAttribute`.
pub(crate) unsafe fn get(
    call: Call<impl Forward>,
    pool: Handle,
    name: c_uint,
    value: *mut c_void,
) -> Code {
    let code = (call.forward)();
    if let (SUCCESS, RESERVED_NOW..=USED_HIGH, Some(host)) = (code, name, standing_in_for(pool)) {
        let index = usize::from(name >= USED_NOW);
        let is_high = [RESERVED_HIGH, USED_HIGH].contains(&name);
        let own = if is_high { highs(host)[index] } else { gauges(host)[index].current as u64 };
        let value = value.cast::<u64>();
        // SAFETY: the driver has just written a 64-bit number there.
        unsafe { value.write_unaligned(value.read_unaligned() + own) };
    }
    code
}

/// The driver takes only zero for a high-water mark.
pub(crate) fn set(call: Call<impl Forward>, pool: Handle, name: c_uint) -> Code {
    let code = (call.forward)();
    if let (SUCCESS, RESERVED_HIGH | USED_HIGH, Some(host)) = (code, name, standing_in_for(pool)) {
        let mut kept = highs(host);
        kept[usize::from(name == USED_HIGH)] = 0;
        EARLIER_HIGHS[host.device()]
            .iter()
            .zip(kept)
            .for_each(|(to, high)| to.store(high, Relaxed));
        host.reset_peak_stats();
    }
    code
}

pub(crate) fn trim(call: Call<impl Forward>, pool: Handle, keep: usize) -> Code {
    match ((call.forward)(), standing_in_for(pool)) {
        (SUCCESS, Some(host)) => code_of(host.trim_idle_to(keep).map(drop)),
        (code, _) => code,
    }
}

/// Access that has been given is never taken back.
///
/// # Safety
/// As for `cuMemPoolSetAccess`.
pub(crate) unsafe fn set_access(
    call: Call<impl Forward>,
    pool: Handle,
    list: *const Access,
    count: usize,
) -> Code {
    let code = (call.forward)();
    let owner = driver::ordinals().filter(|_| code == SUCCESS && count > 0);
    let mut owner = owner.filter(|&device| is_default(device as usize, Some(pool)));
    let Some(host) = owner.next().and_then(contexts::open) else { return code };
    // SAFETY: the driver has just read that many.
    let list = unsafe { slice::from_raw_parts(list, count) };
    let peers = list.iter().filter(|it| it.kind == DEVICE_LOCATION && it.flags != 0);
    let mut peers = peers.map(|it| it.device as usize).filter(|&peer| peer != host.device());
    code_of(peers.try_for_each(|peer| host.allow_peer(peer)))
}

pub(crate) fn code_of(outcome: allocator::Result<()>) -> Code {
    match outcome {
        Ok(()) => SUCCESS,
        Err(allocator::Error::OutOfMemory(_)) => driver::OUT_OF_MEMORY,
        Err(allocator::Error::Driver(error)) => error.code,
        Err(_) => INVALID_VALUE,
    }
}

fn standing_in_for(pool: Handle) -> Option<&'static Hosted> {
    DEVICES.all().find(|host| is_default(host.device(), Some(pool)))
}

fn gauges(host: &Hosted) -> [Gauge; 2] {
    let stats = host.stats();
    [stats.reserved_bytes.all, stats.requested_bytes.all]
}

fn highs(host: &Hosted) -> [u64; 2] {
    let (earlier, gauges) = (&EARLIER_HIGHS[host.device()], gauges(host));
    [0, 1].map(|index| earlier[index].load(Relaxed).max(gauges[index].peak as u64))
}
