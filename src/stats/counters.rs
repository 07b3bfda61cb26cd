//! The gauges that every allocation and free changes, in a form that is cheap to change.

use super::{Gauge, SizeClass, SplitGauge, Stats};

/// A quantity as its peak and the room under that, so that one sum moves it and tests for a new peak.
#[derive(Clone, Copy, Default)]
struct Level {
    room: isize,
    peak: usize,
}

impl Level {
    #[inline(always)]
    fn rise(&mut self, by: isize) {
        self.room -= by;
        if self.room < 0 {
            self.raise_peak();
        }
    }

    #[cold]
    fn raise_peak(&mut self) {
        self.peak += std::mem::take(&mut self.room).unsigned_abs();
    }

    #[inline]
    fn current(self) -> usize {
        self.peak - self.room as usize
    }
}

#[derive(Clone, Copy, Default)]
struct Part {
    level: Level,
    risen: usize,
    /// The level when `risen` was 0. The falls follow from the three.
    base: usize,
}

/// What [`SplitGauge`] are made from.
#[derive(Clone, Copy, Default)]
pub(crate) struct Meter {
    all: Level,
    by_class: [Part; 2],
}

impl Meter {
    #[inline(always)]
    pub fn add(&mut self, class: SizeClass, amount: usize) {
        self.change(class, amount as isize, amount);
    }

    #[inline(always)]
    pub fn sub(&mut self, class: SizeClass, amount: usize) {
        self.all.room += amount as isize;
        self.by_class[class as usize].level.room += amount as isize;
    }

    #[inline(always)]
    pub fn add_signed(&mut self, class: SizeClass, by: isize) {
        self.change(class, by, by.max(0) as usize);
    }

    fn risen(&self) -> usize {
        self.by_class[0].risen.wrapping_add(self.by_class[1].risen)
    }

    #[inline(always)]
    fn change(&mut self, class: SizeClass, by: isize, rise: usize) {
        let part = &mut self.by_class[class as usize];
        part.risen = part.risen.wrapping_add(rise);
        part.level.rise(by);
        self.all.rise(by);
    }

    fn gauges(&self) -> SplitGauge {
        let gauge = |Part { level, risen, base }| {
            let freed = base.wrapping_add(risen).wrapping_sub(level.current());
            Gauge { current: level.current(), peak: level.peak, allocated: risen, freed }
        };
        let [small, large] = self.by_class;
        let all = Part { level: self.all, risen: self.risen(), base: small.base + large.base };
        SplitGauge { all: gauge(all), small_pool: gauge(small), large_pool: gauge(large) }
    }
}

/// The [`Stats`] of the same names.
#[derive(Default)]
pub(crate) struct Counters {
    pub allocation: Meter,
    pub allocated_bytes: Meter,
    pub active: Meter,
    pub active_bytes: Meter,
    pub requested_bytes: Meter,
    pub inactive_split: Meter,
    pub inactive_split_bytes: Meter,
}

impl Counters {
    /// Completes `others`.
    pub fn with(&self, others: &Stats) -> Stats {
        Stats {
            allocation: self.allocation.gauges(),
            allocated_bytes: self.allocated_bytes.gauges(),
            active: self.active.gauges(),
            active_bytes: self.active_bytes.gauges(),
            requested_bytes: self.requested_bytes.gauges(),
            inactive_split: self.inactive_split.gauges(),
            inactive_split_bytes: self.inactive_split_bytes.gauges(),
            ..*others
        }
    }

    pub fn reset_peaks(&mut self) {
        for Meter { all, by_class: [small, large] } in self.meters() {
            for level in [all, &mut small.level, &mut large.level] {
                *level = Level { room: 0, peak: level.current() };
            }
        }
    }

    pub fn reset_totals(&mut self) {
        for part in self.meters().into_iter().flat_map(|meter| &mut meter.by_class) {
            (part.risen, part.base) = (0, part.level.current());
        }
    }

    fn meters(&mut self) -> [&mut Meter; 7] {
        [
            &mut self.allocation,
            &mut self.allocated_bytes,
            &mut self.active,
            &mut self.active_bytes,
            &mut self.requested_bytes,
            &mut self.inactive_split,
            &mut self.inactive_split_bytes,
        ]
    }
}
