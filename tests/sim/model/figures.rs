//! One number for each of the statistics' gauges.

use std::ops::{Index, IndexMut};

use cuvmm::{Gauge, SplitGauge, Stats};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Allocation,
    AllocatedBytes,
    Active,
    ActiveBytes,
    RequestedBytes,
    InactiveSplit,
    InactiveSplitBytes,
    Segment,
    ReservedBytes,
    PendingBytes,
    KeptBytes,
    SleepingBytes,
    WorkspaceBytes,
    OverflowBytes,
    AddressBytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    All,
    Small,
    Large,
}

pub type Name = (Kind, Part);

#[derive(Clone, Copy, Default)]
pub struct Figures([[usize; 3]; Kind::AddressBytes as usize + 1]);

impl Figures {
    pub fn add(&mut self, kind: Kind, is_small: bool, amount: usize) {
        self[(kind, Part::All)] += amount;
        self[(kind, if is_small { Part::Small } else { Part::Large })] += amount;
    }
}

impl Index<Name> for Figures {
    type Output = usize;

    fn index(&self, (kind, part): Name) -> &usize {
        &self.0[kind as usize][part as usize]
    }
}

impl IndexMut<Name> for Figures {
    fn index_mut(&mut self, (kind, part): Name) -> &mut usize {
        &mut self.0[kind as usize][part as usize]
    }
}

pub fn gauges(stats: &Stats) -> impl Iterator<Item = (Name, Gauge)> + use<> {
    let split = [
        (Kind::Allocation, stats.allocation),
        (Kind::AllocatedBytes, stats.allocated_bytes),
        (Kind::Active, stats.active),
        (Kind::ActiveBytes, stats.active_bytes),
        (Kind::RequestedBytes, stats.requested_bytes),
        (Kind::InactiveSplit, stats.inactive_split),
        (Kind::InactiveSplitBytes, stats.inactive_split_bytes),
        (Kind::Segment, stats.segment),
        (Kind::ReservedBytes, stats.reserved_bytes),
    ];
    let whole = [
        (Kind::PendingBytes, stats.pending_bytes),
        (Kind::KeptBytes, stats.kept_bytes),
        (Kind::SleepingBytes, stats.sleeping_bytes),
        (Kind::WorkspaceBytes, stats.workspace_bytes),
        (Kind::OverflowBytes, stats.overflow_bytes),
        (Kind::AddressBytes, stats.address_bytes),
    ];
    let parts = |(kind, it): (Kind, SplitGauge)| {
        [(Part::All, it.all), (Part::Small, it.small_pool), (Part::Large, it.large_pool)]
            .map(|(part, gauge)| ((kind, part), gauge))
    };
    split.into_iter().flat_map(parts).chain(whole.map(|(kind, gauge)| ((kind, Part::All), gauge)))
}

#[test]
fn no_gauge_is_left_out() {
    let stats = Stats::default();
    assert_eq!(
        gauges(&stats).count(),
        stats.flat().keys().filter(|it| it.ends_with(".peak")).count()
    );
}
