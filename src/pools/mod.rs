//! Who gets which bytes: the fast path here, and the steps of the slow path in the files beside it.

#[cfg(feature = "sim")]
mod audit;
mod blocks;
mod donors;
mod fences;
mod graphs;
mod grow;
mod plan;
mod policy;
mod site;
mod slow_path;
mod stream_life;
mod ties;
mod trim;
mod workspaces;

use std::collections::HashMap;

pub(crate) use self::blocks::PoolId;
use self::blocks::{Blocks, Label, Pool, State};
use self::fences::Cargo;
pub(crate) use self::graphs::GraphId;
use self::graphs::Graphs;
use self::policy::Policy;
use self::stream_life::Account;
use self::ties::Ties;
use self::workspaces::Workspaces;
use crate::backing::Backing;
use crate::config::Config;
use crate::interval_map::IntervalId;
use crate::stats::{Gauge, Stats};
use crate::streams::{Fence, StreamId, Streams};
use crate::units::{Address, BLOCK_ALIGN, Span};

/// A request whose figures have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// What the caller asked for: not zero, and within the device's size.
    pub bytes: usize,
    /// A power of two, from [`BLOCK_ALIGN`] to the device's size.
    pub align: usize,
    pub stream: StreamId,
    pub pools: PoolId,
}

impl Request {
    #[inline]
    fn len(self) -> usize {
        self.bytes.next_multiple_of(BLOCK_ALIGN)
    }

    /// A free block of this size has room for the request wherever it starts.
    #[inline]
    fn padded_len(self) -> usize {
        self.len() + self.align - BLOCK_ALIGN
    }

    #[inline]
    fn pool(self) -> Pool {
        self.pools.serving(self.bytes)
    }
}

/// A live block.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub id: IntervalId,
    pub address: Address,
}

/// The outcome of the slow path, which never waits itself.
pub(crate) enum Progress {
    Done(Grant),
    /// Try again when this fence has passed.
    Blocked(Fence),
}

/// `physical = live + pending + cached + idle`, apart from what the backing is still trying to
/// give back.
pub(crate) struct Pools {
    blocks: Blocks,
    streams: Streams<Cargo>,
    /// By stream.
    accounts: Vec<Account>,
    /// Of each block that is tied or pending.
    ties: HashMap<IntervalId, Ties>,
    graphs: Graphs,
    workspaces: Workspaces,
    backing: Backing,
    policy: Policy,
    requested: Gauge,
    allocated: Gauge,
}

impl Pools {
    pub fn new(backing: Backing, config: &Config) -> Self {
        Self {
            blocks: Blocks::new(),
            streams: Streams::new(backing.device.clone()),
            accounts: Vec::new(),
            ties: HashMap::new(),
            graphs: Graphs::default(),
            workspaces: Workspaces::default(),
            backing,
            policy: Policy::new(config),
            requested: Gauge::default(),
            allocated: Gauge::default(),
        }
    }

    /// The fast path: no driver call, and `None` if it finds nothing.
    #[inline]
    pub fn allocate_cached(&mut self, request: Request) -> Option<Grant> {
        self.allocate_from(request.pool(), request)
    }

    /// `bytes` is what was asked for.
    #[inline]
    pub fn free(&mut self, id: IntervalId, bytes: usize) {
        match self.blocks.map().value(id) {
            Label { pool, state: State::Live(stream) }
                if !(pool.is_private()
                    || self.streams.is_capture_open
                    || self.account(stream).is_thread_bound) =>
            {
                self.count_free(id, bytes);
                let cached = self.newly_cached(stream);
                self.blocks.set_state(id, cached);
                self.leave_stream(stream);
            }
            _ => self.free_after(id, bytes, Vec::new()),
        }
    }

    pub fn stats(&self) -> Stats {
        let tally = &self.backing.tally;
        Stats {
            requested: self.requested,
            allocated: self.allocated,
            physical: tally.physical,
            graph_pools: self.graphs.held,
            workspaces: self.workspaces.bytes,
            chunks: tally.chunks,
        }
    }

    #[inline(always)]
    fn allocate_from(&mut self, pool: Pool, request: Request) -> Option<Grant> {
        let Request { align, stream, .. } = request;
        let best = self.blocks.best_fit(pool, stream, request.len())?;
        let (id, span) = match best.span().first_aligned(request.len(), align) {
            Some(span) => (best.id, span),
            None => self.fit_with_padding(pool, request)?,
        };
        let id = self.blocks.take(id, span, State::Live(stream));
        Some(self.grant(id, request))
    }

    /// For a request whose alignment the best fit can't meet.
    #[cold]
    fn fit_with_padding(&self, pool: Pool, request: Request) -> Option<(IntervalId, Span)> {
        let fit = self.blocks.best_fit(pool, request.stream, request.padded_len())?;
        Some((fit.id, fit.span().first_aligned(request.len(), request.align)?))
    }

    /// Counts an interval that has just become live.
    #[inline]
    fn grant(&mut self, id: IntervalId, request: Request) -> Grant {
        self.requested.add(request.bytes);
        self.allocated.add(request.len());
        self.policy.note_live(self.allocated.current);
        self.streams.add_user(request.stream);
        Grant { id, address: self.blocks.map().span(id).start }
    }

    #[inline]
    fn count_free(&mut self, id: IntervalId, bytes: usize) {
        self.requested.sub(bytes);
        self.allocated.sub(self.blocks.map().span(id).len());
    }

    fn physical(&self) -> usize {
        self.backing.tally.physical.current
    }
}
