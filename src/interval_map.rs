//! Disjoint address ranges with a value each, linked to their neighbours.
//!
//! An interval is reached by its id or from a neighbour, never by address, so splitting and
//! merging take constant time. Each [`IntervalMap::insert`] starts a chain of its own: intervals
//! of two chains are never neighbours, even where their addresses touch.

use crate::units::{Address, Span};

/// Names an interval until it is removed or merged into the one below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct IntervalId(pub u32);

/// Stands for no neighbour. It keeps a link at four bytes, and is past the end of the nodes.
const END: IntervalId = IntervalId(u32::MAX);

#[derive(Clone, Copy)]
struct Node<V> {
    span: Span,
    below: IntervalId,
    above: IntervalId,
    value: V,
}

#[derive(Clone)]
pub(crate) struct IntervalMap<V> {
    nodes: Vec<Node<V>>,
    /// The first of the nodes to use again. Their spans are empty, and `above` links them.
    spare: IntervalId,
}

impl<V> Default for IntervalMap<V> {
    fn default() -> Self {
        Self { nodes: Vec::new(), spare: END }
    }
}

impl<V: Copy> IntervalMap<V> {
    /// Adds a chain of one interval.
    pub fn insert(&mut self, span: Span, value: V) -> IntervalId {
        self.store(Node { span, below: END, above: END, value })
    }

    /// Removes a chain of one interval.
    pub fn remove(&mut self, id: IntervalId) {
        debug_assert!(self.is_whole_chain(id));
        self.discard(id);
    }

    #[inline]
    pub fn span(&self, id: IntervalId) -> Span {
        self.node(id).span
    }

    #[inline]
    pub fn value(&self, id: IntervalId) -> V {
        self.node(id).value
    }

    #[inline]
    pub fn value_mut(&mut self, id: IntervalId) -> &mut V {
        &mut self.node_mut(id).value
    }

    #[inline]
    pub fn below(&self, id: IntervalId) -> Option<IntervalId> {
        Some(self.node(id).below).filter(|&link| link != END)
    }

    #[inline]
    pub fn above(&self, id: IntervalId) -> Option<IntervalId> {
        Some(self.node(id).above).filter(|&link| link != END)
    }

    /// The neighbours below and above, with their values.
    #[inline(always)]
    pub fn beside(&self, id: IntervalId) -> [Option<(IntervalId, &V)>; 2] {
        let &Node { below, above, .. } = self.node(id);
        let follow = |link: IntervalId| Some((link, &self.nodes.get(link.0 as usize)?.value));
        [follow(below), follow(above)]
    }

    pub fn is_whole_chain(&self, id: IntervalId) -> bool {
        self.below(id).is_none() && self.above(id).is_none()
    }

    /// Cuts an interval in two. `id` keeps the lower part; the upper gets a copy of the value.
    #[inline(always)]
    pub fn split(&mut self, id: IntervalId, at: Address) -> IntervalId {
        let &Node { span, above, value, .. } = self.node(id);
        debug_assert!(span.start < at && at < span.end);
        let upper = self.store(Node { span: Span { start: at, ..span }, below: id, above, value });
        let lower = self.node_mut(id);
        (lower.span.end, lower.above) = (at, upper);
        self.set_below(above, upper);
        upper
    }

    /// Extends `lower` over `upper`, its neighbour above.
    #[inline(always)]
    pub fn merge(&mut self, lower: IntervalId, upper: IntervalId) {
        debug_assert_eq!(self.above(lower), Some(upper));
        let &Node { span, above, .. } = self.node(upper);
        self.discard(upper);
        let node = self.node_mut(lower);
        (node.span.end, node.above) = (span.end, above);
        self.set_below(above, lower);
    }

    /// Every interval, in no order.
    #[cfg(any(test, feature = "sim"))]
    pub fn ids(&self) -> impl Iterator<Item = IntervalId> {
        (0..self.nodes.len() as u32).map(IntervalId).filter(|&id| self.span(id).len() > 0)
    }

    #[inline]
    fn set_below(&mut self, link: IntervalId, below: IntervalId) {
        if let Some(node) = self.nodes.get_mut(link.0 as usize) {
            node.below = below;
        }
    }

    #[inline(always)]
    fn store(&mut self, node: Node<V>) -> IntervalId {
        if self.spare.0 as usize >= self.nodes.len() {
            self.add_spare(node.value);
        }
        let id = self.spare;
        self.spare = std::mem::replace(self.node_mut(id), node).above;
        id
    }

    #[cold]
    fn add_spare(&mut self, value: V) {
        // The ids last for 2 TiB of the smallest blocks.
        self.spare = IntervalId(self.nodes.len() as u32);
        self.nodes.push(Node { span: Span::at(Address(0), 0), below: END, above: END, value });
    }

    #[inline]
    fn discard(&mut self, id: IntervalId) {
        let next = std::mem::replace(&mut self.spare, id);
        let node = self.node_mut(id);
        (node.span.end, node.above) = (node.span.start, next);
    }

    #[inline]
    fn node(&self, id: IntervalId) -> &Node<V> {
        &self.nodes[id.0 as usize]
    }

    #[inline]
    fn node_mut(&mut self, id: IntervalId) -> &mut Node<V> {
        &mut self.nodes[id.0 as usize]
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn chains_that_touch_are_not_neighbours() {
        let mut map = IntervalMap::default();
        let low = map.insert(Span::at(Address(0), 8), ());
        let high = map.insert(Span::at(Address(8), 8), ());
        assert_eq!((map.above(low), map.below(high)), (None, None));
        map.remove(low);
        assert_eq!(map.ids().collect::<Vec<_>>(), [high]);
    }

    proptest! {
        /// Each step splits at an address, or merges if there is a boundary already.
        #[test]
        fn boundaries_match_a_plain_set(steps in prop::collection::vec(1..32u64, 0..200)) {
            let mut map = IntervalMap::default();
            let first = map.insert(Span::at(Address(0), 32), ());
            let mut starts = std::collections::BTreeSet::from([0]);
            for at in steps {
                let holder = map.ids().find(|&id| map.span(id).contains(Span::at(Address(at), 1)));
                let holder = holder.unwrap();
                if starts.remove(&at) {
                    map.merge(map.below(holder).unwrap(), holder);
                } else {
                    starts.insert(at);
                    map.split(holder, Address(at));
                }
                let chain: Vec<_> = successors(Some(first), |&id| map.above(id)).collect();
                let ends = starts.iter().skip(1).chain(&[32]);
                let spans = chain.iter().map(|&id| (map.span(id).start.0, map.span(id).end.0));
                prop_assert!(spans.eq(starts.iter().copied().zip(ends.copied())));
                prop_assert!(chain.windows(2).all(|pair| map.below(pair[1]) == Some(pair[0])));
                prop_assert_eq!(map.ids().count(), chain.len());
            }
            prop_assert!(map.nodes.len() <= 32, "spare nodes are used again");
        }
    }
}
