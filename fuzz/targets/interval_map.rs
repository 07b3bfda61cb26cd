//! The interval map against lists of spans.

#![no_main]
// The library uses the rest of these files.
#![allow(dead_code)]

#[path = "../../src/interval_map.rs"]
mod interval_map;
#[path = "../../src/units.rs"]
mod units;

use self::interval_map::{IntervalId, IntervalMap};
use self::units::{Address, Span};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut map, mut end) = (IntervalMap::default(), Address(0));
    let mut chains: Vec<Vec<(IntervalId, Span, u8)>> = Vec::new();
    for &[action, which, place, value] in bytes.as_chunks().0.iter().take(500) {
        if action % 5 == 0 || chains.is_empty() {
            let span = Span::at(end, usize::from(place) + 1);
            end = span.end;
            chains.push(vec![(map.insert(span, value), span, value)]);
            continue;
        }
        let which = usize::from(which) % chains.len();
        let chain = &mut chains[which];
        let at = usize::from(place) % chain.len();
        let (id, span, old) = chain[at];
        match action % 5 {
            1 if span.len() > 1 => {
                let cut = span.start + 1 + usize::from(value) % (span.len() - 1);
                chain[at].1.end = cut;
                chain.insert(at + 1, (map.split(id, cut), Span { start: cut, ..span }, old));
            }
            2 if at + 1 < chain.len() => {
                let (upper, above, _) = chain.remove(at + 1);
                chain[at].1.end = above.end;
                map.merge(id, upper);
            }
            3 if chain.len() == 1 => {
                chains.swap_remove(which);
                map.remove(id);
            }
            _ => {
                chain[at].2 = value;
                *map.value_mut(id) = value;
            }
        }

        for chain in &chains {
            for (at, &(id, span, value)) in chain.iter().enumerate() {
                let [below, above] = [at.wrapping_sub(1), at + 1].map(|at| Some(chain.get(at)?.0));
                assert_eq!((map.span(id), map.value(id)), (span, value));
                assert_eq!((map.below(id), map.above(id)), (below, above));
                assert_eq!(map.is_whole_chain(id), chain.len() == 1);
            }
        }
        assert_eq!(map.ids().count(), chains.iter().map(Vec::len).sum::<usize>());
    }
});
