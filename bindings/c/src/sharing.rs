//! Blocks that go to other processes, and that come from them.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::{ptr, slice};

use allocator::Export;

use crate::arguments::{put, text};
use crate::blocks;
use crate::devices::{self, DEVICES};
use crate::handles::{end_handle, new_handle};
use crate::imports::IMPORTS;
use crate::status::{Failure, Result, Status, c_string, guarded, locked, status_of};

/// With the description and the descriptors that the caller has pointers to.
type Exported = (Export, CString, Vec<c_int>);

/// By handle.
static EXPORTS: Mutex<BTreeMap<u64, Exported>> = Mutex::new(BTreeMap::new());

/// # Safety
/// If the descriptor is open, it must stay so for as long as the result lives.
unsafe fn borrow<'a>(descriptor: c_int) -> Result<BorrowedFd<'a>> {
    // SAFETY: this only asks for a descriptor's flags, and any number may be asked about.
    if unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0 {
        return Err(Failure::invalid(format!(
            "the descriptor {descriptor} is not open in this process"
        )));
    }
    // SAFETY: it is open, and the rest is passed on to the caller.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) })
}

/// Exports a block as a line of text and `count` file descriptors. It must be of an exportable pool, or
/// have been allocated under the setting `exportable`. Send the descriptors over a Unix socket with
/// SCM_RIGHTS. Both stay cuvmm's, and are valid until cuvmm_end_export.
///
/// Until then the memory is not moved, reused or put to sleep, even after the block's free. An
/// importer can read and write all that lies in the block's chunks, and nothing orders its work.
///
/// # Safety
/// The last four must be writable, and `handle` not null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_export(
    pointer: *mut c_void,
    handle: *mut u64,
    description: *mut *const c_char,
    descriptors: *mut *const c_int,
    count: *mut usize,
) -> Status {
    status_of(|| {
        let (key, export) = (new_handle(handle, "export")?, blocks::export(pointer)?);
        let numbers = Vec::from_iter(export.descriptors().iter().map(AsRawFd::as_raw_fd));
        let text = c_string(export.description());
        // SAFETY: the caller's promise. What the two point to stays where it is when they move.
        unsafe {
            put(handle, key);
            put(description, text.as_ptr());
            put(descriptors, numbers.as_ptr());
            put(count, numbers.len());
        }
        locked(&EXPORTS).insert(key, (export, text, numbers));
        Ok(())
    })
}

/// Comes once the importers have finished, or have died. It closes the export's descriptors.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_end_export(handle: u64) -> Status {
    status_of(|| end_handle(&EXPORTS, handle, "export"))
}

/// Maps another process's export of the same device, for work on `stream`, and gives its pointer, or
/// null. The descriptors must be in their order, and can be closed afterwards.
///
/// # Safety
/// `description` must be a C string, `descriptors` have `count` elements, and `bytes` be writable.
/// `stream` must not be destroyed before cuvmm_forget_stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_import(
    device: c_int,
    description: *const c_char,
    descriptors: *const c_int,
    count: usize,
    stream: *mut c_void,
    bytes: *mut usize,
) -> *mut c_void {
    let import = || {
        if descriptors.is_null() && count > 0 {
            return Err(Failure::invalid("the descriptors are null"));
        }
        let allocator = devices::open(device)?;
        // SAFETY: the caller's promises.
        let import = unsafe {
            let numbers = if count == 0 { &[] } else { slice::from_raw_parts(descriptors, count) };
            let borrowed =
                numbers.iter().map(|&number| borrow(number)).collect::<Result<Vec<_>>>()?;
            allocator.import(
                &text(description, "description")?,
                &borrowed,
                &*allocator.stream_of(stream.addr())?,
            )
        }?;
        let address = import.address() as usize;
        // SAFETY: the caller's promise.
        unsafe { put(bytes, import.len()) };
        locked(&IMPORTS).insert(address, (allocator.device(), import));
        Ok(ptr::without_provenance_mut(address))
    };
    guarded(import).unwrap_or(ptr::null_mut())
}

/// Unmaps an import, once all the streams that cuvmm has been given, on any device, have run the work
/// that they have now. It doesn't wait. It fails while another device is in a capture.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_end_import(pointer: *mut c_void) -> Status {
    status_of(|| {
        if devices::is_forked() {
            return Ok(());
        }
        let unknown = || Failure::invalid(format!("{pointer:p} is not an import"));
        let (device, mut import) = locked(&IMPORTS).remove(&pointer.addr()).ok_or_else(unknown)?;
        let outcome = DEVICES.order_import(&mut import);
        if outcome.is_err() {
            locked(&IMPORTS).insert(pointer.addr(), (device, import));
        }
        Ok(outcome?)
    })
}
