//! Snapshots, as a file or record by record.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;
use std::time::UNIX_EPOCH;

use allocator::host::Hosted;
use allocator::{Action, Backend, BlockState, Frame, HistoryEntry, Pool, SegmentBlock, Snapshot};

use crate::arguments::c_text;
use crate::devices::{self, DEVICES};
use crate::pools::{self, Known};
use crate::status::{Failure, Result, Status, c_string, status_of};

/// What a record is about. Later versions may add kinds, which a visitor should skip.
#[repr(i32)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names)]
pub enum RecordKind {
    /// A run of addresses with memory behind it, for requests up to 1 MiB. Its blocks come next.
    CuvmmSmallSegment = 0,
    /// The same for larger requests.
    CuvmmLargeSegment = 1,
    CuvmmBlockAllocated = 2,
    /// Freed, while another stream or a graph may still use it.
    CuvmmBlockPendingFree = 3,
    CuvmmBlockFree = 4,
    CuvmmHistoryAlloc = 5,
    CuvmmHistoryFreeRequested = 6,
    CuvmmHistoryFreeCompleted = 7,
    CuvmmHistoryMap = 8,
    CuvmmHistoryUnmap = 9,
    CuvmmHistoryOutOfMemory = 10,
}

/// A segment, a block or an entry of the history. A field that doesn't apply is 0. Later versions may
/// add fields at the end.
#[repr(C)]
pub struct Record {
    pub kind: RecordKind,
    /// Whether the segments grow in place. If not, each is one cuMemAlloc.
    pub is_expandable: c_int,
    pub address: u64,
    /// The bytes of a segment, block or range, or those that the entry's request asked for.
    pub size: usize,
    /// What was asked for a block.
    pub requested_size: usize,
    /// What the device had free when a request failed.
    pub device_free: usize,
    pub stream: *mut c_void,
    /// The oldest handle that a segment's pool has, or 0.
    pub pool: u64,
    /// An entry's microseconds since 1970.
    pub time_us: u64,
    /// The label of a block or entry. It is valid during the call.
    pub label: *const c_char,
}

/// Gets one record, which is valid during the call.
pub type RecordVisitor = Option<unsafe extern "C" fn(context: *mut c_void, record: *const Record)>;

impl Record {
    fn new(kind: RecordKind, address: u64, size: usize, stream: u64) -> Self {
        let (stream, label) = (ptr::without_provenance_mut(stream as usize), ptr::null());
        let (is_expandable, requested_size, device_free, pool, time_us) = Default::default();
        Self {
            kind,
            is_expandable,
            address,
            size,
            requested_size,
            device_free,
            stream,
            pool,
            time_us,
            label,
        }
    }

    fn of_block(block: &SegmentBlock) -> Self {
        let &SegmentBlock { address, size, requested_size, state, stream, .. } = block;
        let kind = match state {
            BlockState::Allocated => RecordKind::CuvmmBlockAllocated,
            BlockState::Free => RecordKind::CuvmmBlockFree,
            _ => RecordKind::CuvmmBlockPendingFree,
        };
        Self { requested_size, ..Self::new(kind, address, size, stream.unwrap_or(0)) }
    }

    fn of_entry(entry: &HistoryEntry) -> Option<Self> {
        let (kind, device_free) = match entry.action {
            Action::Alloc => (RecordKind::CuvmmHistoryAlloc, None),
            Action::FreeRequested => (RecordKind::CuvmmHistoryFreeRequested, None),
            Action::FreeCompleted => (RecordKind::CuvmmHistoryFreeCompleted, None),
            Action::Map => (RecordKind::CuvmmHistoryMap, None),
            Action::Unmap => (RecordKind::CuvmmHistoryUnmap, None),
            Action::OutOfMemory { device_free, .. } => {
                (RecordKind::CuvmmHistoryOutOfMemory, device_free)
            }
            _ => return None,
        };
        Some(Self {
            time_us: entry.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64,
            device_free: device_free.unwrap_or(0),
            ..Self::new(kind, entry.address, entry.size, entry.stream)
        })
    }
}

/// A snapshot, and the handles of the pools by their numbers in it.
fn take(allocator: &Hosted) -> Result<(Snapshot, HashMap<u32, u64>)> {
    let is_own = |known: &Known| ptr::eq(known.allocator, allocator);
    // The clones keep each pool's number from going to another.
    let own: Vec<_> = (pools::pools()?.iter().rev())
        .filter(|(_, known)| is_own(known))
        .map(|(&handle, known)| (known.number, handle, Pool::clone(&known.pool)))
        .collect();
    Ok((allocator.snapshot(), own.iter().map(|&(number, handle, _)| (number, handle)).collect()))
}

/// Calls `visitor` for each segment and its blocks, lowest first, and then for the history, oldest
/// first. All are as they were at one moment. No lock is held meanwhile.
///
/// # Safety
/// `visitor` must not throw.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_visit_snapshot(
    device: c_int,
    visitor: RecordVisitor,
    context: *mut c_void,
) -> Status {
    status_of(|| {
        let visitor = visitor.ok_or_else(|| Failure::invalid("the visitor is null"))?;
        let Some(allocator) = devices::find(device)? else { return Ok(()) };
        let (snapshot, handles) = take(allocator)?;
        let is_expandable = c_int::from(snapshot.backend == Backend::Vmm);
        let visit = |record: Record, frames: Vec<Frame>| {
            let label = frames.first().map(|frame| c_string(&frame.name));
            let label = label.as_deref().map_or(ptr::null(), CStr::as_ptr);
            // SAFETY: it is the caller's function and context, and the record outlives the call.
            unsafe { visitor(context, &Record { label, is_expandable, ..record }) };
        };
        for segment in &snapshot.segments {
            let kind = if segment.is_small {
                RecordKind::CuvmmSmallSegment
            } else {
                RecordKind::CuvmmLargeSegment
            };
            let pool = handles.get(&segment.pool).copied().unwrap_or(0);
            visit(
                Record { pool, ..Record::new(kind, segment.address, segment.size, 0) },
                Vec::new(),
            );
            segment.blocks.iter().for_each(|block| visit(Record::of_block(block), block.frames()));
        }
        for entry in &snapshot.history {
            Record::of_entry(entry).into_iter().for_each(|record| visit(record, entry.frames()));
        }
        Ok(())
    })
}

/// Writes a snapshot as a pickle in PyTorch's format, for its viewer and for `cuvmm replay`.
///
/// # Safety
/// `path` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuvmm_save_snapshot(device: c_int, path: *const c_char) -> Status {
    status_of(|| {
        // SAFETY: the caller's promise.
        let path = path_from(unsafe { c_text(path, "path") }?);
        let snapshot = match devices::find(device)? {
            Some(allocator) => allocator.snapshot(),
            None => DEVICES.empty_snapshot(devices::ordinal(device)?)?,
        };
        snapshot.save(&path).map_err(|error| {
            Failure::new(Status::CuvmmFileError, format!("can't write {}: {error}", path.display()))
        })
    })
}

#[cfg(unix)]
fn path_from(text: &CStr) -> PathBuf {
    use std::os::unix::ffi::OsStrExt;
    std::ffi::OsStr::from_bytes(text.to_bytes()).into()
}

#[cfg(not(unix))]
fn path_from(text: &CStr) -> PathBuf {
    text.to_string_lossy().into_owned().into()
}
