//! Chunks that go to other processes, and that come from them.

use super::{Backing, Undo};
use crate::description::Description;
use crate::driver::{BorrowedDescriptor, Descriptor, Driver, Outcome};
use crate::error::{DriverError, Error, Result, code};
use crate::units::{Address, Span};

impl Backing {
    /// Exports the chunks under `block`, which were made exportable.
    pub fn export(&mut self, block: Span) -> Outcome<(Description, Vec<Descriptor>)> {
        let (device, units) = (self.device.uuid()?, Vec::from_iter(self.units_under(block)));
        let descriptors = self.timed(|this, driver| {
            units.iter().map(|unit| driver.export_chunk(this.chunk_at(unit.start)?)).collect()
        })?;
        let (offset, chunks) = (block.start - units[0].start, units.iter().map(|it| it.len()));
        Ok((
            Description { device, offset, len: block.len(), chunks: chunks.collect() },
            descriptors,
        ))
    }

    /// Maps all the chunks side by side, or none, and gives the start of the first.
    pub fn import(
        &mut self,
        described: &Description,
        descriptors: &[BorrowedDescriptor<'_>],
    ) -> Result<Address> {
        let granule = self.kind.require_vmm("importing")?;
        self.check_import(described, descriptors.len(), granule)?;
        self.flush()?;
        let len = described.chunks.iter().sum();
        let start = self.timed(|_, driver| driver.reserve(len, granule))?;
        self.stats.address_bytes.add(len);

        let (mut rollback, mut spans) =
            (vec![Undo::FreeReservation(Span::at(start, len))], Vec::new());
        for (index, (&len, &descriptor)) in described.chunks.iter().zip(descriptors).enumerate() {
            let span = Span::at(spans.last().map_or(start, |below: &Span| below.end), len);
            let mapped = self
                .timed(|this, driver| this.map_foreign(driver, span, descriptor, &mut rollback));
            if let Err(error) = mapped {
                self.roll_back(rollback);
                return Err(blame(index, error));
            }
            spans.push(span);
        }
        self.imports.insert(start, spans);
        // A mapping keeps its chunk alive, so the handles can go.
        rollback.retain(|undo| matches!(undo, Undo::Forget(_)));
        self.roll_back(rollback);
        Ok(start)
    }

    /// No work uses the import any more.
    pub fn end_import(&mut self, start: Address) {
        let Some(spans) = self.imports.remove(&start) else { return };
        let whole = Span::at(start, spans.iter().map(|span| span.len()).sum());
        spans.into_iter().for_each(|span| self.backlog.push(Undo::Unmap(span)));
        self.backlog.push(Undo::FreeReservation(whole));
    }

    pub fn has_imports(&self) -> bool {
        !self.imports.is_empty()
    }

    fn check_import(&self, described: &Description, count: usize, granule: usize) -> Result<()> {
        let (Description { device, chunks, .. }, own) = (described, self.device.uuid()?);
        let problem = if *device != own {
            let ordinal = self.device.ordinal;
            format!(
                "it is on the device with the UUID {device:032x}, and device {ordinal} has {own:032x}"
            )
        } else if chunks.len() != count {
            format!("it has {} chunks, and {count} descriptors came with it", chunks.len())
        } else if chunks.iter().sum::<usize>() > self.device.total_bytes {
            "it is larger than the device".into()
        } else if !chunks.iter().all(|len| len.is_multiple_of(granule)) {
            format!("a chunk's size is not a multiple of {granule}")
        } else {
            return Ok(());
        };
        Err(Error::InvalidExport(problem))
    }

    fn map_foreign(
        &mut self,
        driver: &dyn Driver,
        span: Span,
        descriptor: BorrowedDescriptor<'_>,
        rollback: &mut Vec<Undo>,
    ) -> Outcome {
        let chunk = driver.import_chunk(descriptor)?;
        rollback.push(Undo::Forget(chunk));
        let known = rollback.len();
        let outcome = super::job::map(driver, span, chunk, &self.users(), rollback);
        rollback[known..].iter().for_each(|undo| undo.count_made(&mut self.stats));
        outcome
    }
}

/// The driver alone can tell what a descriptor stands for, and it maps only whole chunks.
fn blame(index: usize, error: DriverError) -> Error {
    let problem = match (error.call, error.code) {
        (_, code::OUT_OF_MEMORY) => return error.into(),
        _ if error.is_fatal() => return error.into(),
        ("cuMemImportFromShareableHandle", _) => "is not that of an exported chunk",
        ("cuMemMap", code::NOT_SUPPORTED | code::INVALID_VALUE) => "is for a chunk of another size",
        _ => return error.into(),
    };
    Error::InvalidExport(format!("descriptor {index} {problem} ({error})"))
}
