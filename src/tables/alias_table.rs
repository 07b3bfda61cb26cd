//! The aliases: addresses at which chunks are mapped a second time, side by side.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;

use crate::types::{AliasId, BlockId, ChunkId, StreamId};
use crate::units::{Address, Span};

/// One chunk's place in an alias.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub span: Span,
    pub chunk: ChunkId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Whole,
    /// One of its chunks has moved or gone, so it serves no more blocks.
    Broken,
    /// It waits for the work that may still use its addresses.
    Retired,
}

pub(crate) struct Alias {
    pub span: Span,
    /// The lowest of its ranges in the block map.
    pub lowest: BlockId,
    /// Lowest first.
    pub slots: Vec<Slot>,
    /// Where the bytes of its block are, in order. It is empty while there is no block.
    pub pieces: Vec<BlockId>,
    /// The only stream whose queued work may still use it through an earlier block.
    pub last_stream: Option<StreamId>,
    /// Older aliases have lower numbers.
    pub serial: u64,
    last_use: u64,
    stage: Stage,
}

impl Alias {
    pub fn is_retired(&self) -> bool {
        self.stage == Stage::Retired
    }
}

/// An alias has at most one block. It is found by its addresses and by each of its chunks, and by its
/// size just while it is whole and has no block.
#[derive(Default)]
pub(crate) struct AliasTable {
    aliases: Slab<Alias>,
    by_address: BTreeMap<Address, AliasId>,
    by_chunk: BTreeMap<(ChunkId, AliasId), Span>,
    by_size: BTreeSet<(usize, AliasId)>,
    /// Those with no block that are not retired: the broken ones, then the longest unused.
    by_age: BTreeSet<(u64, AliasId)>,
    /// The bytes of those that are not retired.
    bytes: usize,
    uses: u64,
}

impl std::ops::Index<AliasId> for AliasTable {
    type Output = Alias;

    fn index(&self, id: AliasId) -> &Alias {
        &self.aliases[id.0 as usize]
    }
}

impl AliasTable {
    /// The slots tile `span`, and no two have the same chunk.
    pub fn insert(&mut self, span: Span, lowest: BlockId, slots: Vec<Slot>) -> AliasId {
        let id = AliasId(self.aliases.vacant_key() as u32);
        self.by_chunk.extend(slots.iter().map(|slot| ((slot.chunk, id), slot.span)));
        self.by_address.insert(span.start, id);
        self.bytes += span.len();
        let (pieces, last_use, stage) = (Vec::new(), self.uses + 1, Stage::Whole);
        self.aliases.insert(Alias {
            span,
            lowest,
            slots,
            pieces,
            last_stream: None,
            serial: last_use,
            last_use,
            stage,
        });
        self.change(id, |_| {});
        id
    }

    /// It has no block.
    pub fn remove(&mut self, id: AliasId) -> Alias {
        self.retire(id);
        let alias = self.aliases.remove(id.0 as usize);
        alias.slots.iter().for_each(|slot| _ = self.by_chunk.remove(&(slot.chunk, id)));
        self.by_address.remove(&alias.span.start);
        alias
    }

    pub fn occupy(&mut self, id: AliasId, pieces: Vec<BlockId>) {
        self.uses += 1;
        let now = self.uses;
        self.change(id, |alias| (alias.pieces, alias.last_use) = (pieces, now));
    }

    /// Its block has become reusable, by `stream` alone if there is one. Gives the pieces.
    pub fn vacate(&mut self, id: AliasId, stream: Option<StreamId>) -> Vec<BlockId> {
        self.change(id, |alias| {
            alias.last_stream = stream;
            std::mem::take(&mut alias.pieces)
        })
    }

    /// It has no block, and will get none.
    pub fn retire(&mut self, id: AliasId) {
        if self.change(id, |it| std::mem::replace(&mut it.stage, Stage::Retired)) != Stage::Retired
        {
            self.bytes -= self[id].span.len();
        }
    }

    /// The chunk is about to move or go, so the aliases that have it serve no more blocks.
    pub fn break_all_of(&mut self, chunk: ChunkId) {
        for id in Vec::from_iter(self.of_chunk(chunk).map(|(id, _)| id)) {
            if self[id].stage == Stage::Whole {
                self.change(id, |alias| alias.stage = Stage::Broken);
            }
        }
    }

    /// The chunk has gone. Gives the aliases that it leaves empty, unless they are retired.
    pub fn remove_chunk(&mut self, chunk: ChunkId) -> Vec<AliasId> {
        self.break_all_of(chunk);
        let mut ids = Vec::from_iter(self.of_chunk(chunk).map(|(id, _)| id));
        ids.retain(|&id| {
            self.by_chunk.remove(&(chunk, id));
            let alias = &mut self.aliases[id.0 as usize];
            alias.slots.retain(|slot| slot.chunk != chunk);
            alias.slots.is_empty() && !alias.is_retired()
        });
        ids
    }

    /// Puts a chunk where one has gone, in an alias that still has its block.
    pub fn add_slot(&mut self, id: AliasId, slot: Slot) {
        self.by_chunk.insert((slot.chunk, id), slot.span);
        let slots = &mut self.aliases[id.0 as usize].slots;
        slots.insert(slots.partition_point(|it| it.span < slot.span), slot);
    }

    /// The alias that has this address. There must be one.
    pub fn at(&self, address: Address) -> AliasId {
        *self.by_address.range(..=address).next_back().expect("the address is in an alias").1
    }

    /// The chunk's places.
    pub fn of_chunk(&self, chunk: ChunkId) -> impl Iterator<Item = (AliasId, Span)> {
        let all = self.by_chunk.range((chunk, AliasId(0))..=(chunk, AliasId(u32::MAX)));
        all.map(|(&(_, id), &span)| (id, span))
    }

    /// Those that can take a block and have at least `len` bytes, smallest first.
    pub fn at_least(&self, len: usize) -> impl Iterator<Item = AliasId> {
        self.by_size.range((len, AliasId(0))..).map(|&(_, id)| id)
    }

    /// Those that could be retired, the least useful first, each with whether it is broken.
    pub fn unused(&self) -> impl Iterator<Item = (AliasId, bool)> {
        self.by_age.iter().map(|&(age, id)| (id, age == 0))
    }

    /// The addresses that are in aliases, but for the retired ones.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many have no block and are not retired.
    pub fn unused_count(&self) -> usize {
        self.by_age.len()
    }

    fn change<T>(&mut self, id: AliasId, change: impl FnOnce(&mut Alias) -> T) -> T {
        let alias = &mut self.aliases[id.0 as usize];
        let age = |it: &Alias| (if it.stage == Stage::Whole { it.last_use } else { 0 }, id);
        if alias.pieces.is_empty() {
            self.by_age.remove(&age(alias));
            self.by_size.remove(&(alias.span.len(), id));
        }
        let outcome = change(alias);
        if alias.pieces.is_empty() && !alias.is_retired() {
            self.by_age.insert(age(alias));
            self.by_size.extend((alias.stage == Stage::Whole).then_some((alias.span.len(), id)));
        }
        outcome
    }
}

#[cfg(feature = "sim")]
impl AliasTable {
    pub fn ids(&self) -> impl Iterator<Item = AliasId> {
        self.by_address.values().copied()
    }

    /// Checks the invariant from scratch.
    pub fn audit(&self) -> Result<(), String> {
        let (mut slots, mut bytes, mut unused, mut usable) = (0, 0, 0, 0);
        for id in self.ids() {
            let alias @ Alias { span, stage, .. } = &self[id];
            let is_listed = |it: &Slot| self.by_chunk.get(&(it.chunk, id)) == Some(&it.span);
            ensure!(alias.slots.iter().all(is_listed), "a chunk of {span:?} is not listed");
            let mapped = alias.slots.iter().map(|it| it.span.len()).sum::<usize>();
            ensure!(*stage != Stage::Whole || mapped == span.len(), "{span:?} lacks a chunk");
            let is_unused = alias.pieces.is_empty() && !alias.is_retired();
            let is_usable = is_unused && *stage == Stage::Whole;
            ensure!(self.by_size.contains(&(span.len(), id)) == is_usable, "{span:?} is lost");
            slots += alias.slots.len();
            bytes += if alias.is_retired() { 0 } else { span.len() };
            (unused, usable) = (unused + usize::from(is_unused), usable + usize::from(is_usable));
        }
        let counted = [self.by_chunk.len(), self.bytes, self.by_age.len(), self.by_size.len()];
        ensure!(counted == [slots, bytes, unused, usable], "the aliases' sums are off");
        ensure!(self.aliases.len() == self.by_address.len(), "an alias has no address");
        Ok(())
    }
}
