//! Signs of life on standard error, for work that turns out to be long.

use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(1);

/// Silent for the first second, and then at most a line a second.
pub(super) struct Progress {
    last: Instant,
}

impl Progress {
    pub fn start() -> Self {
        Self { last: Instant::now() }
    }

    pub fn update(&mut self, state: impl FnOnce() -> String) {
        if self.last.elapsed() >= INTERVAL {
            super::tell(&state());
            self.last = Instant::now();
        }
    }
}
