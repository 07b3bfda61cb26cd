//! Growing on the fallback: a new segment, or an idle one of the general pools.

use super::grow::Effort;
use super::labels::PoolId;
use super::site::Site;
use super::{Grant, Pools, Request, policy};
use crate::driver::Outcome;
use crate::units::BLOCK_ALIGN;

impl Pools {
    pub(super) fn grow_by_segment(
        &mut self,
        request: Request,
        effort: Effort,
    ) -> Outcome<Option<Grant>> {
        if let Some(site) = self.idle_segment_for(request) {
            let len = self.blocks.map().span(site.near).len();
            self.transfer(site.near, request.pools);
            self.pool_stats_mut(request.pools.number()).reserved_bytes.add(len);
            return Ok(Some(self.occupy_segment(site, request)));
        }
        // The second try is for a segment whose start is not aligned.
        for padding in [0, BLOCK_ALIGN] {
            self.backing.flush()?;
            let least = (request.padded_len() + padding).max(2 * BLOCK_ALIGN);
            let room = self.ceiling(effort)?.saturating_sub(self.physical());
            let room = room.min(self.private.allowance(request.pools));
            let usual = (effort == Effort::Usual).then(|| policy::segment_len(least));
            let len = usual.filter(|&len| len <= room).unwrap_or(least);
            if len > room {
                break;
            }
            let span = self.backing.add_segment(len, self.tenant(request.pool()))?;
            self.count_held(request.pool(), span.len() as isize);
            let state = self.spare_state(request);
            let id = self.blocks.add_chain(span, request.pool(), state, None);
            if let Some(site) = Site::within(&self.blocks, id, request) {
                return Ok(Some(self.occupy_segment(site, request)));
            }
            self.blocks.remove_chain(id);
            self.release(request.pool(), span);
        }
        Ok(None)
    }

    /// A site in a wholly idle segment that a private pool can take over. It keeps all of it, so
    /// the segment must not be far too large.
    fn idle_segment_for(&self, request: Request) -> Option<Site> {
        if !request.pool().is_private() {
            return None;
        }
        let most = 2 * policy::segment_len(request.padded_len());
        let most = most.min(self.private.allowance(request.pools));
        let idle =
            self.blocks.idle(request.pool().counterpart(PoolId::GENERAL)).at_least(request.len());
        let idle = idle.take_while(|entry| entry.len <= most);
        let segments = idle.filter(|entry| self.blocks.map().is_whole_chain(entry.id));
        segments.filter_map(|entry| Site::within(&self.blocks, entry.id, request)).next()
    }

    /// Like [`Self::occupy`], in a segment that is new to the request's pool.
    fn occupy_segment(&mut self, mut site: Site, request: Request) -> Grant {
        let segment = self.blocks.map().span(site.near);
        if self.is_oversize(site.near) {
            site.span.end = segment.end;
        }
        self.occupy(site, request)
    }
}
