//! Who gets which bytes: the fast path here, and the steps of the slow path in the files beside it.

#[cfg(feature = "sim")]
mod audit;
mod blocks;
mod books;
mod donors;
mod fences;
mod graphs;
mod grow;
mod growth;
mod labels;
mod lodging;
mod pins;
mod plan;
mod pointers;
mod policy;
mod pool_life;
mod private;
mod rivalry;
mod segments;
mod sharing;
mod site;
mod sleep;
mod slow_path;
mod stream_life;
mod survey;
mod ties;
mod trim;
mod workspaces;

use std::collections::HashMap;

use self::blocks::{Blocks, Fit, View};
use self::books::Books;
use self::fences::Cargo;
pub(crate) use self::graphs::GraphId;
use self::graphs::Graphs;
pub(crate) use self::labels::PoolNumber;
use self::labels::{Label, Pool, PoolId, SMALL_REQUEST, State};
use self::lodging::Habits;
use self::pointers::Pointers;
use self::policy::Policy;
pub(crate) use self::private::PoolTerms;
use self::private::Privates;
pub use self::private::Rdma;
use self::rivalry::Draws;
use self::sharing::Sharing;
pub(crate) use self::sleep::Batch;
pub(crate) use self::slow_path::Start;
use self::stream_life::Account;
use self::ties::Ties;
pub(crate) use self::workspaces::Handle;
use self::workspaces::Workspaces;
use crate::backing::Backing;
use crate::interval_map::IntervalId;
use crate::settings::Settings;
use crate::size_index::Entry;
use crate::streams::{Fence, StreamId, Streams};
use crate::units::{Address, BLOCK_ALIGN};

/// A request whose figures have been checked.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// What the caller asked for: not zero, and within the device's size.
    pub bytes: usize,
    /// A power of two, from [`BLOCK_ALIGN`] to the device's size.
    pub align: usize,
    pub stream: StreamId,
    pools: PoolId,
    /// The block's size. The pools set it, by the settings in force.
    len: usize,
    /// Whether it goes to the small pool whatever its size. The pools set this too.
    is_lodger: bool,
}

impl Request {
    #[inline]
    pub fn new(bytes: usize, align: usize, stream: StreamId) -> Self {
        Self { bytes, align, stream, pools: PoolId::GENERAL, len: 0, is_lodger: false }
    }

    #[inline]
    fn len(self) -> usize {
        self.len
    }

    /// A free block of this size has room for the request wherever it starts.
    #[inline]
    fn padded_len(self) -> usize {
        self.len() + self.align - BLOCK_ALIGN
    }

    #[inline]
    fn pool(self) -> Pool {
        let is_small = self.bytes <= SMALL_REQUEST || self.is_lodger;
        if is_small { self.pools.small() } else { self.pools.large() }
    }
}

/// A live block.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub id: IntervalId,
    pub address: Address,
}

/// The outcome of the slow path, which never waits itself.
pub(crate) enum Progress<T = Grant> {
    Done(T),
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
    pub pointers: Pointers,
    private: Privates,
    sharing: Sharing,
    graphs: Graphs,
    workspaces: Workspaces,
    backing: Backing,
    policy: Policy,
    habits: Habits,
    settings: Settings,
    books: Books,
    /// Whether the last request found the usual means not enough.
    was_short: bool,
    is_growing: bool,
    has_unfenced_work: bool,
    draws: Draws,
}

impl Pools {
    pub fn new(backing: Backing, settings: Settings) -> Self {
        let mut pools = Self {
            blocks: Blocks::new(),
            streams: Streams::new(backing.device.clone()),
            accounts: Vec::new(),
            ties: HashMap::new(),
            pointers: Pointers::default(),
            private: Privates::new(),
            sharing: Sharing::default(),
            graphs: Graphs::default(),
            workspaces: Workspaces::default(),
            backing,
            policy: Policy::default(),
            habits: Habits::default(),
            settings: Settings::default(),
            books: Books::default(),
            was_short: false,
            is_growing: false,
            has_unfenced_work: false,
            draws: Draws::default(),
        };
        pools.set_settings(settings);
        pools
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn settings_in_force(&self) -> String {
        let mut settings = self.settings.clone();
        settings.backend = Some(self.backing.kind.backend());
        settings.to_string()
    }

    pub fn set_settings(&mut self, settings: Settings) {
        self.policy.follow(&settings, self.backing.device.total_bytes, self.backing.kind.backend());
        self.backing.history.set(settings.history, settings.backtraces);
        self.settings = settings;
    }

    pub fn backing_mut(&mut self) -> &mut Backing {
        &mut self.backing
    }

    /// The fast path, and `None` if it finds nothing. It calls no driver, but at a takeover.
    #[inline(always)]
    pub fn allocate_cached(&mut self, request: Request) -> Option<Grant> {
        let request = self.rounded(request);
        let pool = request.pool();
        let best = self.blocks.best_fit(pool, request.stream, request.len())?;
        if best.is_idle() && pool == Pool::LARGE && !self.is_unrivalled(request.stream) {
            return self.allocate_among_rivals(request);
        }
        self.allocate_at(best, pool, request)
    }

    #[inline(always)]
    pub fn free(&mut self, id: IntervalId) {
        let posting = self.posting(id);
        match posting.block.label {
            Label { pool, state: State::Live(stream), .. }
                if !(pool.is_private()
                    || self.streams.is_capture_open
                    || self.account(stream).is_thread_bound) =>
            {
                self.count_free(posting, stream);
                self.count_completion(posting, |pools| pools.streams.handle(stream));
                let cached = self.newly_cached(stream);
                self.blocks.put(id, Label { state: cached, ..posting.block.label });
                self.leave_stream(stream);
            }
            _ => self.free_after(id, Vec::new()),
        }
    }

    pub fn physical(&self) -> usize {
        self.backing.stats.reserved_bytes.all.current
    }

    #[inline]
    fn live_bytes(&self) -> usize {
        self.books.tally.allocated_bytes.current()
    }

    #[inline(always)]
    fn rounded(&self, request: Request) -> Request {
        let request = Request { len: self.settings.divisions.round(request.bytes), ..request };
        Request { is_lodger: self.is_lodger(request), ..request }
    }

    fn allocate_from(&mut self, pool: Pool, request: Request) -> Option<Grant> {
        self.allocate_at(self.blocks.best_fit(pool, request.stream, request.len())?, pool, request)
    }

    #[inline(always)]
    fn allocate_at(&mut self, best: Fit, pool: Pool, request: Request) -> Option<Grant> {
        if request.align > BLOCK_ALIGN || self.policy.max_split.is_some() {
            return self.allocate_unusually(pool, request, best.entry);
        }
        let block = self.blocks.take_start(pool, best, request.len(), request.stream);
        Some(self.grant(block, request))
    }

    /// The best fit may not meet the alignment, or be one that must not be split.
    #[cold]
    fn allocate_unusually(&mut self, pool: Pool, request: Request, best: Entry) -> Option<Grant> {
        let place =
            |fit: Entry| Some((fit, fit.span().first_aligned(request.len(), request.align)?));
        let padded = || self.blocks.best_fit(pool, request.stream, request.padded_len());
        let (fit, mut span) = place(best).or_else(|| place(padded()?.entry))?;
        if self.is_oversize(fit.id) {
            let may_take_whole = self.policy.may_take_whole(request.padded_len(), fit.len);
            span.end = may_take_whole.then_some(fit.span().end)?;
        }
        let id = self.blocks.take(fit.id, span, State::Live(request.stream));
        Some(self.grant(self.blocks.view(id), request))
    }

    /// Whether a free block must not be split, so that its segment can be given back. That is no
    /// use once the segment has been split, or in a private pool.
    fn is_oversize(&self, id: IntervalId) -> bool {
        let map = self.blocks.map();
        self.policy.max_split.is_some_and(|most| {
            map.span(id).len() >= most && map.is_whole_chain(id) && !map.value(id).pool.is_private()
        })
    }

    /// Counts an interval that has just become live.
    #[inline(always)]
    fn grant(&mut self, block: View, request: Request) -> Grant {
        self.count_allocation(block, request.bytes, request.stream);
        self.policy.note_live(self.live_bytes());
        self.streams.add_user(request.stream);
        self.draws.allocations += 1;
        Grant { id: block.id, address: block.span.start }
    }
}
