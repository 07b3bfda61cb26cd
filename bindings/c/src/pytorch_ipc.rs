//! The handles of PyTorch's tensors for other processes. None of it is promised.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;
use std::sync::{Mutex, OnceLock};

use allocator::host::ipc::{Exporter, Importer};

use crate::arguments::text;
use crate::devices::{self, DEVICES};
use crate::status::{Result, Status, c_string, guarded, locked, status_of};
use crate::{blocks, owners};

type TextVisitor = unsafe extern "C" fn(context: *mut c_void, text: *const c_char);
type DeathHook = unsafe extern "C" fn(receipt: *const c_char);

static IMPORTER: Importer = Importer::new();

/// It starts at the first offer.
fn exporter(on_death: DeathHook) -> Result<&'static Exporter> {
    static EXPORTER: OnceLock<Exporter> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());
    let _alone = locked(&STARTING);
    if let Some(exporter) = EXPORTER.get() {
        return Ok(exporter);
    }
    // SAFETY: the text outlives the call, and any thread may make it.
    let new = Exporter::start(move |receipt| unsafe { on_death(c_string(receipt).as_ptr()) })?;
    Ok(EXPORTER.get_or_init(|| new))
}

/// `Exporter::offer`, which visits the handle.
///
/// # Safety
/// `visitor` must be able to take `context`. Neither function may throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pytorch_offer(
    pointer: *mut c_void,
    on_death: DeathHook,
    visitor: TextVisitor,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        devices::require_parent()?;
        let (address, unknown) = (pointer.addr() as u64, || blocks::unknown(pointer));
        let owner = owners::find(address).ok_or_else(unknown)?;
        let handle = exporter(on_death)?.offer(owner, address)?.ok_or_else(unknown)?;
        // SAFETY: the caller's promise.
        unsafe { visitor(context, c_string(&handle).as_ptr()) };
        Ok(())
    })
}

/// `Importer::open`. It gives null on failure.
///
/// # Safety
/// `handle` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_pytorch_open(device: c_int, handle: *const c_char) -> *mut c_void {
    let open = || {
        // SAFETY: the caller's promise.
        let address = IMPORTER.open(devices::open(device)?, &unsafe { text(handle, "handle") }?)?;
        Ok(ptr::without_provenance_mut(address as usize))
    };
    guarded(open).unwrap_or(ptr::null_mut())
}

/// `Importer::close`. With null it only finishes what has been put off.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_pytorch_close(pointer: *mut c_void) -> Status {
    status_of(|| {
        if !devices::is_forked() {
            IMPORTER.close(&DEVICES, pointer.addr() as u64);
        }
        Ok(())
    })
}
