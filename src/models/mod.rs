//! Each owner of the core's state by itself, under random operations, beside a plain model.
//!
//! A run takes its choices from bytes, and panics where the two disagree. The unit tests give it
//! seeded bytes, and the fuzz target `owners` its own.

mod choices;

mod address_table;
mod alias_table;
mod backing;
mod block_map;
mod capture_table;
mod chunk_table;
mod epochs;
mod holds;
mod placement;
mod pool_table;
mod recorder;
mod stream_fences;
mod workspaces;

use self::choices::Choices;

macro_rules! owners {
    ($($owner:ident),*) => {
        /// The first byte chooses the owner.
        pub fn run(bytes: &[u8]) {
            let (owners, mut choices) = ([$($owner::run as fn(&mut Choices<'_>)),*], Choices(bytes));
            owners[choices.below(owners.len())](&mut choices);
        }

        #[cfg(test)]
        mod tests {
            $(#[test]
            fn $owner() {
                for seed in 0..500 {
                    let mut bytes = vec![0; 2 * seed];
                    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
                    super::$owner::run(&mut super::Choices(&bytes));
                }
            })*
        }
    };
}

owners!(
    address_table,
    alias_table,
    backing,
    block_map,
    capture_table,
    chunk_table,
    epochs,
    holds,
    placement,
    pool_table,
    recorder,
    stream_fences,
    workspaces
);
