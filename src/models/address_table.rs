//! The address table against a map.

use std::collections::BTreeMap;

use super::choices::Choices;
use crate::interval_map::IntervalId;
use crate::tables::AddressTable;
use crate::units::Address;

/// Each step takes an address out, or else puts it in.
pub(super) fn run(choices: &mut Choices<'_>) {
    let (mut table, mut model) = (AddressTable::default(), BTreeMap::new());
    let stride = 512 * (1 + choices.below(256) as u64).pow(3);
    while let Some(at) = choices.operation(64) {
        let address = Address((at as u64 + 1).pow(3) * stride);
        let known = model.remove(&address);
        assert_eq!(table.find(address), known.map(|(id, _)| id));
        assert_eq!(table.remove(address), known);
        if known.is_none() {
            let is_spare = |id: &IntervalId| model.values().all(|(its, _)| its != id);
            let id = (0..64).map(IntervalId).find(is_spare).unwrap();
            table.insert(address, id);
            [at, 0].into_iter().for_each(|device| table.add_peer(id, device));
            model.insert(address, (id, 1 << at | 1));
        }
    }
}
