//! Names the library, so that a process loads it once however many parts of it link to it.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // It is never unloaded either: hosts keep its memory, and pointers to its functions.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuvmm.so,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
