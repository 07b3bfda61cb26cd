//! Allocating and freeing in the driver's place.
//!
//! For each `unsafe` function, the arguments must meet the terms of the driver's own.

use std::ffi::c_int;

use allocator::Error;
use allocator::host::DEVICES;

use crate::driver::{self, Call, Code, Forward, Handle, INVALID_VALUE, OUT_OF_MEMORY, SUCCESS};
use crate::options::OPTIONS;
use crate::pools::{self, code_of};
use crate::{contexts, streams};

/// With no `pool`, it is from the current one of the stream's device.
#[inline]
pub(crate) unsafe fn allocate_async(
    call: Call<impl Forward>,
    address: *mut u64,
    bytes: usize,
    pool: Option<Handle>,
    stream: Handle,
) -> Code {
    let stream = call.stream(stream);
    // SAFETY: the caller's promise. We hear of the stream's end before the driver does.
    unsafe {
        if address.is_null() || bytes == 0 || streams::is_capturing(stream) {
            return (call.forward)();
        }
        let host = contexts::of_stream(stream).and_then(contexts::allocator);
        let Some(host) = host.filter(|it| pools::is_default(it.device(), pool)) else {
            return forward_with_room(call);
        };
        match host.allocate_interposed(bytes, stream) {
            Err(Error::Capture(_)) => (call.forward)(),
            outcome => code_of(outcome.map(|new| address.write(new))),
        }
    }
}

/// In a capture the driver refuses what no graph allocated, and so it does ours.
#[inline]
pub(crate) unsafe fn free_async(call: Call<impl Forward>, address: u64, stream: Handle) -> Code {
    let stream = call.stream(stream);
    // SAFETY: the caller's promise, which includes that every use comes before the stream's next work.
    unsafe {
        if DEVICES.first().is_none() || streams::is_capturing(stream) {
            return (call.forward)();
        }
        let Some(context) = contexts::of_stream(stream) else { return (call.forward)() };
        if OPTIONS.serves_all {
            DEVICES.all().for_each(|host| host.end_plain(address));
        }
        let user = contexts::allocator(context);
        match user.map_or(Ok(false), |host| host.free_interposed(address, stream)) {
            Ok(false) => {}
            outcome => return code_of(outcome.map(drop)),
        }
        let Some(owner) = DEVICES.interposed_owner(address) else { return (call.forward)() };
        let ordered = match user {
            Some(peer) => {
                code_of(peer.stream_of(stream).map(|it| _ = owner.record_stream_at(address, &it)))
            }
            // We can record no event in a context of the program's own.
            None => driver::cuStreamSynchronize(stream),
        };
        if ordered == SUCCESS {
            DEVICES.free(owner, address);
        }
        ordered
    }
}

/// What the driver makes of it beside a capture depends on that capture's mode, so it is left to say.
pub(crate) unsafe fn allocate(call: Call<impl Forward>, address: *mut u64, bytes: usize) -> Code {
    let is_ours =
        OPTIONS.serves_all && !address.is_null() && bytes > 0 && !streams::is_any_capture_open();
    let Some(host) = contexts::current().filter(|_| is_ours).and_then(contexts::allocator) else {
        return forward_with_room(call);
    };
    // SAFETY: the caller's promise.
    code_of(host.allocate_plain(bytes).map(|new| unsafe { address.write(new) }))
}

/// For a stream-ordered block it is the program that has waited.
pub(crate) fn free(call: Call<impl Forward>, address: u64) -> Code {
    let Some(owner) = DEVICES.interposed_owner(address) else { return (call.forward)() };
    let was_plain = DEVICES.free_plain(owner, address);
    code_of(was_plain.map(|was_plain| _ = was_plain || DEVICES.free(owner, address)))
}

/// Gives the block, as for the driver's pool.
pub(crate) unsafe fn address_range(
    call: Call<impl Forward>,
    start: *mut u64,
    len: *mut usize,
    address: u64,
) -> Code {
    let Some(range) = DEVICES.interposed_range(address) else { return (call.forward)() };
    // SAFETY: each is null or writable.
    unsafe {
        start.as_mut().into_iter().for_each(|start| *start = range.start);
        len.as_mut().into_iter().for_each(|len| *len = (range.end - range.start) as usize);
    }
    SUCCESS
}

/// The driver's pool has no chunks to give. NCCL would take a block's range for that of the chunk, and
/// map the wrong bytes in its peers.
pub(crate) fn retain_chunk(call: Call<impl Forward>, address: u64) -> Code {
    DEVICES.interposed_range(address).map_or_else(&call.forward, |_| INVALID_VALUE)
}

/// That call opens all the `cuMemAlloc` memory of `owner` to the current context.
pub(crate) fn enable_peer(call: Call<impl Forward>, owner: Handle) -> Code {
    let code = (call.forward)();
    let host =
        Some(owner).filter(|_| code == SUCCESS && OPTIONS.serves_all).and_then(contexts::allocator);
    let peer = host.and_then(|_| contexts::device_of(contexts::current()?));
    host.zip(peer).map_or(code, |(host, peer)| code_of(host.allow_peer(peer as usize)))
}

pub(crate) unsafe fn reset(call: Call<impl Forward>, device: c_int) -> Code {
    if let Some(host) = DEVICES.get(device as usize) {
        streams::forget_device(host.device());
        // SAFETY: the reset comes next, and the driver too needs the other threads to have stopped.
        unsafe { DEVICES.prepare_for_reset(host.device()) };
    }
    (call.forward)()
}

/// The driver takes the idle memory of its own pool before it fails, and can't see ours.
fn forward_with_room(call: Call<impl Forward>) -> Code {
    let trimmed = || DEVICES.all().flat_map(|host| host.trim_to(0)).sum::<usize>();
    match (call.forward)() {
        OUT_OF_MEMORY if trimmed() > 0 => (call.forward)(),
        code => code,
    }
}
