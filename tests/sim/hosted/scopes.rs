//! The pool and the label that a thread or a task has chosen.

use std::cell::RefCell;
use std::sync::Arc;

use cuvmm::host::{Extent, Scope};
use cuvmm::{Allocator, Backend};

use super::{HostRig, NULL};
use crate::rig::*;

thread_local!(pub static RUNNING_TASK: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });

pub const TASKS: Extent = Extent::Tasks(|| RUNNING_TASK.with_borrow(Vec::clone));

#[test]
fn the_latest_label_of_the_thread_or_the_running_task_counts() {
    let rig = HostRig::new(Allocator::builder().history(100));
    let label_in = |task: &[&Scope]| {
        RUNNING_TASK.set(task.iter().map(|scope| scope.id()).collect());
        assert!(rig.free_at(rig.allocate_on(1, NULL).unwrap()));
        rig.snapshot().history.pop().unwrap().frames().pop().map(|frame| frame.name)
    };
    let begin = |name: &str, extent| Scope::of_label(name.into(), extent).unwrap();
    let (outer, a, b) = (begin("outer", Extent::Thread), begin("a", TASKS), begin("b", TASKS));
    let labels = [&[][..], &[&a], &[&b], &[&b, &a]].map(|task| label_in(task).unwrap());
    assert_eq!(labels, ["outer", "a", "b", "b"]);

    let inner = begin("inner", Extent::Thread);
    assert_eq!(label_in(&[&a]).unwrap(), "inner");
    assert_eq!(elsewhere(|| label_in(&[&a])), None);
    elsewhere(|| drop((outer, inner)));
    assert_eq!((label_in(&[&a]).unwrap(), label_in(&[])), ("a".into(), None));
}

#[test]
fn a_scope_does_not_keep_its_pool() {
    let rig = HostRig::on(Backend::Vmm);
    let pool = Arc::new(rig.pool("gone").build().unwrap());
    let scope = Scope::of_pool(Some(&pool), Extent::Thread);
    drop(pool);
    let refusal = rig.allocate_on(1, NULL).unwrap_err();
    assert_eq!(refusal.to_string(), "the pool \"gone\" has been closed");
    drop(scope);
    assert!(rig.free_at(rig.allocate_on(1, NULL).unwrap()));
}
