//! What only the class for PyTorch calls, which declares it in `calls.hpp`. None of it is promised.

use std::ffi::{CStr, c_int, c_void};
use std::{ptr, slice};

use allocator::host::{Captures, PoolBlock};

use crate::observers::observer_from;
use crate::pools::{self, Known};
use crate::status::{Result, Status, guarded, locked, status_of};
use crate::{devices, owners};

/// It must not throw.
type BlockVisitor = unsafe extern "C" fn(context: *mut c_void, block: *const PoolBlock);
type AddressVisitor = unsafe extern "C" fn(context: *mut c_void, address: u64);

/// As `cuvmm_chunk_observer`, with the device for a context, and with the oldest handle of the chunk's
/// pool or 0.
type ChunkObserver =
    extern "C" fn(device: c_int, is_mapped: bool, start: u64, bytes: usize, pool: u64);

fn with_captures<T>(pool: u64, work: impl FnOnce(&Known, &Captures) -> Result<T>) -> Result<T> {
    let known = pools::find(pool)?;
    work(&known, locked(&known.captures).as_ref().ok_or_else(|| pools::unknown(pool))?)
}

/// `Hosted::allocate_in`.
///
/// # Safety
/// As for cuvmm_allocate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pytorch_allocate(
    pool: u64,
    bytes: usize,
    stream: *mut c_void,
) -> *mut c_void {
    let allocate = || {
        let known = pools::find(pool)?;
        // SAFETY: the caller's promise.
        let stream = unsafe { known.allocator.stream_of(stream.addr()) }?;
        let is_origin =
            locked(&known.captures).as_ref().is_some_and(|it| it.is_only_origin(&stream));
        let address = known.allocator.allocate_in(&known.pool, bytes, &stream, is_origin)?;
        owners::note(address, known.allocator);
        Ok(ptr::without_provenance_mut(address as usize))
    };
    guarded(allocate).unwrap_or(ptr::null_mut())
}

/// `Captures::nest`.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pytorch_nest(pool: u64, capture: u64) -> Status {
    status_of(|| with_captures(pool, |_, graphs| Ok(graphs.nest(capture)?)))
}

/// Visits the live blocks in the memory of the pool's graphs, or the pool's others.
///
/// # Safety
/// `visitor` must be able to take `context`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pytorch_visit_blocks(
    pool: u64,
    of_graphs: bool,
    visitor: BlockVisitor,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        let blocks = with_captures(pool, |Known { allocator, .. }, graphs| {
            Ok(if of_graphs {
                allocator.checkpoint(graphs)
            } else {
                allocator.blocks_beside(graphs)
            })
        })?;
        // SAFETY: the caller's promise.
        blocks.iter().for_each(|block| unsafe { visitor(context, block) });
        Ok(())
    })
}

/// `Hosted::restore`. It visits the blocks that have ended.
///
/// # Safety
/// As above, and `blocks` must have `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pytorch_restore(
    pool: u64,
    blocks: *const PoolBlock,
    count: usize,
    visitor: AddressVisitor,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let blocks = if count == 0 { &[] } else { unsafe { slice::from_raw_parts(blocks, count) } };
        with_captures(pool, |known, graphs| {
            for address in known.allocator.restore(graphs, blocks)? {
                owners::take(address);
                // SAFETY: the caller's promise.
                unsafe { visitor(context, address) };
            }
            blocks.iter().for_each(|block| owners::note(block.address, known.allocator));
            Ok(())
        })
    })
}

/// Like cuvmm_pool_observe, for all of a device's chunks and for good.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pytorch_observe(device: c_int, observer: ChunkObserver) -> Status {
    status_of(|| {
        let allocator = devices::open(device)?;
        let device = allocator.device();
        std::mem::forget(allocator.observe(observer_from(move |is_mapped, range| {
            let pool = pools::oldest_handle(device, range.pool_number());
            for chunk in range.chunks() {
                let bytes = (chunk.end - chunk.start) as usize;
                observer(device as c_int, is_mapped, chunk.start, bytes, pool);
            }
        })));
        Ok(())
    })
}

/// `Hosted::on_shortage`.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pytorch_on_shortage(
    device: c_int,
    hook: extern "C" fn(device: c_int) -> bool,
) -> Status {
    status_of(|| devices::open(device).map(|it| it.on_shortage(move || hook(device))))
}

/// `Hosted::name_places`. The hook writes a C string, if it knows of the block, over `most` zero bytes.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pytorch_name_places(
    device: c_int,
    hook: extern "C" fn(address: u64, name: *mut u8, most: usize),
) -> Status {
    let place = move |address| {
        let mut name = [0; 512];
        hook(address, name.as_mut_ptr(), name.len());
        let name = CStr::from_bytes_until_nul(&name).ok()?;
        (!name.is_empty()).then(|| name.to_string_lossy().into_owned())
    };
    status_of(|| devices::open(device).map(|it| it.name_places(place)))
}
