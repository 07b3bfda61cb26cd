//! The backend that was chosen, with its granule.

use crate::backend::{Backend, FallbackReason};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Vmm {
        granule: usize,
    },
    /// The granule is only for observers, and the driver may have none.
    Fallback {
        reason: FallbackReason,
        granule: Option<usize>,
    },
}

impl Kind {
    pub fn backend(self) -> Backend {
        match self {
            Self::Vmm { .. } => Backend::Vmm,
            Self::Fallback { .. } => Backend::Fallback,
        }
    }

    pub fn granule(self) -> Option<usize> {
        match self {
            Self::Vmm { granule } => Some(granule),
            Self::Fallback { granule, .. } => granule,
        }
    }

    /// Gives the granule. `feature` is what the fallback can't do.
    pub fn require_vmm(self, feature: &str) -> Result<usize> {
        match self {
            Self::Vmm { granule } => Ok(granule),
            Self::Fallback { reason, .. } => Err(Error::Unsupported(format!(
                "{feature} needs virtual memory management, and the allocator is on its fallback: {reason}"
            ))),
        }
    }
}
