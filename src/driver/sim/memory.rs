//! The simulated driver's reservations, chunks, mappings and segments, and the rules on them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use super::contents::Contents;
use super::{Answer, Ledger, Refusal, SimConfig, require};
use crate::driver::{ChunkFlags, RawChunk};
use crate::error::code::{
    INVALID_HANDLE, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, PEER_ALREADY_ENABLED,
};
use crate::stats::{ChunkCounts, Gauge};
use crate::units::{Address, Span};

const FIRST_ADDRESS: u64 = 1 << 32;
/// All that `cuMemAlloc` promises.
const SEGMENT_ALIGN: usize = 256;

/// A chunk, or the memory of a segment.
struct Chunk {
    device: usize,
    /// Its bytes, in a space of their own where no place is used twice.
    physical: Span,
    /// One for each handle and one for each mapping. The memory goes with the last.
    references: usize,
    /// Each import gives the same handle again, to be released again.
    handles: usize,
    flags: ChunkFlags,
}

struct Mapping {
    end: Address,
    chunk: RawChunk,
    /// The devices that may use it.
    access: Vec<usize>,
    is_segment: bool,
}

#[derive(Default)]
pub(super) struct Memory {
    /// Ranges are handed out back to back, to catch an allocator that merges two of them.
    addresses_used: u64,
    physical_used: u64,
    reservations: BTreeSet<Span>,
    chunks: HashMap<RawChunk, Chunk>,
    mappings: BTreeMap<Address, Mapping>,
    segments: usize,
    /// A device, and another whose segments it may use.
    peers: BTreeSet<(usize, usize)>,
    used_by_device: HashMap<usize, usize>,
    physical: Gauge,
    on_host: Gauge,
    counts: ChunkCounts,
    pub contents: Contents,
}

impl Memory {
    pub fn ledger(&self) -> Ledger {
        Ledger {
            physical: self.physical,
            on_host: self.on_host,
            chunks: self.counts,
            reservations: self.reservations.len(),
            address_bytes: self.reservations.iter().map(|span| span.len()).sum(),
            mappings: self.mappings.len() - self.segments,
            rdma_bytes: self.bytes_with(|flags| flags.rdma),
            fabric_bytes: self.bytes_with(|flags| flags.fabric),
            ..Ledger::default()
        }
    }

    pub fn mappings(&self) -> Vec<Range<u64>> {
        self.mappings.iter().map(|(start, mapping)| start.0..mapping.end.0).collect()
    }

    pub fn physical_starts(&self) -> Vec<u64> {
        self.mappings.values().map(|it| self.chunks[&it.chunk].physical.start.0).collect()
    }

    pub fn free_bytes(&self, config: &SimConfig, device: usize) -> usize {
        config.device_bytes - self.used_by_device.get(&device).unwrap_or(&0)
    }

    pub fn free_host_bytes(&self, config: &SimConfig) -> usize {
        config.host_bytes - self.on_host.current
    }

    /// The bytes of `span` that have a chunk of the host behind them.
    pub fn host_bytes_in(&self, span: Span) -> usize {
        let on_host = self.mappings_in(span).filter(|(_, it)| self.chunks[&it.chunk].flags.on_host);
        on_host.filter_map(|(mapped, _)| mapped.overlap(span)).map(Span::len).sum()
    }

    pub fn reserve(&mut self, config: &SimConfig, len: usize, align: usize) -> Answer<Address> {
        require_granules(config, len)?;
        require(align == 0 || align.is_power_of_two(), INVALID_VALUE, "bad alignment")?;
        if len > config.max_reservation {
            return Err(Refusal::blameless(OUT_OF_MEMORY));
        }
        let span = self.take_addresses(len, align.max(config.minimum_granularity))?;
        self.reservations.insert(span);
        Ok(span.start)
    }

    pub fn free_reservation(&mut self, span: Span) -> Answer {
        require(self.mappings_in(span).next().is_none(), INVALID_VALUE, "it has mappings")?;
        require(self.reservations.remove(&span), INVALID_VALUE, "not a whole reservation")
    }

    pub fn create(
        &mut self,
        config: &SimConfig,
        device: usize,
        len: usize,
        flags: ChunkFlags,
    ) -> Answer<RawChunk> {
        require_granules(config, len)?;
        let asked = [flags.descriptors, flags.fabric, flags.rdma];
        let mut abilities = asked.into_iter().zip([config.descriptors, config.fabric, config.rdma]);
        require(abilities.all(|(asked, has)| has || !asked), NOT_SUPPORTED, "a flag is lacking")?;
        if flags.on_host {
            require(config.driver_version >= 12020, INVALID_VALUE, "no such location")?;
            require(len <= self.free_host_bytes(config), OUT_OF_MEMORY, "the process is killed")?;
        }
        self.take_memory(config, device, len, flags)
    }

    pub fn flags_of(&mut self, handle: RawChunk) -> Answer<ChunkFlags> {
        Ok(self.live_chunk(handle)?.flags)
    }

    pub fn has_rdma_in(&self, span: Span) -> bool {
        self.mappings_in(span).any(|(_, mapping)| self.chunks[&mapping.chunk].flags.rdma)
    }

    pub fn exists(&self, handle: RawChunk) -> bool {
        self.chunks.contains_key(&handle)
    }

    /// `None` if the chunk has gone.
    pub fn add_handle(&mut self, handle: RawChunk) -> Option<RawChunk> {
        let chunk = self.chunks.get_mut(&handle)?;
        (chunk.handles, chunk.references) = (chunk.handles + 1, chunk.references + 1);
        Some(handle)
    }

    pub fn release(&mut self, handle: RawChunk) -> Answer {
        let chunk = self.live_chunk(handle)?;
        chunk.handles -= 1;
        self.counts.released += u64::from(chunk.handles == 0);
        self.drop_reference(handle);
        Ok(())
    }

    pub fn map(&mut self, config: &SimConfig, span: Span, handle: RawChunk) -> Answer {
        let Chunk { physical, flags, .. } = *self.live_chunk(handle)?;
        // An importer has no other way to learn that a size is wrong.
        if physical.len() != span.len() && flags.descriptors {
            return Err(Refusal::blameless(NOT_SUPPORTED));
        }
        require(physical.len() == span.len(), NOT_SUPPORTED, "not the whole chunk")?;
        let is_aligned = span.start.0.is_multiple_of(config.minimum_granularity as u64);
        require(is_aligned, INVALID_VALUE, "unaligned")?;
        let is_reserved = self.reservations.iter().any(|reserved| reserved.contains(span));
        require(is_reserved, INVALID_VALUE, "not inside one reservation")?;
        require(self.mappings_in(span).next().is_none(), INVALID_VALUE, "over a mapping")?;
        self.live_chunk(handle)?.references += 1;
        let mapping =
            Mapping { end: span.end, chunk: handle, access: Vec::new(), is_segment: false };
        self.mappings.insert(span.start, mapping);
        self.counts.mapped += 1;
        Ok(())
    }

    pub fn set_access(&mut self, config: &SimConfig, span: Span, device: usize) -> Answer {
        self.require_whole_mappings(span)?;
        for (_, mapping) in self.mappings.range_mut(span.start..span.end) {
            let has_path = config.peer_access || self.chunks[&mapping.chunk].device == device;
            require(has_path, INVALID_VALUE, "the device can't reach that memory")?;
            mapping.access.push(device);
        }
        Ok(())
    }

    pub fn enable_peer(&mut self, config: &SimConfig, device: usize, owner: usize) -> Answer {
        require(config.peer_access && device != owner, INVALID_VALUE, "it is no peer")?;
        let is_new = self.peers.insert((device, owner));
        if is_new { Ok(()) } else { Err(Refusal::blameless(PEER_ALREADY_ENABLED)) }
    }

    pub fn unmap(&mut self, span: Span) -> Answer {
        self.require_whole_mappings(span)?;
        for (mapped, chunk) in self.mappings_in(span).map(|(s, m)| (s, m.chunk)).collect::<Vec<_>>()
        {
            self.mappings.remove(&mapped.start);
            self.counts.unmapped += 1;
            self.drop_reference(chunk);
        }
        Ok(())
    }

    pub fn allocate_segment(
        &mut self,
        config: &SimConfig,
        device: usize,
        len: usize,
    ) -> Answer<Address> {
        require(len > 0, INVALID_VALUE, "size 0")?;
        if config.misaligns_segments {
            self.take_addresses(SEGMENT_ALIGN, 2 * SEGMENT_ALIGN)?;
        }
        let span = self.take_addresses(len, SEGMENT_ALIGN)?;
        let chunk = self.take_memory(config, device, len, ChunkFlags::default())?;
        let mapping = Mapping { end: span.end, chunk, access: vec![device], is_segment: true };
        self.mappings.insert(span.start, mapping);
        self.segments += 1;
        Ok(span.start)
    }

    /// Gives the addresses that the segment had.
    pub fn free_segment(&mut self, base: Address) -> Answer<Span> {
        let Some(&Mapping { end, chunk, is_segment: true, .. }) = self.mappings.get(&base) else {
            return Err(Refusal::rule(INVALID_VALUE, "not the start of a segment"));
        };
        self.mappings.remove(&base);
        self.segments -= 1;
        self.release(chunk).map(|()| Span { start: base, end })
    }

    /// The physical bytes that `device` reaches through `span`, last first, or why it can't.
    pub fn resolve(&self, span: Span, device: usize) -> Result<Vec<Span>, &'static str> {
        let mut pieces = Vec::new();
        for (mapped, mapping) in self.mappings_in(span) {
            let is_peer = self.peers.contains(&(device, self.chunks[&mapping.chunk].device));
            if !(mapping.access.contains(&device) || mapping.is_segment && is_peer) {
                return Err("the device has no access to it");
            }
            if mapping.is_segment && !mapped.contains(span) {
                return Err("it runs out of a cuMemAlloc segment");
            }
            let base = self.chunks[&mapping.chunk].physical.start;
            let part = mapped.overlap(span);
            pieces
                .extend(part.map(|part| Span::at(base + (part.start - mapped.start), part.len())));
        }
        let is_mapped = pieces.iter().map(|piece| piece.len()).sum::<usize>() == span.len();
        if is_mapped { Ok(pieces) } else { Err("it is not mapped") }
    }

    /// A place in the space of contents.
    pub fn take_physical(&mut self, len: usize) -> Answer<Span> {
        let span =
            Span::checked(self.physical_used, len).ok_or(Refusal::blameless(OUT_OF_MEMORY))?;
        self.physical_used = span.end.0;
        Ok(span)
    }

    fn bytes_with(&self, is_chosen: fn(ChunkFlags) -> bool) -> usize {
        let chosen = self.chunks.values().filter(|chunk| is_chosen(chunk.flags));
        chosen.map(|chunk| chunk.physical.len()).sum()
    }

    /// The mappings that overlap `span`, highest first.
    fn mappings_in(&self, span: Span) -> impl Iterator<Item = (Span, &Mapping)> {
        let below_end = self.mappings.range(..span.end).rev();
        below_end
            .map(|(&start, mapping)| (Span { start, end: mapping.end }, mapping))
            .take_while(move |(mapped, _)| mapped.end > span.start)
    }

    fn require_whole_mappings(&self, span: Span) -> Answer {
        let whole = self.mappings_in(span).filter(|(s, m)| span.contains(*s) && !m.is_segment);
        let covered: usize = whole.map(|(mapped, _)| mapped.len()).sum();
        require(covered > 0 && covered == span.len(), INVALID_VALUE, "not whole mappings")
    }

    fn live_chunk(&mut self, handle: RawChunk) -> Answer<&mut Chunk> {
        let chunk = self.chunks.get_mut(&handle).filter(|chunk| chunk.handles > 0);
        chunk.ok_or_else(|| Refusal::rule(INVALID_HANDLE, "no such chunk"))
    }

    fn take_addresses(&mut self, len: usize, align: usize) -> Answer<Span> {
        let start = (FIRST_ADDRESS + self.addresses_used).checked_next_multiple_of(align as u64);
        let span = start.and_then(|start| Span::checked(start, len));
        let span = span.ok_or(Refusal::blameless(OUT_OF_MEMORY))?;
        self.addresses_used = span.end.0 - FIRST_ADDRESS;
        Ok(span)
    }

    fn take_memory(
        &mut self,
        config: &SimConfig,
        device: usize,
        len: usize,
        flags: ChunkFlags,
    ) -> Answer<RawChunk> {
        if !flags.on_host && len > self.free_bytes(config, device) {
            return Err(Refusal::blameless(OUT_OF_MEMORY));
        }
        let physical = self.take_physical(len)?;
        if flags.on_host {
            self.on_host.add(len);
        } else {
            *self.used_by_device.entry(device).or_default() += len;
            self.physical.add(len);
        }
        self.counts.created += 1;
        let handle = RawChunk(self.counts.created);
        self.chunks.insert(handle, Chunk { device, physical, references: 1, handles: 1, flags });
        Ok(handle)
    }

    fn drop_reference(&mut self, handle: RawChunk) {
        let Some(chunk) = self.chunks.get_mut(&handle) else { return };
        chunk.references -= 1;
        if chunk.references == 0 {
            if chunk.flags.on_host {
                self.on_host.sub(chunk.physical.len());
            } else {
                *self.used_by_device.entry(chunk.device).or_default() -= chunk.physical.len();
                self.physical.sub(chunk.physical.len());
            }
            self.contents.erase(chunk.physical);
            self.chunks.remove(&handle);
        }
    }
}

fn require_granules(config: &SimConfig, len: usize) -> Answer {
    let is_whole = len > 0 && len.is_multiple_of(config.minimum_granularity);
    require(is_whole, INVALID_VALUE, "not a whole number of granules")
}
