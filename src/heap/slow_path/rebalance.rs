//! Changing what is behind live addresses, while no work runs.

use std::sync::Arc;

use super::executor::Executor;
use super::retry::unless_short;
use super::{overflow, trim};
use crate::backing::obstacle_to_host_chunks;
use crate::driver::{ChunkFlags, CopyStream, Outcome};
use crate::error::{Error, Result};
use crate::heap::replacement::{self, Replacement};
use crate::heap::{alias_life, waits};
use crate::placement::{SearchMode, UsedChunk, UsedPart};
use crate::units::Span;

/// It first waits for the whole device, so no capture may begin meanwhile.
pub(crate) fn rebalance(executor: &mut Executor<'_>) -> Result<()> {
    if executor.sees_a_capture()? {
        return Err(Error::rebalance_in_capture());
    }
    match (Run { executor, copies: None }.all()) {
        Err(error) if executor.backing().has_queued_mappings() => Err(Error::Unmapped(error)),
        outcome => Ok(outcome?),
    }
}

struct Run<'a, 'e> {
    executor: &'a mut Executor<'e>,
    /// Made at the first copy, since most runs have none.
    copies: Option<Arc<CopyStream>>,
}

impl Run<'_, '_> {
    fn all(mut self) -> Outcome {
        // The wait then ends the old mappings of the chunks that have moved.
        waits::all_fences(self.executor, None)?;
        self.executor.unlocked(|it| it.device.call(|driver| driver.wait_for_context()))?;
        self.executor.collect_all(None)?;
        self.executor.flush()?;

        // Those that need the least room come first, and make room for the others.
        let mut on_device = self.chunks(false);
        on_device.sort_by_key(UsedChunk::used_bytes);
        on_device.iter().try_for_each(|chunk| self.leave_device(chunk))?;
        self.chunks(true).iter().try_for_each(|chunk| self.leave_host(chunk, true))?;
        if self.executor.backing().ledger.on_host() > self.executor.memory.policy.overflow() {
            overflow::warn_once(self.executor);
        }
        alias_life::retire_spare(self.executor);
        self.executor.flush()
    }

    fn chunks(&self, on_host: bool) -> Vec<UsedChunk> {
        let executor = &*self.executor;
        let mut all =
            replacement::replaceable(executor, |it| executor.backing().observers.is_watching(it));
        all.retain(|chunk| executor.memory.chunks[chunk.id].is_on_host() == on_host);
        all
    }

    /// Gives up a device chunk's unused granules, and sends its cold ones to the host.
    fn leave_device(&mut self, chunk: &UsedChunk) -> Outcome {
        let cold = chunk.cold_bytes();
        let sends_cold = cold > 0 && overflow::make_room_on_host(self.executor, cold)?;
        let staying = chunk.used_bytes() - if sends_cold { cold } else { 0 };
        if staying == chunk.span.len() {
            return Ok(());
        }
        if self.make_room_on_device(staying, false)?
            && self.replace(chunk, |part| sends_cold && part.is_cold)?
        {
            return Ok(());
        }

        // With no room for a copy on the device, it goes by way of the host.
        let ceiling = self.executor.ceiling(SearchMode::Usual)?;
        let can_return = self.executor.held() + staying <= ceiling + chunk.span.len();
        let backing = self.executor.backing();
        if can_return
            && obstacle_to_host_chunks(&backing.device, backing.kind)?.is_none()
            && self.replace(chunk, |_| true)?
        {
            for mut new in self.chunks(true).into_iter().filter(|it| chunk.span.contains(it.span)) {
                new.parts.iter_mut().for_each(|part| part.is_cold &= sends_cold);
                new.flags = chunk.flags;
                self.leave_host(&new, false)?;
            }
        }
        Ok(())
    }

    /// Brings back what is not cold, if the device has room, and gives up the unused granules. Neither
    /// leaves more on the host, so the cap is not asked.
    fn leave_host(&mut self, chunk: &UsedChunk, leaves_room: bool) -> Outcome {
        let coming = chunk.used_bytes() - chunk.cold_bytes();
        let has_come = coming > 0
            && self.make_room_on_device(coming, leaves_room)?
            && self.replace(chunk, |part| part.is_cold)?;
        if !has_come && chunk.used_bytes() < chunk.span.len() {
            self.replace(chunk, |_| true)?;
        }
        Ok(())
    }

    /// Releases idle chunks if need be, and says whether that many more bytes may be held.
    fn make_room_on_device(&mut self, bytes: usize, leaves_room: bool) -> Outcome<bool> {
        let executor = &mut *self.executor;
        executor.leaves_room = leaves_room && executor.memory.policy.overflow() > 0;
        let ceiling = executor.ceiling(SearchMode::Usual)?;
        if bytes > 0 && executor.held() + bytes > ceiling {
            trim::release_idle(executor, None, ceiling.saturating_sub(bytes))?;
        }
        Ok(bytes == 0 || executor.held() + bytes <= ceiling)
    }

    /// Says whether it has: memory may be short, or another thread in the way.
    fn replace(&mut self, chunk: &UsedChunk, to_host: impl Fn(&UsedPart) -> bool) -> Outcome<bool> {
        let own = chunk.flags.unwrap_or(self.executor.pools().flags(chunk.pool.id()));
        let flags = |part: &UsedPart| if to_host(part) { ChunkFlags::HOST } else { own };
        let joins = |low: &UsedPart, high: &UsedPart| {
            low.span.end == high.span.start && flags(low) == flags(high)
        };
        let join = |run: &[UsedPart]| {
            (Span { end: run[run.len() - 1].span.end, ..run[0].span }, flags(&run[0]))
        };
        let (parts, copies) =
            (Vec::from_iter(chunk.parts.chunk_by(joins).map(join)), self.copies()?);

        let executor = &mut *self.executor;
        let Some(claim) = Replacement::claim(executor, chunk) else { return Ok(false) };
        let copied = executor.unlocked(|backing| {
            let new = backing.duplicate(&parts, chunk.pool.class(), &copies)?;
            backing.take_away(&claim.old, new).map(Some)
        });
        let new = match unless_short(copied) {
            Ok(Some(new)) => new,
            refused => {
                claim.undo(executor);
                return refused.and_then(|_| executor.flush()).map(|()| false);
            }
        };
        let (unused, places, is_replaced) = claim.commit_unless_exported(executor, new);
        executor.unlocked(|backing| backing.put_in_place(&places, &unused)).map(|()| is_replaced)
    }

    fn copies(&mut self) -> Outcome<Arc<CopyStream>> {
        let copies = match self.copies.take() {
            Some(copies) => copies,
            None => self.executor.unlocked(|backing| CopyStream::new(&backing.device))?,
        };
        Ok(self.copies.insert(copies).clone())
    }
}
