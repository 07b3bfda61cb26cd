//! Our `dlsym`, which reaches the programs that load the driver themselves.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::driver::{Dlsym, real_dlsym};
use crate::hooks::{HOOKS, Hook};
use crate::python;

/// It jumps to the function that [`choose`] gives. glibc goes by the return address to find the next
/// library or the caller's scope, so that must stay the program's.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // The third push aligns the stack.
    naked_asm!(
        ".cfi_startproc",
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rdx",
        ".cfi_adjust_cfa_offset 24",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        ".cfi_adjust_cfa_offset -24",
        "jmp rax",
        ".cfi_endproc",
        choose = sym choose,
    )
}

/// The allocator's own calls get the real driver, and so does a library that asks for the next one.
unsafe extern "C" fn choose(
    library: *mut c_void,
    name: *const c_char,
    caller: *const c_void,
) -> Dlsym {
    // SAFETY: `dlsym` needs a C string.
    let name = unsafe { CStr::from_ptr(name) };
    if name == c"cuInit" || name.to_bytes().starts_with(b"cuGetProcAddress") {
        python::warn_if_unserved();
    }
    let is_ours = || library_at(caller) == library_at(choose as *const c_void);
    if library != libc::RTLD_NEXT && hook_for(name).is_some() && !is_ours() {
        find_hook
    } else {
        real_dlsym()
    }
}

unsafe extern "C" fn find_hook(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: they are the arguments of `dlsym`. The real one comes last, so that its error stands.
    unsafe {
        let known = hook_for(CStr::from_ptr(name)).map(|hook| (hook.real.address(), hook.ours));
        let (real, ours) = known.unwrap_or_default();
        match real_dlsym()(library, name) {
            // The program must not take our export for a driver that isn't there.
            found if found == ours && real.is_null() => real_dlsym()(libc::RTLD_NEXT, name),
            found if found == real && !real.is_null() => ours,
            found => found,
        }
    }
}

fn hook_for(name: &CStr) -> Option<&'static Hook> {
    HOOKS.iter().find(|hook| hook.real.name == name)
}

fn library_at(address: *const c_void) -> *mut c_void {
    let mut facts = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: it fills them in unless it gives zero.
    unsafe {
        let is_found = libc::dladdr(address, facts.as_mut_ptr()) != 0;
        if is_found { facts.assume_init().dli_fbase } else { ptr::null_mut() }
    }
}
