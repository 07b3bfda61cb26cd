//! The error for a request that doesn't fit, and its text.

use std::fmt;

use crate::units::{BLOCK_ALIGN, MIB, Readable};

/// Where the memory was when a request failed, in bytes:
/// `held = live + cached + pending + kept_free`.
///
/// Its text has a finer account of the whole device, and the change that would have helped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's ordinal.
    pub device: usize,
    /// What was asked for.
    pub requested: usize,
    /// The size of the block that it would have got.
    pub rounded: usize,
    /// In blocks that have not been freed.
    pub live: usize,
    /// Held and free, and not waiting for another stream.
    pub cached: usize,
    /// Freed, while a graph or the work of other streams may still use it.
    pub pending: usize,
    /// Free in the memory of graphs, whose launches use it, or in a pool that is kept in place.
    pub kept_free: usize,
    /// All the physical memory that the allocator holds, with any on the host.
    pub held: usize,
    /// The allocator's limit, if it has one.
    pub limit: Option<usize>,
    /// Free on the device, if the driver would say.
    pub device_free: Option<usize>,
    /// The [`Pool`](crate::Pool) that was asked, if it has a limit of its own.
    pub pool: Option<Box<LimitedPool>>,
    pub(crate) account: Box<Account>,
}

/// A pool with a limit, in an [`OutOfMemory`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LimitedPool {
    /// Its name.
    pub name: String,
    /// The physical bytes that it holds.
    pub held: usize,
    /// The most that it may hold.
    pub limit: usize,
}

/// What only the text tells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Account {
    /// Every byte of the device, in the order of [`Use`]. No part is empty.
    pub parts: Vec<(Use, usize)>,
    /// What is held on the host, and the cap.
    pub overflow: [usize; 2],
    /// The granule and the request in whole granules, where only that rounding is past the limit.
    pub granules: Option<[usize; 2]>,
    pub groups: Vec<Group>,
    /// A sentence on the snapshot that was asked for.
    pub snapshot: Option<String>,
    pub advice: Advice,
}

/// What some of the device's bytes are doing. A text is a pool's name, and a number a stream's handle.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Live,
    LiveIn(String),
    Stranded,
    WaitingFor(u64),
    HeldByGraphOrExport,
    FreeForGraphs(String),
    FreeInPlace(String),
    Idle,
    /// Its own text says how many pools and streams it stands for.
    Others(usize),
    NotTakenBack,
    Outside,
    Free,
    /// The driver won't say which.
    OutsideOrFree,
}

/// The live blocks that were allocated in one place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Group {
    pub place: String,
    pub blocks: usize,
    pub bytes: usize,
}

/// One change with which the request would have fitted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Advice {
    RaisePoolLimit(String, usize),
    RoundNothing,
    /// The settings for that.
    RaiseLimit(String),
    TrimPool(String),
    Rebalance,
    Overflow(usize),
    AskForAtMost(usize),
    /// No setting can help. It lacks this many bytes.
    UseLess(usize),
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Account { parts, overflow, granules, groups, snapshot, advice } = &*self.account;
        write!(
            f,
            "out of memory on device {}: asked for {}",
            self.device,
            Readable(self.requested)
        )?;
        if self.rounded.saturating_sub(self.requested) >= BLOCK_ALIGN {
            write!(f, ", rounded up to {}", Readable(self.rounded))?;
        }
        let total = Readable(parts.iter().map(|(_, bytes)| bytes).sum());
        writeln!(f, ". The device's {total} are:")?;
        parts
            .iter()
            .try_for_each(|(what, bytes)| writeln!(f, "{:>12}  {what}", Readable(*bytes)))?;

        let &[on_host, cap] = overflow;
        if let Some(limit) = self.limit {
            let held = Readable(self.held - on_host);
            writeln!(f, "cuvmm holds {held} there, and its limit is {}.", Readable(limit))?;
        }
        if let Some(LimitedPool { name, held, limit }) = self.pool.as_deref() {
            let (held, limit) = (Readable(*held), Readable(*limit));
            writeln!(f, "The pool {name:?} holds {held} of its limit of {limit}.")?;
        }
        if let Some([granule, whole]) = granules.map(|both| both.map(Readable)) {
            writeln!(
                f,
                "Memory is mapped in granules of {granule}, so the request needs {whole}."
            )?;
        }
        if on_host + cap > 0 {
            let (on_host, cap) = (Readable(on_host), Readable(cap));
            writeln!(f, "The host has {on_host} more, of an overflow of at most {cap}.")?;
        }
        if !groups.is_empty() {
            writeln!(f, "The largest groups of live blocks are:")?;
            groups.iter().try_for_each(|group| writeln!(f, "{group}"))?;
        }
        snapshot.iter().try_for_each(|sentence| writeln!(f, "{sentence}"))?;
        write!(f, "{advice}")
    }
}

impl fmt::Display for Use {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Live => write!(f, "live"),
            Self::LiveIn(pool) => write!(f, "live in the pool {pool:?}"),
            Self::Stranded => write!(f, "stranded in partly used chunks"),
            Self::WaitingFor(0) => write!(f, "freed, and waiting for the default stream"),
            Self::WaitingFor(stream) => write!(f, "freed, and waiting for the stream {stream:#x}"),
            Self::HeldByGraphOrExport => {
                write!(f, "freed, and held by a graph, an export or a peer")
            }
            Self::FreeForGraphs(pool) => write!(f, "kept for the graphs of the pool {pool:?}"),
            Self::FreeInPlace(pool) => write!(f, "free, and kept in place by the pool {pool:?}"),
            Self::Idle => write!(f, "idle in cuvmm"),
            Self::Others(count) => write!(f, "in {count} smaller parts of other pools and streams"),
            Self::NotTakenBack => write!(f, "given up, and not yet taken back by the driver"),
            Self::Outside => write!(f, "outside cuvmm: the driver, libraries and other processes"),
            Self::Free => write!(f, "free"),
            Self::OutsideOrFree => write!(f, "outside cuvmm or free"),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { place, blocks, bytes } = self;
        let plural = if *blocks == 1 { "" } else { "s" };
        write!(f, "{:>12}  {blocks} block{plural} from {place}", Readable(*bytes))
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mib = |bytes: &usize| bytes.div_ceil(MIB);
        match self {
            Self::RaisePoolLimit(pool, bytes) => {
                write!(f, "It would fit if the pool {pool:?} had a limit of {} MiB.", mib(bytes))
            }
            Self::RoundNothing => {
                write!(f, "It would fit with the setting `roundup_power2_divisions:1`.")
            }
            Self::RaiseLimit(text) => write!(f, "It would fit with the setting `{text}`."),
            Self::TrimPool(pool) => write!(f, "It would fit after a trim of the pool {pool:?}."),
            Self::Rebalance => {
                write!(f, "It would fit after `rebalance()`, which frees stranded memory.")
            }
            Self::Overflow(bytes) => write!(
                f,
                "It would fit, in part in the host's slower memory, with the setting `overflow:{}MiB`.",
                mib(bytes)
            ),
            Self::AskForAtMost(bytes) => write!(f, "A request for {} MiB would fit.", bytes / MIB),
            Self::UseLess(bytes) => {
                write!(f, "No setting would make it fit: it lacks up to {}.", Readable(*bytes))
            }
        }
    }
}
