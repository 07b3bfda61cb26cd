//! The `cuvmm` command.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::ExitCode;

/// Rust aborts when the host refuses memory, as it does under `ulimit -v`.
struct ExitsWhenRefused;

#[global_allocator]
static HOST_MEMORY: ExitsWhenRefused = ExitsWhenRefused;

fn granted(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null() { cuvmm::cli::exit_for_host_memory() } else { pointer }
}

// SAFETY: every call is passed on as it is, and none unwinds.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for ExitsWhenRefused {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        granted(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        granted(unsafe { System.realloc(pointer, layout, size) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn main() -> ExitCode {
    cuvmm::cli::main()
}
