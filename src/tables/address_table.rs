//! Finding a live block by its address, for hosts that keep nothing else.
//!
//! The blocks of one bucket are linked through their ids, which takes half the work of a `HashMap`.

use crate::interval_map::IntervalId;
use crate::types::BlockId;
use crate::units::Address;

/// Past the end of the links.
const END: BlockId = IntervalId(u32::MAX);
/// There are this many buckets for each id, so that few blocks share one.
const SPREAD: usize = 4;

#[derive(Clone, Copy)]
struct Link {
    /// 0 for an id that is not in the table.
    address: Address,
    next: BlockId,
    /// A bit for each other device that has a stream recorded for the block.
    peers: u64,
    #[cfg_attr(not(all(feature = "_ipc", target_os = "linux")), expect(dead_code))]
    is_offered: bool,
    /// Whether the program takes it for memory of the driver's own.
    is_interposed: bool,
}

const NO_LINK: Link =
    Link { address: Address(0), next: END, peers: 0, is_offered: false, is_interposed: false };

/// A block that has been inserted is found by its start, and by nothing else, until it is removed.
#[derive(Default)]
pub(crate) struct AddressTable {
    buckets: Vec<BlockId>,
    /// By id.
    links: Vec<Link>,
}

impl AddressTable {
    #[inline(always)]
    pub fn insert(&mut self, address: Address, id: BlockId) {
        if id.0 as usize >= self.links.len() {
            self.make_room(id);
        }
        let bucket = self.bucket(address);
        let next = std::mem::replace(&mut self.buckets[bucket], id);
        self.links[id.0 as usize] = Link { address, next, ..NO_LINK };
    }

    /// Gives the block and its peers.
    #[inline(always)]
    pub fn remove(&mut self, address: Address) -> Option<(BlockId, u64)> {
        let bucket = self.bucket(address);
        let (mut id, mut previous) = (*self.buckets.get(bucket)?, END);
        let Link { next, peers, .. } = loop {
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
        Some((id, peers))
    }

    pub fn find(&self, address: Address) -> Option<BlockId> {
        let mut id = *self.buckets.get(self.bucket(address))?;
        while self.links.get(id.0 as usize)?.address != address {
            id = self.links[id.0 as usize].next;
        }
        Some(id)
    }

    pub fn add_peer(&mut self, id: BlockId, device: usize) {
        self.links[id.0 as usize].peers |= 1 << device;
    }

    pub fn has_peers(&self, id: BlockId) -> bool {
        self.links[id.0 as usize].peers != 0
    }

    #[inline]
    pub fn mark_interposed(&mut self, id: BlockId) {
        self.links[id.0 as usize].is_interposed = true;
    }

    #[inline]
    pub fn find_interposed(&self, address: Address) -> Option<BlockId> {
        self.find(address).filter(|id| self.links[id.0 as usize].is_interposed)
    }

    /// In no order.
    pub fn interposed(&self) -> impl Iterator<Item = BlockId> {
        let marked = (0..).zip(&self.links).filter(|(_, it)| it.is_interposed && it.address.0 != 0);
        marked.map(|(id, _)| IntervalId(id))
    }

    /// Other processes have been offered the block. The mark goes with it, so it tells the block
    /// from a later one at the same address.
    #[cfg(all(feature = "_ipc", target_os = "linux"))]
    pub fn mark_offered(&mut self, id: BlockId) {
        self.links[id.0 as usize].is_offered = true;
    }

    #[cfg(all(feature = "_ipc", target_os = "linux"))]
    pub fn find_offered(&self, address: Address) -> Option<BlockId> {
        self.find(address).filter(|id| self.links[id.0 as usize].is_offered)
    }

    #[inline(always)]
    fn bucket(&self, address: Address) -> usize {
        let scattered = address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((u128::from(scattered) * self.buckets.len() as u128) >> 64) as usize
    }

    #[cold]
    fn make_room(&mut self, id: BlockId) {
        let count = (id.0 as usize + 1).next_power_of_two();
        self.links.resize(count, NO_LINK);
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
