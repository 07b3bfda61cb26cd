//! Serving a request from free memory that is scattered: through an alias that exists, or a new one.
//!
//! An alias may begin in the free tail of one partly used chunk, and end in the free head of another.
//! Since no chunk leaves its own addresses, a job that repeats finds its aliases again.

use std::cmp::Reverse;

use super::free_runs::{Edge, FreeRuns, chunks_in, head, is_idle, tail};
use super::plan::{AliasFit, Conditions, FreeChunk, SearchMode, Target};
use super::view::View;
use crate::stats::SizeClass;
use crate::tables::State;
use crate::types::{AliasId, Request, SizePool};
use crate::units::{BLOCK_ALIGN, MAX_BYTES, Span};

/// An alias serves a request if it is at most twice as large, apart from its first and last chunk.
const MOST_EXCESS: usize = 2;
/// The largest free runs are looked through until they have this many times the request.
const CHOICE: usize = 4;
/// Aliases are kept up to this many times the held peak. Jobs that repeat have needed up to five.
const MOST_BYTES: usize = 16;
const MOST_UNUSED: usize = 1024;

/// Whether the pool's free chunks are gathered by aliases. If not, they move.
pub(super) fn has_aliases(View { pools, policy, .. }: View<'_>, pool: SizePool) -> bool {
    let can_map = policy.granule().is_some() && policy.may_move();
    can_map
        && pool.on_device() == pool.part().sized(SizeClass::Large)
        && !pools.is_kept(pool.part())
}

/// An alias that has room for the request, in bytes that its stream may use. It is the oldest, so that
/// those made later in a step don't change what the next step does.
pub(crate) fn in_alias(view: View<'_>, request: Request, mode: SearchMode) -> Option<AliasFit> {
    let Request { pool, stream, len, .. } = request;
    let sized =
        Some(large_enough(view, len)).filter(|it| !it.is_empty() && has_aliases(view, pool))?;
    let runs = FreeRuns::find(view, pool, Some(stream), len);
    let is_allowed = |fit: &AliasFit| {
        let mut blocks = fit.pieces.iter().flat_map(|it| view.blocks.covering(it.near, it.span));
        mode != SearchMode::CacheFirst || blocks.all(|id| view.blocks.state(id) != State::Idle)
    };
    sized.into_iter().filter_map(|id| fit(view, &runs, id, request)).find(is_allowed)
}

/// The same, where up to `most` of the block's bytes may be on the host.
pub(super) fn in_alias_with_host(
    view: View<'_>,
    request: Request,
    most: usize,
) -> Option<AliasFit> {
    let mut runs = FreeRuns::find(view, request.pool, Some(request.stream), MAX_BYTES);
    runs.add(FreeRuns::find(view, request.pool.on_host(), Some(request.stream), MAX_BYTES));
    let is_allowed = |fit: &AliasFit| {
        let on_host = fit.pieces.iter().filter(|it| view.blocks.pool(it.near).is_on_host());
        on_host.map(|it| it.span.len()).sum::<usize>() <= most
    };
    let sized = large_enough(view, request.len).into_iter();
    sized.filter_map(|id| fit(view, &runs, id, request)).find(is_allowed)
}

/// Oldest first.
fn large_enough(View { aliases, policy, .. }: View<'_>, len: usize) -> Vec<AliasId> {
    let most = MOST_EXCESS * (len + policy.largest_chunk());
    let sized = aliases.at_least(len).take_while(|&id| aliases[id].span.len() <= most);
    let mut sized = Vec::from_iter(sized);
    sized.sort_unstable_by_key(|&id| aliases[id].serial);
    sized
}

/// The aliases to give up: those that are broken, and the longest unused if there are too many.
pub(crate) fn spare_aliases(View { aliases, usage, .. }: View<'_>) -> Vec<AliasId> {
    let (mut bytes, mut count) = (aliases.bytes(), aliases.unused_count());
    let is_spare = |&(id, is_broken): &(AliasId, bool)| {
        let is_over = bytes / MOST_BYTES > usage.peaks().held || count > MOST_UNUSED;
        (bytes, count) = (bytes - aliases[id].span.len(), count - 1);
        is_broken || is_over
    };
    aliases.unused().take_while(is_spare).map(|(id, _)| id).collect()
}

/// Free memory for a new alias.
pub(super) struct Gathered {
    runs: FreeRuns,
    /// The chunks' own addresses, in the alias's order.
    chunks: Vec<Span>,
    /// The bytes of the first that the block leaves out.
    pub offset: usize,
    /// What those chunks lack of the request.
    left: usize,
    /// The chunks that the alias could end in, each with its free bytes, fewest first.
    heads: Vec<(usize, Span)>,
}

impl Gathered {
    /// The longest free tail, and whole chunks. The large ones come first, since each costs a call.
    pub fn find(
        view: View<'_>,
        request: Request,
        Conditions { mode, flags, .. }: Conditions,
    ) -> Self {
        // The driver may have come to refuse other flags.
        let suits = |chunk: FreeChunk| view.chunks[chunk.id].has_flags(flags);
        let wanted = if mode == SearchMode::Overflow { MAX_BYTES } else { request.len };
        let runs = FreeRuns::find(view, request.pool, Some(request.stream), wanted);
        let tails = runs.0.iter().filter_map(|&run| tail(view, run)).filter(|it| suits(it.chunk));
        let tails = tails.filter(|it| request.align == BLOCK_ALIGN && it.len < request.len);
        let tail = tails.max_by_key(|it| (it.len, Reverse(it.chunk.span)));
        let is_apart = |it: &Edge| tail.is_none_or(|first| first.chunk.id != it.chunk.id);
        let heads = runs.0.iter().filter_map(|&run| head(view, run)).filter(is_apart);
        let heads = heads.filter(|it| suits(it.chunk)).map(|it| (it.len, it.chunk.span));
        let mut heads = Vec::from_iter(heads);
        heads.sort_unstable();

        let (mut by_size, mut whole, mut seen) = (runs.0.clone(), Vec::new(), 0);
        by_size.sort_by_key(|run| Reverse(run.span.len()));
        for chunk in by_size.iter().flat_map(|&run| chunks_in(view, run)).filter(|&it| suits(it)) {
            whole.push((mode == SearchMode::CacheFirst && is_idle(view, chunk), chunk.span));
            seen += chunk.span.len();
            if seen >= CHOICE * request.len && mode != SearchMode::CacheFirst {
                break;
            }
        }
        whole.sort_by_key(|&(is_last, chunk)| (is_last, Reverse(chunk.len())));

        let (mut left, mut chunks) = (request.len - tail.map_or(0, |it| it.len), Vec::new());
        for (index, &(is_last, chunk)) in whole.iter().enumerate() {
            if left <= heads.last().map_or(0, |&(len, _)| len) {
                break;
            }
            // The last is the smallest that will do, since the rest of it may be stranded.
            if whole.get(index + 1).is_some_and(|it| it.0 == is_last && it.1.len() >= left) {
                continue;
            }
            left = left.saturating_sub(chunk.len());
            chunks.push(chunk);
        }
        // Neighbours in their order make one piece. Only the last may be used in part.
        let in_full = chunks.len().saturating_sub(usize::from(left == 0));
        chunks[..in_full].sort_unstable();
        chunks.splice(..0, tail.map(|it| it.chunk.span));
        Self {
            runs,
            chunks,
            offset: tail.map_or(0, |it| it.chunk.span.len() - it.len),
            left,
            heads,
        }
    }

    /// What the tail and the whole chunks lack.
    pub fn left(&self) -> usize {
        self.left
    }

    /// Adds the host's free chunks, until no more is lacking than the device has `elsewhere`. `request` is for
    /// the pool on the host.
    pub fn add_from_host(
        &mut self,
        view: View<'_>,
        request: Request,
        elsewhere: usize,
        granule: usize,
    ) {
        let runs = FreeRuns::find(view, request.pool, Some(request.stream), MAX_BYTES);
        let mut whole =
            Vec::from_iter(runs.0.iter().flat_map(|&run| chunks_in(view, run)).map(|it| it.span));
        whole.sort_by_key(|chunk| Reverse(chunk.len()));
        let first = self.chunks.len();
        for (index, &chunk) in whole.iter().enumerate() {
            let lacking = self.left.saturating_sub(elsewhere).next_multiple_of(granule);
            // Only the alias's last chunk can be used in part, and the device's new ones come after these.
            let may_be_last =
                elsewhere == 0 && whole.get(index + 1).is_none_or(|it| it.len() < lacking);
            if lacking > 0 && (chunk.len() <= lacking || may_be_last) {
                self.left = self.left.saturating_sub(chunk.len());
                self.chunks.push(chunk);
            }
        }
        let in_full = self.chunks.len().saturating_sub(usize::from(self.left == 0)).max(first);
        self.chunks[first..in_full].sort_unstable();
        self.runs.add(runs);
        self.heads.clear();
    }

    /// The bytes that must come from new chunks.
    pub fn shortfall(&self) -> usize {
        self.left.saturating_sub(self.heads.last().map_or(0, |&(len, _)| len))
    }

    /// Adds the new chunks that will lie at the start of `hole`, and a head if one is needed. Gives all
    /// the chunks, and the block's pieces.
    pub fn finish(
        mut self,
        len: usize,
        new: Option<(Target, &[Span])>,
    ) -> Option<(Vec<Span>, Vec<Target>)> {
        let (hole, new) = new.unzip();
        self.chunks.extend(new.unwrap_or_default());
        let left =
            self.left.saturating_sub(new.unwrap_or_default().iter().map(|it| it.len()).sum());
        if left > 0 {
            self.chunks.push(self.heads.iter().find(|&&(len, _)| len >= left)?.1);
        }
        let piece = |span: Span| match hole.filter(|_| is_new(span, new)) {
            Some(hole) => Some(Target { span, missing: span.len(), ..hole }),
            None => self.runs.piece(span),
        };
        let pieces = pieces(self.chunks.iter().copied(), self.offset, len, piece)?;
        Some((self.chunks, pieces))
    }
}

fn is_new(span: Span, new: Option<&[Span]>) -> bool {
    let ends = new.and_then(|new| new.first().zip(new.last()));
    ends.is_some_and(|(low, high)| Span { end: high.end, ..*low }.contains(span))
}

fn fit(view: View<'_>, runs: &FreeRuns, id: AliasId, request: Request) -> Option<AliasFit> {
    let alias = &view.aliases[id];
    let (first, home) = (alias.slots[0], view.chunks[alias.slots[0].chunk].span);
    let free = home.end - runs.at(home.end - 1)?.span.start.max(home.start);
    let span = Span::at((first.span.end - free).align_up(request.align), request.len);
    if !(span.start < first.span.end && first.span.end <= span.end && span.end <= alias.span.end) {
        return None;
    }
    let piece = |it| runs.piece(it);
    let chunks = alias.slots.iter().map(|slot| view.chunks[slot.chunk].span);
    Some(AliasFit {
        id,
        span,
        pieces: pieces(chunks, span.start - alias.span.start, span.len(), piece)?,
    })
}

/// Where `len` bytes lie in the chunks, from `offset` in the first. `None` if `piece` refuses a part.
fn pieces(
    chunks: impl Iterator<Item = Span>,
    mut offset: usize,
    mut len: usize,
    piece: impl Fn(Span) -> Option<Target>,
) -> Option<Vec<Target>> {
    let mut pieces: Vec<Target> = Vec::new();
    for chunk in chunks {
        let part = len.min(chunk.len() - offset);
        let new = piece(Span::at(chunk.start + std::mem::take(&mut offset), part))?;
        match pieces.last_mut() {
            Some(last) if (last.near, last.span.end) == (new.near, new.span.start) => {
                (last.span.end, last.missing) = (new.span.end, last.missing + new.missing);
            }
            _ => pieces.push(new),
        }
        len -= part;
        if len == 0 {
            break;
        }
    }
    Some(pieces)
}
