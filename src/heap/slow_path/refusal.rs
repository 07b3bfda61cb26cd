//! The error for a request that has failed, with the one change that would have helped.

use super::executor::Executor;
use super::{headroom, trim};
use crate::backing::obstacle_to_host_chunks;
use crate::error::{Account, Advice, Error, LimitedPool, OutOfMemory, Use};
use crate::heap::{inspect, pool_life, replacement, shortage};
use crate::placement;
use crate::snapshot::Action;
use crate::types::{PoolId, Request, StreamId};
use crate::units::{BLOCK_ALIGN, MAX_BYTES, MIB};

impl Executor<'_> {
    /// It goes into the history too. What is idle goes back to the driver, since a program that catches the
    /// error may go on with other libraries.
    pub fn out_of_memory(&mut self, request: Request) -> Error {
        self.refusal(request.whole_bytes(), Some(request), request.pool.id())
    }

    /// The same for a waking, which has no `request`.
    pub(super) fn refusal(
        &mut self,
        bytes: usize,
        request: Option<Request>,
        pool: PoolId,
    ) -> Error {
        let (stream, align) =
            (request.map(|it| it.stream), request.map_or(BLOCK_ALIGN, |it| it.align));
        pool_life::end_emptied(&mut self.memory);
        let is_own_limit = self.pools().allowance(pool) < bytes;
        if !self.was_short && !is_own_limit {
            let _ = self.collect_all(None).and_then(|()| trim::release_idle(self, None, 0));
        }
        let _ = self.flush();
        let device_free = self.unlocked(|backing| backing.device.free_bytes().ok());
        self.on_device = device_free.map(|free| self.held() + free);
        headroom::note_debt(self);
        let host_room = self.unlocked(|it| match obstacle_to_host_chunks(&it.device, it.kind) {
            Ok(None) => it.device.host_bytes_available(),
            _ => 0,
        });
        let handle = stream.map_or(0, |it| self.streams.table.handle(it));
        self.recorder().history.note_failure(Action::OutOfMemory { device_free }, bytes, handle);
        Refused { executor: self, bytes, align, stream, pool, device_free, host_room }
            .figures()
            .into()
    }
}

struct Refused<'a> {
    executor: &'a Executor<'a>,
    bytes: usize,
    align: usize,
    stream: Option<StreamId>,
    pool: PoolId,
    device_free: Option<usize>,
    /// What the host could give, whatever the cap. It is 0 if the driver maps none.
    host_room: usize,
}

impl Refused<'_> {
    fn figures(&self) -> OutOfMemory {
        let &Self { executor, bytes, stream, pool, device_free, .. } = self;
        let (stats, view) = (inspect::stats(executor), executor.memory.view());
        let others = executor.streams.table.ids().filter(|&other| Some(other) != stream);
        let (free, pools) = (view.blocks.free(), view.pools);
        let cached = |other| {
            let usable = free.pools_with_cache(other).filter(|it| pools.can_release(it.part()));
            usable.map(move |pool| free.cached(pool, other).bytes())
        };
        let pending = others.flat_map(cached).sum::<usize>() + stats.pending_bytes.current;
        let (live, held) = (stats.allocated_bytes.all.current, stats.reserved_bytes.all.current);
        let kept_free = stats.breakdown.kept_free;
        let limited = pools.get(pool).filter(|_| stream.is_some()).and_then(|pool| {
            let (name, limit) = (pool.options.name.clone(), pool.options.limit?);
            Some(Box::new(LimitedPool { name, held: pool.held(), limit }))
        });
        let account = Box::new(Account {
            parts: self.parts(),
            overflow: [executor.backing().ledger.on_host(), view.policy.overflow()],
            granules: self.granules_past_limit(),
            groups: Vec::new(),
            snapshot: None,
            advice: self.advice(),
        });
        OutOfMemory {
            device: executor.device.ordinal,
            requested: bytes,
            rounded: self.rounded(),
            live,
            cached: held - live - pending - kept_free,
            pending,
            kept_free,
            held,
            limit: view.policy.limit(),
            device_free,
            pool: limited,
            account,
        }
    }

    fn parts(&self) -> Vec<(Use, usize)> {
        let (mut uses, held) = (shortage::uses(self.executor), self.executor.held());
        uses.insert(Use::NotTakenBack, held.saturating_sub(uses.values().sum()));
        let rest = self.executor.device.total_bytes.saturating_sub(held);
        match self.device_free.map(|free| free.min(rest)) {
            Some(free) => uses.extend([(Use::Outside, rest - free), (Use::Free, free)]),
            None => uses.extend([(Use::OutsideOrFree, rest)]),
        }
        shortage::shortened(uses)
    }

    /// A waking asks for whole chunks.
    fn rounded(&self) -> usize {
        let rounded =
            self.stream.map(|_| self.executor.memory.policy.rounded(self.bytes.min(MAX_BYTES)));
        rounded.unwrap_or(0).max(self.bytes)
    }

    /// The new memory that is sure to be enough for a block of `len` bytes. A segment may start unaligned.
    fn needed_for(&self, len: usize) -> usize {
        let (len, granule) = (len.min(MAX_BYTES), self.executor.memory.policy.granule());
        granule.map_or(len.next_multiple_of(BLOCK_ALIGN) + BLOCK_ALIGN + self.align, |it| {
            len.next_multiple_of(it)
        })
    }

    /// How much more the allocator's limit, the device and the pool's limit allow.
    fn rooms(&self) -> [usize; 3] {
        let (executor, limit) = (self.executor, self.executor.memory.policy.limit());
        [
            limit.map_or(usize::MAX, |limit| limit.saturating_sub(executor.held())),
            self.device_free.unwrap_or(0).saturating_sub(executor.memory.policy.left_to_driver()),
            executor.pools().allowance(self.pool),
        ]
    }

    fn granules_past_limit(&self) -> Option<[usize; 2]> {
        let ([by_limit, _, by_pool], needed) = (self.rooms(), self.needed_for(self.rounded()));
        let granule = self.executor.memory.policy.granule()?;
        (self.bytes..needed).contains(&by_limit.min(by_pool)).then_some([granule, needed])
    }

    /// Each change is checked against all that is short, with no hope of memory that is partly used.
    fn advice(&self) -> Advice {
        let (executor, [by_limit, by_device, by_pool]) = (self.executor, self.rooms());
        let (policy, pools) = (&executor.memory.policy, executor.pools());
        let (needed, held) = (self.needed_for(self.rounded()), executor.held());
        let unit = policy.granule().unwrap_or(BLOCK_ALIGN);
        let room = by_limit.min(by_device) / unit * unit;
        // What is given back may first have to make up for a limit that was lowered.
        let lacking = needed.saturating_sub(room) + held.saturating_sub(policy.capacity());

        if self.rounded() > self.bytes && self.needed_for(self.bytes) <= room.min(by_pool) {
            return Advice::RoundNothing;
        }
        if let Some(pool) = pools.get(self.pool).filter(|_| needed > by_pool && needed <= room) {
            return Advice::RaisePoolLimit(pool.options.name.clone(), pool.held() + needed);
        }
        if needed <= by_pool && needed > room {
            if needed <= by_device {
                return Advice::RaiseLimit(
                    policy.settings().raising_limit(held + needed, executor.device.total_bytes),
                );
            }
            if let Some(advice) = self.way_to_free(lacking, room) {
                return advice;
            }
            let (on_host, lacking) = (executor.backing().ledger.on_host(), needed - room);
            if lacking <= self.host_room
                && !pools.is_isolated(self.pool)
                && on_host + lacking > policy.overflow()
            {
                // A waking's chunks are not cut to size.
                let spare = self.stream.map_or(policy.largest_chunk(), |_| 0);
                return Advice::Overflow(on_host + lacking + spare);
            }
        }
        let most = room.min(by_pool / unit * unit).saturating_sub(self.needed_for(0));
        let fitting = (MIB..self.bytes).contains(&most).then(|| most / MIB * MIB);
        let fitting =
            fitting.map(|it| if policy.rounded(it) <= most { it } else { 1 << it.ilog2() });
        match fitting.filter(|_| self.stream.is_some()) {
            Some(bytes) => Advice::AskForAtMost(bytes),
            None => Advice::UseLess(needed.saturating_sub(room.min(by_pool)).max(unit)),
        }
    }

    /// A rebalance needs somewhere to copy to.
    fn way_to_free(&self, lacking: usize, room: usize) -> Option<Advice> {
        let (executor, memory) = (self.executor, &self.executor.memory);
        if let Some(pool) = placement::kept_pool_with(memory.view(), lacking) {
            return Some(Advice::TrimPool(memory.pools[pool].options.name.clone()));
        }
        let chunks =
            replacement::replaceable(executor, |it| executor.backing().observers.is_watching(it));
        // What has overflowed would come back and take the room, and past a limit nothing is copied.
        let can_gain =
            !memory.chunks.has_any_on_host() && executor.held() <= memory.policy.capacity();
        let stranded = chunks.iter().map(|it| it.span.len() - it.used_bytes()).sum::<usize>();
        let largest = chunks
            .iter()
            .filter(|it| it.used_bytes() < it.span.len())
            .map(|it| it.used_bytes())
            .max();
        let can_copy = largest.is_some_and(|bytes| bytes <= room.max(self.host_room));
        (can_copy && can_gain && stranded >= lacking).then_some(Advice::Rebalance)
    }
}
