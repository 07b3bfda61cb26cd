//! Host memory behind device addresses, rebalancing, and the room that other libraries need.

#![allow(unsafe_code)]

use cuvmm::Allocator;

use crate::card::*;
use crate::graphs::launch;

#[test]
#[ignore = "needs a GPU"]
fn blocks_and_a_graph_keep_their_contents_on_the_way_to_the_host_and_back() -> Fallible {
    let card = Card::take();
    let allocator = Allocator::builder().limit(256 * MIB).overflow(GIB).build()?;
    let (lane, on_host) = (card.lane(&allocator), || allocator.stats().overflow_bytes.current);
    let [cold, spike, across, small] =
        [100 * MIB, 100 * MIB, 101 * MIB, 4096].map(|it| lane.fill(it).unwrap());
    assert_eq!(on_host(), 48 * MIB);
    let (graph, ()) = allocator.capture(&lane.stream, || {
        [&cold, &across, &small].into_iter().for_each(|it| lane.check(it));
        Fallible::Ok(())
    })?;
    lane.check_and_free(spike);
    for (is_cold, expected) in [(true, 100 * MIB), (false, 0)] {
        allocator.set_cold(&cold.block, is_cold)?;
        lane.stall(20);
        launch(&graph);
        // SAFETY: no other thread launches work.
        unsafe { allocator.rebalance() }?;
        assert_eq!(on_host(), expected);
    }
    launch(&graph);
    assert_eq!(card.wrong_words(), 0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_full_card_is_rebalanced_and_then_overflows() -> Fallible {
    let card = Card::take();
    let allocator = Allocator::builder().chunk_size(32 * MIB).build()?;
    let lane = card.lane(&allocator);
    let _bulk = allocator.allocate(card.free_bytes() - 2 * GIB, &lane.stream)?;
    let mut all = Vec::from_iter(std::iter::from_fn(|| lane.fill(8 * MIB).ok().map(Some)));
    let kept = Vec::from_iter(all.iter_mut().step_by(4).filter_map(Option::take));
    all.into_iter().flatten().for_each(|it| lane.check_and_free(it));
    let refusal = lane.fill(GIB).err().ok_or("it fitted")?.to_string();
    println!("{refusal}");
    assert!(refusal.ends_with("`rebalance()`, which frees stranded memory."));
    // SAFETY: no other thread launches work.
    unsafe { allocator.rebalance() }?;
    let first = lane.fill(GIB)?;

    allocator.configure("overflow:2GiB")?;
    let second = lane.fill(GIB)?;
    assert!(allocator.stats().overflow_bytes.current > 0 && card.free_bytes() > 300 * MIB);
    kept.into_iter().chain([first, second]).for_each(|it| lane.check_and_free(it));
    assert_eq!(card.wrong_words(), 0);
    Ok(())
}

#[test]
#[cfg(feature = "cublas")]
#[ignore = "needs a GPU"]
fn cublas_starts_soon_after_the_blocks_that_filled_the_card_are_freed() -> Fallible {
    let card = Card::take();
    let allocator = Allocator::new(0)?;
    let lane = card.lane(&allocator);
    let _bulk = allocator.allocate(card.free_bytes() - 2 * GIB, &lane.stream)?;
    let all = Vec::from_iter(std::iter::from_fn(|| lane.fill(16 * MIB).ok()));
    assert!(card.free_bytes() < 32 * MIB);
    lane.stall(100);
    all.into_iter().for_each(|it| lane.check_and_free(it));
    assert_eq!(card.wrong_words(), 0);
    std::thread::sleep(std::time::Duration::from_millis(100));
    assert!((300 * MIB..GIB).contains(&card.free_bytes()));
    cudarc::cublas::CudaBlas::new(lane.queue.clone())?;
    Ok(())
}
