//! The allocator on a real GPU with 16 GiB or more and no other user:
//! `cargo test --release --features cublas --test gpu -- --ignored`.

/// Runs each function as two tests, one for each backend.
macro_rules! on_both_backends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs a GPU"]
            fn vmm() {
                super::$test(cuvmm::Backend::Vmm);
            }

            #[test]
            #[ignore = "needs a GPU"]
            fn fallback() {
                super::$test(cuvmm::Backend::Fallback);
            }
        }
    )*};
}

mod buffers;
mod card;
#[cfg(feature = "cublas")]
mod cublas;
mod graphs;
mod growables;
mod inspection;
mod memory;
mod overflow;
mod pools;
mod streams;
