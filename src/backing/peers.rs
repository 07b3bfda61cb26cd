//! Letting other devices use the memory.

use super::{Backing, Kind};
use crate::error::{Error, Result};

impl Backing {
    /// Covers what is mapped now and all that will be. After a failure it can be tried again.
    pub fn allow_peer(&mut self, ordinal: usize) -> Result<()> {
        if ordinal == self.device.ordinal || self.peers.iter().any(|it| it.ordinal == ordinal) {
            return Ok(());
        }
        let peer = self.device.open_other(ordinal)?;
        if !peer.can_reach(&self.device)? {
            return Err(Error::UnreachablePeer { device: self.device.ordinal, peer: ordinal });
        }
        match self.kind {
            Kind::Vmm { .. } => self.timed(|this, driver| {
                let own = this.units.values().map(|unit| &unit.span);
                let mut all = own.chain(this.imports.values().flatten());
                all.try_for_each(|&span| driver.set_access(span, ordinal))
            }),
            Kind::Fallback { .. } => peer.reach_segments_of(&self.device),
        }?;
        self.peers.push(peer);
        Ok(())
    }

    /// The devices that a new mapping is opened to.
    pub(super) fn users(&self) -> Vec<usize> {
        [&self.device].into_iter().chain(&self.peers).map(|device| device.ordinal).collect()
    }
}
