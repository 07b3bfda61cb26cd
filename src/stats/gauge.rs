//! Quantities that go up and down.

/// A quantity that goes up and down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gauge {
    /// Its value now.
    pub current: usize,
    /// The most that it has been since the peaks were reset.
    pub peak: usize,
    /// The sum of its rises since the totals were reset, modulo 2⁶⁴.
    pub allocated: usize,
    /// The same for its falls.
    pub freed: usize,
}

impl Gauge {
    #[inline]
    pub(crate) fn add(&mut self, amount: usize) {
        self.current += amount;
        self.peak = self.peak.max(self.current);
        self.allocated = self.allocated.wrapping_add(amount);
    }

    #[inline]
    pub(crate) fn sub(&mut self, amount: usize) {
        self.current -= amount;
        self.freed = self.freed.wrapping_add(amount);
    }

    pub(crate) fn change(&mut self, by: isize) {
        if by < 0 { self.sub(by.unsigned_abs()) } else { self.add(by as usize) }
    }

    pub(crate) fn reset_peak(&mut self) {
        self.peak = self.current;
    }

    pub(crate) fn reset_totals(&mut self) {
        (self.allocated, self.freed) = (0, 0);
    }

    pub(super) fn flat(self, name: &str) -> [(String, u64); 4] {
        self.figures().map(|(figure, value)| (format!("{name}.{figure}"), value))
    }

    pub(super) fn figures(self) -> [(&'static str, u64); 4] {
        let Self { current, peak, allocated, freed } = self;
        [("current", current), ("peak", peak), ("allocated", allocated), ("freed", freed)]
            .map(|(figure, value)| (figure, value as u64))
    }
}

/// Which of a pair of pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SizeClass {
    Small,
    Large,
}

/// A quantity in all, and split by whether its memory is for small requests or large ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SplitGauge {
    /// In both.
    pub all: Gauge,
    /// In the pools for requests up to 1 MiB, where a few larger blocks lie too.
    pub small_pool: Gauge,
    /// In the pools for larger ones.
    pub large_pool: Gauge,
}

impl SplitGauge {
    #[inline]
    pub(crate) fn add(&mut self, class: SizeClass, amount: usize) {
        self.all.add(amount);
        self.of(class).add(amount);
    }

    #[inline]
    pub(crate) fn sub(&mut self, class: SizeClass, amount: usize) {
        self.all.sub(amount);
        self.of(class).sub(amount);
    }

    #[inline]
    pub(crate) fn change(&mut self, class: SizeClass, by: isize) {
        if by < 0 { self.sub(class, by.unsigned_abs()) } else { self.add(class, by as usize) }
    }

    /// The whole stays as it is.
    pub(crate) fn transfer(&mut self, from: SizeClass, to: SizeClass, amount: usize) {
        if from != to {
            self.of(from).sub(amount);
            self.of(to).add(amount);
        }
    }

    pub(super) fn each_mut(&mut self) -> [(&'static str, &mut Gauge); 3] {
        let Self { all, small_pool, large_pool } = self;
        [("all", all), ("small_pool", small_pool), ("large_pool", large_pool)]
    }

    #[inline]
    fn of(&mut self, class: SizeClass) -> &mut Gauge {
        match class {
            SizeClass::Small => &mut self.small_pool,
            SizeClass::Large => &mut self.large_pool,
        }
    }
}
