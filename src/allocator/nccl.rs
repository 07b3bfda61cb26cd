//! A warning about the registrations that NCCL makes by itself, which no observer hears of.

use std::env;
use std::sync::Once;

use crate::error::warn;

/// A pool with exportable chunks is about to sleep while a graph exists. NCCL may have had its peers map the
/// pool's chunks for that graph, and they would go on using the old ones after the waking.
pub(super) fn warn_of_graph_registrations(pool: &str) {
    static ONCE: Once = Once::new();
    if env::var_os("NCCL_GRAPH_REGISTER").is_none_or(|value| value != "0") && is_loaded() {
        ONCE.call_once(|| {
            warn(&format!(
                "the exportable pool {pool:?} sleeps while a graph exists: if that graph has NCCL \
                 calls on its blocks, other ranks will use the wrong memory, unless \
                 NCCL_GRAPH_REGISTER=0 is set"
            ));
        });
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn is_loaded() -> bool {
    use libloading::os::unix::{Library, RTLD_LAZY};
    const RTLD_NOLOAD: i32 = 4;
    // SAFETY: with this flag nothing is loaded, so no initialiser runs.
    unsafe { Library::open(Some("libnccl.so.2"), RTLD_LAZY | RTLD_NOLOAD) }.is_ok()
}

#[cfg(not(target_os = "linux"))]
fn is_loaded() -> bool {
    false
}
