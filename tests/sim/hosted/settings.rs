//! What a host asks of all its allocators.

use std::sync::Mutex;

use cuvmm::host::{Extent, Scope};
use cuvmm::{Action, Allocator};

use super::{HostRig, NULL};
use crate::rig::*;

#[test]
fn settings_reach_the_devices_that_are_open_and_those_that_come_later() {
    let rig = HostRig::new(Allocator::builder());
    rig.devices.configure("limit:2GiB,history:5", true).unwrap();
    rig.devices.configure("limit:1GiB", false).unwrap();
    assert!(rig.devices.configure("limit:3GiB,no_such_key:1", false).is_err());
    for settings in [rig.settings(), rig.far().settings()] {
        assert!(settings.contains("limit:1GiB") && settings.contains("history:5"), "{settings}");
    }
}

#[test]
fn a_host_can_give_things_up_before_a_request_fails() {
    let rig = HostRig::new(Allocator::builder().limit(GIB));
    let (owner, spare) =
        (Allocator::clone(&rig), rig.allocate(GIB, &rig.default_stream()).unwrap());
    let spare = Mutex::new(Some((owner, spare)));
    let give_up = move || spare.lock().unwrap().take().is_some_and(|it| it.0.free(it.1).is_ok());
    rig.host().on_shortage(give_up);
    rig.allocate_on(GIB, NULL).unwrap();
    assert_eq!(rig.stats().num_ooms, 0);
    assert!(rig.allocate_on(1, NULL).is_err());
}

#[test]
fn what_a_trim_unmaps_has_its_label() {
    let rig = HostRig::new(Allocator::builder().history(100));
    assert!(rig.free_at(rig.allocate_on(GIB, NULL).unwrap()));
    let _label = Scope::of_label("tidying".into(), Extent::Thread);
    rig.host().trim_to(0).unwrap();
    let last = rig.snapshot().history.pop().unwrap();
    assert_eq!((last.action, last.frames()[0].name.as_str()), (Action::Unmap, "tidying"));
}
