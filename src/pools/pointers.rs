//! Finding a live block by its address, for hosts that keep nothing else.
//!
//! The blocks of one bucket are linked through their ids, which takes half the work of a `HashMap`.

use crate::interval_map::IntervalId;
use crate::units::Address;

/// Past the end of the links.
const END: IntervalId = IntervalId(u32::MAX);
/// There are this many buckets for each id, so that few blocks share one.
const SPREAD: usize = 4;

#[derive(Clone, Copy)]
struct Link {
    /// 0 for an id that is not in the table.
    address: Address,
    next: IntervalId,
    /// A bit for each other device that has a stream recorded for the block.
    far_devices: u64,
}

#[derive(Default)]
pub(crate) struct Pointers {
    buckets: Vec<IntervalId>,
    /// By id.
    links: Vec<Link>,
}

impl Pointers {
    #[inline(always)]
    pub fn insert(&mut self, address: Address, id: IntervalId) {
        if id.0 as usize >= self.links.len() {
            self.make_room(id);
        }
        let bucket = self.bucket(address);
        let next = std::mem::replace(&mut self.buckets[bucket], id);
        self.links[id.0 as usize] = Link { address, next, far_devices: 0 };
    }

    /// Gives the block and its far devices.
    #[inline(always)]
    pub fn remove(&mut self, address: Address) -> Option<(IntervalId, u64)> {
        let bucket = self.bucket(address);
        let (mut id, mut previous) = (*self.buckets.get(bucket)?, END);
        let Link { next, far_devices, .. } = loop {
            let link = self.links.get_mut(id.0 as usize)?;
            if link.address == address {
                link.address = Address(0);
                break *link;
            }
            (previous, id) = (id, link.next);
        };
        match self.links.get_mut(previous.0 as usize) {
            Some(link) => link.next = next,
            None => self.buckets[bucket] = next,
        }
        Some((id, far_devices))
    }

    pub fn find(&self, address: Address) -> Option<IntervalId> {
        let mut id = *self.buckets.get(self.bucket(address))?;
        while self.links.get(id.0 as usize)?.address != address {
            id = self.links[id.0 as usize].next;
        }
        Some(id)
    }

    pub fn add_far_device(&mut self, id: IntervalId, device: usize) {
        self.links[id.0 as usize].far_devices |= 1 << device;
    }

    #[inline(always)]
    fn bucket(&self, address: Address) -> usize {
        let scattered = address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(scattered) * self.buckets.len() as u128) >> 64) as usize
    }

    #[cold]
    fn make_room(&mut self, id: IntervalId) {
        let count = (id.0 as usize + 1).next_power_of_two();
        self.links.resize(count, Link { address: Address(0), next: END, far_devices: 0 });
        self.buckets = vec![END; SPREAD * count];
        for id in 0..count {
            let Link { address, .. } = self.links[id];
            if address != Address(0) {
                let bucket = self.bucket(address);
                let head = &mut self.buckets[bucket];
                self.links[id].next = std::mem::replace(head, IntervalId(id as u32));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each step takes an address out, or else puts it in.
        #[test]
        fn agrees_with_a_hash_map(steps in prop::collection::vec(0..60usize, 0..400), salt: u64) {
            let mut random = fastrand::Rng::with_seed(salt);
            let addresses = [0; 60].map(|_| Address(random.u64(1..1 << 40) << 9));
            let (mut table, mut model) = (Pointers::default(), HashMap::new());
            for (step, address) in steps.into_iter().map(|at| (at, addresses[at])) {
                let known = model.remove(&address);
                prop_assert_eq!(table.find(address), known.map(|(id, _)| id));
                prop_assert_eq!(table.remove(address), known);
                if known.is_none() {
                    let is_spare = |id: &IntervalId| model.values().all(|(its, _)| its != id);
                    let id = (0..).map(IntervalId).find(is_spare).unwrap();
                    table.insert(address, id);
                    [step, 0].into_iter().for_each(|device| table.add_far_device(id, device));
                    model.insert(address, (id, 1 << step | 1));
                }
            }
        }
    }
}
