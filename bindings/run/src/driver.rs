//! The real driver's functions. The driver is never loaded from here: the program does that.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

/// A `CUresult`.
pub(crate) type Code = c_uint;
/// A stream, context, pool or graph.
pub(crate) type Handle = usize;

pub(crate) const SUCCESS: Code = 0;
pub(crate) const INVALID_VALUE: Code = 1;
pub(crate) const OUT_OF_MEMORY: Code = 2;
pub(crate) const NOT_FOUND: Code = 500;

pub(crate) const LEGACY_STREAM: Handle = 1;
pub(crate) const PER_THREAD_STREAM: Handle = 2;

pub(crate) type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// glibc's `dlsym`, which ours hides.
pub(crate) fn real_dlsym() -> Dlsym {
    static FOUND: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
    let find = || {
        // SAFETY: both are C strings.
        unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) }
    };
    // SAFETY: every glibc for x86-64 has that version, with this signature.
    unsafe { transmute::<*mut c_void, Dlsym>(remembered(&FOUND, find)) }
}

/// A lock could deadlock with the loader's, so two threads may both look.
#[inline]
fn remembered(slot: &AtomicPtr<c_void>, find: impl FnOnce() -> *mut c_void) -> *mut c_void {
    if slot.load(Relaxed).is_null() {
        slot.store(find(), Relaxed);
    }
    slot.load(Relaxed)
}

pub(crate) struct Function {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Function {
    /// `name` ends in a zero byte.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a bad name") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Null if the driver is not loaded, or lacks it.
    #[inline]
    pub fn address(&self) -> *mut c_void {
        remembered(&self.address, || {
            // SAFETY: it is a C string, and nothing is loaded. The handle is never closed.
            let open = |name: &CStr| unsafe {
                libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD)
            };
            let mut loaded = [c"libcuda.so.1", c"libcuda.so"].into_iter().map(open);
            let library = loaded.find(|it| !it.is_null());
            // SAFETY: the handle is open, and the name a C string.
            library.map_or(ptr::null_mut(), |it| unsafe { real_dlsym()(it, self.name.as_ptr()) })
        })
    }
}

/// Calls the address of a [`Function`] with this signature.
macro_rules! call {
    ($address:expr, ($($argument:ident: $type:ty),*)) => {{
        type Signature = Option<unsafe extern "C" fn($($type),*) -> $crate::driver::Code>;
        let address = $address;
        // SAFETY: the signature is the one in `cuda.h`, and the arguments are the caller's promise.
        unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, Signature>(address)
                .map_or($crate::driver::NOT_FOUND, |function| function($($argument),*))
        }
    }};
}
pub(crate) use call;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// The arguments must meet the function's terms in `cuda.h`.
        #[allow(non_snake_case)]
        #[inline]
        pub(crate) unsafe fn $name($($argument: $type),*) -> Code {
            static REAL: Function = Function::new(concat!(stringify!($name), "\0"));
            call!(REAL.address(), ($($argument: $type),*))
        }
    )*};
}

functions! {
    cuGetProcAddress(name: *const c_char, found: *mut *mut c_void, version: c_int, flags: u64);
    cuDeviceGetCount(count: *mut c_int);
    cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, is_active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuDeviceGetDefaultMemPool(pool: *mut Handle, device: c_int);
    cuDeviceGetMemPool(pool: *mut Handle, device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuStreamGetCtx(stream: Handle, context: *mut Handle);
    cuStreamIsCapturing(stream: Handle, status: *mut c_uint);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamDestroy_v2(stream: Handle);
    cuGraphDestroy(graph: Handle);
}

/// What a function writes through its pointer, if it succeeds.
#[inline]
pub(crate) fn answer<T: Default>(ask: impl FnOnce(*mut T) -> Code) -> Option<T> {
    let mut answer = T::default();
    (ask(&raw mut answer) == SUCCESS).then_some(answer)
}

pub(crate) fn ordinals() -> std::ops::Range<c_int> {
    // SAFETY: writes to a local.
    0..answer(|it| unsafe { cuDeviceGetCount(it) }).unwrap_or(0)
}

/// One call of the program's.
#[derive(Clone, Copy)]
pub(crate) struct Call<F> {
    /// Makes it, with its own arguments, on the real driver.
    pub forward: F,
    /// What it means by the null stream.
    pub default_stream: Handle,
}

impl<F> Call<F> {
    #[inline]
    pub fn stream(&self, handle: Handle) -> Handle {
        if handle == 0 { self.default_stream } else { handle }
    }
}

/// The type of [`Call::forward`].
pub(crate) trait Forward: Fn() -> Code {}

impl<F: Fn() -> Code> Forward for F {}
