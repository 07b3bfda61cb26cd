//! Simulated pinned memory, and copies.

use super::queues::{QueueId, Work};
use super::{Answer, Refusal, State, require};
use crate::driver::{Direction, RawHost};
use crate::error::code::INVALID_VALUE;
use crate::stats::Gauge;
use crate::units::{Address, Span};

/// A host address is a place in the space of contents.
#[derive(Default)]
pub(super) struct Host {
    allocations: Vec<Span>,
    pub pinned: Gauge,
    pub copied_bytes: usize,
}

impl State {
    pub(super) fn allocate_host(&mut self, len: usize) -> Answer<RawHost> {
        self.captures.require_relaxed()?;
        require(len > 0, INVALID_VALUE, "size 0")?;
        let span = self.memory.take_physical(len)?;
        self.host.allocations.push(span);
        self.host.pinned.add(len);
        Ok(RawHost(span.start.0 as usize))
    }

    pub(super) fn free_host(&mut self, RawHost(base): RawHost) -> Answer {
        self.captures.require_relaxed()?;
        let at = self.host.allocations.iter().position(|span| span.start.0 == base as u64);
        let at = at.ok_or_else(|| Refusal::rule(INVALID_VALUE, "not an allocation's start"))?;
        let span = self.host.allocations.swap_remove(at);
        self.host.pinned.sub(span.len());
        self.memory.contents.erase(span);
        Ok(())
    }

    pub(super) fn copy(
        &mut self,
        way: Direction,
        span: Span,
        host: RawHost,
        id: QueueId,
    ) -> Answer {
        let mut at = Address(host.0 as u64);
        let is_pinned =
            self.host.allocations.iter().any(|it| it.contains(Span::at(at, span.len())));
        require(is_pinned, INVALID_VALUE, "the host's bytes are not in one allocation")?;
        let physical = self.memory.resolve(span, id.device());
        let physical = physical.map_err(|problem| Refusal::rule(INVALID_VALUE, problem))?;
        for &piece in physical.iter().rev() {
            match way {
                Direction::ToHost => self.memory.contents.copy(piece, at),
                Direction::ToDevice => {
                    self.memory.contents.copy(Span::at(at, piece.len()), piece.start);
                }
            }
            at = at + piece.len();
        }
        self.host.copied_bytes += span.len();
        let work = Work::new(span, physical, way == Direction::ToDevice);
        require(!self.queues.push(id, work), INVALID_VALUE, "another stream still uses that memory")
    }

    /// It goes by way of a place of its own, since the pieces on the two sides differ.
    pub(super) fn copy_within(&mut self, from: Span, to: Address, id: QueueId) -> Answer {
        let between = self.memory.take_physical(from.len())?;
        let host = RawHost(between.start.0 as usize);
        self.host.allocations.push(between);
        let outcome = self
            .copy(Direction::ToHost, from, host, id)
            .and_then(|()| self.copy(Direction::ToDevice, Span::at(to, from.len()), host, id));
        self.host.allocations.pop();
        self.memory.contents.erase(between);
        outcome
    }
}
