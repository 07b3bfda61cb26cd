//! Getting memory and addresses from the driver, and giving them back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use super::imports;
use super::kind::Kind;
use super::ledger::Ledger;
use super::observers::{Mapping, Observers};
use super::release_queue::{ReleaseCall, ReleaseQueue};
use crate::description::Description;
use crate::driver::{
    BorrowedDescriptor, ChunkFlags, CopyStream, Device, Driver, Outcome, RawChunk,
};
use crate::error::{DriverError, Error, Result, code};
use crate::stats::SizeClass;
use crate::types::{ChunkKind, DriverEvent, SizePool};
use crate::units::{Address, BLOCK_ALIGN, Span};

/// One chunk to put behind some addresses.
#[derive(Clone, Copy)]
pub(crate) struct MapStep {
    pub mapping: Mapping,
    pub source: Source,
}

#[derive(Clone, Copy)]
pub(crate) enum Source {
    New(SizeClass, ChunkFlags),
    /// It stays mapped at its other addresses too.
    Existing(RawChunk),
    /// The chunk of the earlier step with this index.
    Step(usize),
}

/// Something that no work uses any more.
#[derive(Clone, Copy)]
pub(crate) enum Release {
    /// A chunk's place in an alias, or its old one after a move. It must come before the chunk
    /// itself, or the driver would keep the memory.
    Mapping(Mapping),
    Chunk(Mapping, RawChunk, ChunkKind),
    Segment(Mapping, SizeClass),
    Reservation(Span),
    Import(Address),
}

/// Memory is added all or nothing. Giving it up never fails: a call that the driver refuses stays in
/// a queue, and its bytes count as held, until [`Self::flush`] gets it through.
///
/// It knows nothing of blocks or streams, and trusts its caller that what it gives up is idle.
pub(crate) struct Backing {
    pub device: Arc<Device>,
    pub kind: Kind,
    pub ledger: Ledger,
    pub observers: Observers,
    pub(super) queue: ReleaseQueue,
    /// The other devices that may use the memory.
    peers: Vec<Arc<Device>>,
    /// Other processes' chunks, by the start of the reservation that they fill.
    imports: BTreeMap<Address, Vec<Span>>,
    /// Those that have been dropped, and wait for their work.
    closing_imports: BTreeSet<Address>,
}

impl Backing {
    pub fn new(device: Arc<Device>, kind: Kind) -> Self {
        let observers = Observers::new(device.clone(), kind.granule());
        let (ledger, queue, peers, imports, closing_imports) = Default::default();
        Self { device, kind, ledger, observers, queue, peers, imports, closing_imports }
    }

    /// Reserves `preferred` bytes of addresses, or halves that as often as the driver refuses, down
    /// to `least`. The span is whole granules.
    pub fn reserve(&mut self, preferred: usize, least: usize, granule: usize) -> Outcome<Span> {
        let (least, mut len) = (least.next_multiple_of(granule), preferred);
        loop {
            len = len.next_multiple_of(granule).max(least);
            match self.timed(|_, driver| driver.reserve(len, granule)) {
                Ok(start) => {
                    self.ledger.note(DriverEvent::Reserved(len));
                    return Ok(Span::at(start, len));
                }
                Err(DriverError { code: code::OUT_OF_MEMORY | code::INVALID_VALUE, .. })
                    if len > least =>
                {
                    len /= 2;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Maps all the chunks or none, tells the observers, and gives each one's handle.
    pub fn map(&mut self, steps: &[MapStep]) -> Outcome<Vec<RawChunk>> {
        self.observers.announce_unmapping();
        let (mut undo, mut chunks) = (Vec::new(), Vec::with_capacity(steps.len()));
        let outcome = self.timed(|this, driver| {
            // The addresses may be ones whose unmapping is still queued.
            this.queue.run(driver, &mut this.ledger)?;
            this.require_host_memory(steps.iter().filter_map(|step| match step.source {
                Source::New(_, flags) => Some((step.mapping.span.len(), flags)),
                _ => None,
            }))?;
            // Creating first leaves less to undo when memory runs out.
            for &MapStep { mapping: Mapping { span, .. }, source } in steps {
                chunks.push(match source {
                    Source::Existing(chunk) => chunk,
                    Source::Step(index) => chunks[index],
                    Source::New(class, flags) => {
                        this.create_chunk(driver, span.len(), class, flags, &mut undo)?
                    }
                });
            }
            let mut pairs = steps.iter().zip(&chunks);
            pairs.try_for_each(|(it, &chunk)| {
                this.map_chunk(driver, it.mapping.span, chunk, &mut undo)
            })
        });
        outcome.inspect_err(|_| self.roll_back(undo))?;
        self.observers.announce_mapped(steps.iter().map(|it| it.mapping));
        Ok(chunks)
    }

    /// Allocates a fallback segment of at least two blocks' worth, and tells the observers. It gives
    /// the whole segment, and the part that blocks can use.
    ///
    /// The two are the same on the drivers we know. `cuMemAlloc` promises only half of a block's
    /// alignment though, so the part may be one block less.
    pub fn allocate_segment(&mut self, len: usize, pool: SizePool) -> Outcome<[Span; 2]> {
        self.flush()?;
        let span = Span::at(self.timed(|_, driver| driver.allocate_segment(len))?, len);
        self.ledger.note(DriverEvent::Created(ChunkKind::on_device(pool.class()), len));
        let (start, end) = (span.start.align_up(BLOCK_ALIGN), span.end.align_down(BLOCK_ALIGN));
        self.observers.announce_mapped([Mapping { span, pool: pool.id(), reservation: start }]);
        Ok([span, Span { start, end }])
    }

    /// Queues the calls that give something up.
    pub fn release(&mut self, release: Release) {
        use ReleaseCall::{FreeReservation, FreeSegment, Unmap};
        if let Release::Mapping(it) | Release::Chunk(it, ..) | Release::Segment(it, _) = release {
            self.observers.note_unmapping(it);
        }
        match release {
            Release::Mapping(Mapping { span, .. }) => self.queue.extend([Unmap(span)]),
            Release::Chunk(Mapping { span, .. }, chunk, kind) => {
                self.queue.extend([Unmap(span), ReleaseCall::Release(chunk, span.len(), kind)]);
            }
            Release::Segment(it, class) => {
                self.queue.extend([FreeSegment(it.span, ChunkKind::on_device(class))])
            }
            Release::Reservation(span) => self.queue.extend([FreeReservation(span)]),
            Release::Import(start) => {
                self.closing_imports.remove(&start);
                let Some(spans) = self.imports.remove(&start) else { return };
                let whole = Span::at(start, spans.iter().map(|span| span.len()).sum());
                self.queue.extend(spans.into_iter().map(Unmap).chain([FreeReservation(whole)]));
            }
        }
    }

    /// Nothing more is given up, or added, until these copies are known to have run.
    pub fn wait_for_copies(&mut self, copies: Arc<CopyStream>) {
        self.queue.extend([ReleaseCall::Wait(copies)]);
    }

    /// Makes the calls that are queued.
    pub fn flush(&mut self) -> Outcome {
        if self.queue.is_empty() {
            return Ok(());
        }
        self.observers.announce_unmapping();
        self.timed(|this, driver| this.queue.run(driver, &mut this.ledger))
    }

    /// The physical bytes that a flush would give back.
    pub fn queued_bytes(&self) -> usize {
        self.queue.physical_bytes()
    }

    /// Forgets all that is queued or imported without giving it back.
    pub fn leak(&mut self) {
        self.queue = ReleaseQueue::default();
        self.imports.clear();
    }

    /// Lets another device use the chunks that are `mapped` now, and all that will be. After a
    /// failure it can be tried again.
    pub fn allow_peer(&mut self, ordinal: usize, mapped: &[Span]) -> Result<()> {
        if ordinal == self.device.ordinal || self.peers.iter().any(|it| it.ordinal == ordinal) {
            return Ok(());
        }
        let peer = self.device.open_other(ordinal)?;
        if !peer.can_reach(&self.device)? {
            return Err(Error::UnreachablePeer { device: self.device.ordinal, peer: ordinal });
        }
        match self.kind {
            Kind::Vmm { .. } => self.timed(|this, driver| {
                let mut all = mapped.iter().chain(this.imports.values().flatten());
                all.try_for_each(|&span| driver.set_access(span, ordinal))
            }),
            Kind::Fallback { .. } => peer.reach_segments_of(&self.device),
        }?;
        self.peers.push(peer);
        Ok(())
    }

    /// Checks an export that has `count` chunks, and gives the granule.
    pub fn check_import(&self, described: &Description, count: usize) -> Result<usize> {
        let granule = self.kind.require_vmm("importing")?;
        imports::check(described, count, &self.device, granule).map(|()| granule)
    }

    /// Adds a handle to `chunks` for each descriptor, until one is refused.
    pub fn open_imported(
        &mut self,
        descriptors: &[BorrowedDescriptor<'_>],
        chunks: &mut Vec<RawChunk>,
    ) -> Result<()> {
        self.kind.require_vmm("importing")?;
        let opened = self.timed(|_, driver| {
            descriptors.iter().try_for_each(|&it| driver.import_chunk(it).map(|it| chunks.push(it)))
        });
        opened.map_err(|error| imports::blame(chunks.len(), error))
    }

    pub fn close_imported(&mut self, chunks: &[RawChunk]) {
        self.roll_back(chunks.iter().copied().map(ReleaseCall::ReleaseImported).collect());
    }

    /// Maps all of another process's chunks side by side, or none, and gives the start of the first.
    pub fn map_import(&mut self, described: &Description, chunks: &[RawChunk]) -> Result<Address> {
        let granule = self.check_import(described, chunks.len())?;
        self.flush()?;
        let len = described.chunks.iter().sum();
        let whole = self.reserve(len, len, granule)?;
        let (mut undo, mut spans) = (vec![ReleaseCall::FreeReservation(whole)], Vec::<Span>::new());
        for (index, (&len, &chunk)) in described.chunks.iter().zip(chunks).enumerate() {
            let span = Span::at(spans.last().map_or(whole.start, |below| below.end), len);
            let mapped = self.timed(|this, driver| this.map_chunk(driver, span, chunk, &mut undo));
            if let Err(error) = mapped {
                self.roll_back(undo);
                return Err(imports::blame(index, error));
            }
            spans.push(span);
        }
        self.imports.insert(whole.start, spans);
        Ok(whole.start)
    }

    /// Its [`Release::Import`] will come.
    pub fn close_import(&mut self, start: Address) {
        self.closing_imports.insert(start);
    }

    pub fn has_imports(&self) -> bool {
        !self.imports.is_empty()
    }

    pub fn has_closing_imports(&self) -> bool {
        !self.closing_imports.is_empty()
    }

    /// The driver would pin the host's last byte, and the process be killed for it.
    pub(super) fn require_host_memory(
        &self,
        new: impl Iterator<Item = (usize, ChunkFlags)>,
    ) -> Outcome {
        let needed: usize = new.filter(|(_, flags)| flags.on_host).map(|(len, _)| len).sum();
        if needed > 0 && needed > self.device.host_bytes_available() {
            return Err(DriverError { call: "cuMemCreate", code: code::OUT_OF_MEMORY });
        }
        Ok(())
    }

    pub(super) fn create_chunk(
        &mut self,
        driver: &dyn Driver,
        len: usize,
        class: SizeClass,
        flags: ChunkFlags,
        undo: &mut Vec<ReleaseCall>,
    ) -> Outcome<RawChunk> {
        let chunk = driver.create_chunk(self.device.ordinal, len, flags)?;
        let kind = ChunkKind { class, on_host: flags.on_host };
        self.ledger.note(DriverEvent::Created(kind, len));
        undo.push(ReleaseCall::Release(chunk, len, kind));
        Ok(chunk)
    }

    /// The ordinals of the device and its peers.
    pub(super) fn users(&self) -> impl Iterator<Item = usize> {
        [&self.device].into_iter().chain(&self.peers).map(|device| device.ordinal)
    }

    /// Maps a chunk, and opens it to the device and its peers.
    pub(super) fn map_chunk(
        &mut self,
        driver: &dyn Driver,
        span: Span,
        chunk: RawChunk,
        undo: &mut Vec<ReleaseCall>,
    ) -> Outcome {
        driver.map(span, chunk)?;
        self.ledger.note(DriverEvent::Mapped);
        undo.push(ReleaseCall::Unmap(span));
        self.users().try_for_each(|device| driver.set_access(span, device))
    }

    /// The first error is the one to report, so what fails here just stays in the queue.
    pub(super) fn roll_back(&mut self, undo: Vec<ReleaseCall>) {
        self.queue.extend(undo.into_iter().rev());
        let _ = self.flush();
    }

    pub(super) fn timed<T>(
        &mut self,
        calls: impl FnOnce(&mut Self, &dyn Driver) -> Outcome<T>,
    ) -> Outcome<T> {
        let (device, start) = (self.device.clone(), Instant::now());
        let outcome = device.call(|driver| calls(self, driver));
        self.ledger.add_time(start.elapsed());
        outcome
    }
}

impl Drop for Backing {
    /// The owner has waited for the work that uses the memory, or [leaked](Backing::leak) it.
    fn drop(&mut self) {
        while let Some((&start, _)) = self.imports.first_key_value() {
            self.release(Release::Import(start));
        }
        self.observers.announce_unmapping();
        self.queue.run_what_will_go(&self.device);
    }
}
