//! What only the Python package calls. It is not in the header, and none of it is promised.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, slice, thread};

use allocator::host::{Extent, Scope};

use crate::arguments::{put, text};
use crate::status::{Status, status_of};
use crate::{devices, ort, scopes};

type Object = *mut c_void;

/// A context variable whose value is `bytes`: the ids of the running task's scopes, in native order.
/// The functions are those of Python's C interface that read it. They run no Python code, so they
/// neither swallow a signal nor disturb an exception that is on its way.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tasks {
    variable: Object,
    gil_ensure: unsafe extern "C" fn() -> c_int,
    gil_release: unsafe extern "C" fn(c_int),
    context_var_get: unsafe extern "C" fn(Object, Object, *mut Object) -> c_int,
    bytes_as_string_and_size: unsafe extern "C" fn(Object, *mut *const u8, *mut isize) -> c_int,
    dec_ref: unsafe extern "C" fn(Object),
}

// SAFETY: the variable is only used under Python's lock.
unsafe impl Send for Tasks {}
// SAFETY: as above.
unsafe impl Sync for Tasks {}

static TASKS: OnceLock<Tasks> = OnceLock::new();

/// Python kills a thread that asks for its lock while it shuts down, which would abort the process
/// from inside a call. So the asking ends before that.
static IS_EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_ASKING: AtomicUsize = AtomicUsize::new(0);

fn running_task() -> Vec<u64> {
    THREADS_ASKING.fetch_add(1, SeqCst);
    let ids = TASKS.get().filter(|_| !IS_EXITING.load(SeqCst)).map(read_ids);
    THREADS_ASKING.fetch_sub(1, SeqCst);
    ids.unwrap_or_default()
}

fn read_ids(python: &Tasks) -> Vec<u64> {
    let (mut value, mut start, mut len, mut ids) = (ptr::null_mut(), ptr::null(), 0, Vec::new());
    // SAFETY: the rest is called under Python's lock, and the bytes are read while we own a reference.
    unsafe {
        let state = (python.gil_ensure)();
        (python.context_var_get)(python.variable, ptr::null_mut(), &mut value);
        if !value.is_null() && (python.bytes_as_string_and_size)(value, &mut start, &mut len) == 0 {
            let (words, _) = slice::from_raw_parts(start, len as usize).as_chunks();
            ids.extend(words.iter().copied().map(u64::from_ne_bytes));
        }
        (python.dec_ref)(value);
        (python.gil_release)(state);
    }
    ids
}

/// # Safety
/// `tasks` must be null, for a scope of the whole thread, or be valid with a variable that lives for good.
unsafe fn extent(tasks: *const Tasks) -> Extent {
    // SAFETY: passed on to the caller.
    let Some(&tasks) = (unsafe { tasks.as_ref() }) else { return Extent::Thread };
    TASKS.get_or_init(|| tasks);
    Extent::Tasks(running_task)
}

/// cuvmm_pool_use, for a thread or for its tasks.
///
/// # Safety
/// As for that, and for [`extent`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_use(
    pool: u64,
    tasks: *const Tasks,
    handle: *mut u64,
) -> Status {
    // SAFETY: the caller's promises.
    status_of(|| unsafe { scopes::use_pool(pool, extent(tasks), handle) })
}

/// The same for a label, which cuvmm_end_use ends too. In a forked child it has no effect.
///
/// # Safety
/// As above, and `label` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_label(
    label: *const c_char,
    tasks: *const Tasks,
    handle: *mut u64,
) -> Status {
    // SAFETY: the caller's promises.
    status_of(|| unsafe {
        if devices::is_forked() {
            put(handle, 0);
            return Ok(());
        }
        scopes::keep(Scope::of_label(text(label, "label")?.into_owned(), extent(tasks)), handle)
    })
}

/// Ends the effect of tasks' scopes. It comes before Python shuts down, and without Python's lock.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_python_exit() {
    IS_EXITING.store(true, SeqCst);
    while THREADS_ASKING.load(SeqCst) > 0 && !devices::is_forked() {
        thread::yield_now();
    }
}

/// Makes this thread's calls of ONNX Runtime's allocating functions use `device`, or with a negative
/// one their own again. Gives the earlier choice.
#[unsafe(no_mangle)]
pub extern "C" fn cuvmm_python_ort_device(device: c_int) -> c_int {
    ort::CHOSEN_DEVICE.replace(device)
}

/// `Devices::configure`. It loads no driver, and in a forked child has no effect.
///
/// # Safety
/// `settings` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_python_configure(
    settings: *const c_char,
    are_defaults: bool,
) -> Status {
    status_of(|| {
        if devices::is_forked() {
            return Ok(());
        }
        #[cfg(all(
            feature = "run",
            target_os = "linux",
            target_env = "gnu",
            target_arch = "x86_64"
        ))]
        cuvmm_run::note_python_package();
        // SAFETY: the caller's promise.
        Ok(devices::DEVICES.configure(&unsafe { text(settings, "settings") }?, are_defaults)?)
    })
}
